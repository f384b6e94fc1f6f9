#include "cpu/instruction_sets.h"

#include <array>
#include <cstdlib>
#include <string_view>

namespace attentile::cpu {
namespace {

// Oldest first. A set that the processor lacks has no kernel.
std::array<InstructionSet, 3> instruction_sets() {
  InstructionSet with_avx2{"avx2",  nullptr, nullptr, nullptr, nullptr,
                           nullptr, nullptr, nullptr, nullptr, nullptr};
  InstructionSet with_avx512{"avx512", nullptr, nullptr, nullptr, nullptr,
                             nullptr,  nullptr, nullptr, nullptr, nullptr};
#ifdef ATTENTILE_WITH_X86_KERNELS
  // Every processor with AVX2 has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    with_avx2 = {"avx2",
                 avx2::attend,
                 &avx2::kBackwardKernels,
                 avx2::attend_fp8,
                 avx2::score_keys,
                 &avx2::kLossKernels,
                 avx2::attend_sparse,
                 avx2::differentiate_sparse,
                 avx2::attend_two_segments,
                 &avx2::kNsaKernels};
  }
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    with_avx512 = {"avx512",
                   avx512::attend,
                   &avx512::kBackwardKernels,
                   avx512::attend_fp8,
                   avx512::score_keys,
                   &avx512::kLossKernels,
                   avx512::attend_sparse,
                   avx512::differentiate_sparse,
                   avx512::attend_two_segments,
                   &avx512::kNsaKernels};
  }
#endif
  return {{{"baseline", baseline::attend, &baseline::kBackwardKernels, baseline::attend_fp8,
            baseline::score_keys, &baseline::kLossKernels, baseline::attend_sparse,
            baseline::differentiate_sparse, baseline::attend_two_segments, &baseline::kNsaKernels},
           with_avx2,
           with_avx512}};
}

}  // namespace

Status select_instruction_set(InstructionSet& selected) {
  const char* cap = std::getenv("ATTENTILE_CPU_ISA");
  if (cap == nullptr || *cap == '\0') cap = "avx512";
  for (const InstructionSet& set : instruction_sets()) {
    if (set.kernel != nullptr) selected = set;
    if (std::string_view(set.name) == cap) return {};
  }
  return invalid_argument("ATTENTILE_CPU_ISA is '%s'; it must be baseline, avx2 or avx512", cap);
}

}  // namespace attentile::cpu
