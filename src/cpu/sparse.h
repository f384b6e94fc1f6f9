// Sparse attention on the CPU: the plan, and the kernel that each instruction set has a copy of.
#pragma once

#include <cstdint>

#include "core/key_segments.h"

namespace attentile::cpu {

SparsePlan::Planner plan_sparse_attention;

struct SparseCall {
  const SparseProblem& problem;
  attentile_input q;
  KeySegments keys;
  OutputRotation rotation;
  SparseResults results;
};

inline constexpr int32_t kSparseHeads = 32;
inline constexpr int32_t kSparseKeys = 48;

// A thread's memory. All but `keys` have a strip's heads side by side.
struct alignas(64) SparseScratch {
  static constexpr int32_t kChannels = kLatentChannels + kRopeChannels;

  float queries[kChannels * kSparseHeads];
  float outputs[kLatentChannels * kSparseHeads];
  float weights[kSparseKeys * kSparseHeads];
  float keys[kSparseKeys * kChannels];
};

// Returns the error bits that it met.
using SparseKernel = uint32_t(const SparseCall& call, TokenPlace token, Range heads,
                              SparseScratch& scratch);

namespace baseline {
SparseKernel attend_sparse;
}

namespace avx2 {
SparseKernel attend_sparse;
}

namespace avx512 {
SparseKernel attend_sparse;
}

}  // namespace attentile::cpu
