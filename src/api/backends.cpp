#include "api/backends.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string>
#include <string_view>

#include "cpu/attention.h"
#include "cpu/elementwise.h"
#include "cpu/indexer.h"
#include "cpu/indexer_loss.h"
#include "cpu/nsa.h"
#include "cpu/sparse.h"
#include "cpu/sparse_backward.h"
#include "cpu/two_segment.h"
#include "gpu/device.h"
#include "gpu/planners.h"

namespace attentile {

// The GPU code built against tests/emulator, in a library of its own.
ATTENTILE_API extern const Planners kEmulatedPlanners;

namespace {

constexpr Planners kCpuPlanners{cpu::plan_attention,
                                cpu::plan_backward,
                                cpu::plan_append,
                                cpu::plan_merge,
                                cpu::plan_fp8_attention,
                                cpu::plan_prepare_query,
                                cpu::plan_write_cache,
                                cpu::plan_compress,
                                cpu::plan_compress_backward,
                                cpu::plan_indexer,
                                cpu::plan_indexer_loss,
                                cpu::plan_topk,
                                cpu::plan_sparse_attention,
                                cpu::plan_sparse_backward,
                                cpu::plan_two_segment_attention,
                                cpu::plan_pooling,
                                cpu::plan_select,
                                cpu::plan_selection,
                                cpu::plan_selection_backward};

#ifdef ATTENTILE_WITH_GPU
constexpr const Planners* kPortable = &gpu::kPlanners;
#else
constexpr const Planners* kPortable = nullptr;
#endif

#ifdef ATTENTILE_WITH_HOPPER
constexpr const Planners* kHopper = &gpu::kPlanners;
#else
constexpr const Planners* kHopper = nullptr;
#endif

#ifdef ATTENTILE_WITH_EMULATOR
constexpr const Planners* kEmulated = &kEmulatedPlanners;
#else
constexpr const Planners* kEmulated = nullptr;
#endif

constexpr std::array<Backend, 5> kBackends{{
    {ATTENTILE_BACKEND_CPU, true, &kCpuPlanners},
    {ATTENTILE_BACKEND_HOPPER, false, kHopper},
    {ATTENTILE_BACKEND_PORTABLE, false, kPortable},
    {ATTENTILE_BACKEND_EMULATED_HOPPER, true, kEmulated},
    {ATTENTILE_BACKEND_EMULATED_PORTABLE, true, kEmulated},
}};

attentile_backend backend_for(int32_t device) {
  if (device == ATTENTILE_DEVICE_CPU) return ATTENTILE_BACKEND_CPU;
#ifdef ATTENTILE_WITH_HOPPER
  if (gpu::is_hopper_card(device)) return ATTENTILE_BACKEND_HOPPER;
#endif
  return ATTENTILE_BACKEND_PORTABLE;
}

Status resolve_automatic(int32_t device, attentile_backend& backend) {
  const char* name = std::getenv("ATTENTILE_BACKEND");
  if (name == nullptr || *name == '\0') {
    backend = backend_for(device);
    return {};
  }
  const auto* found = std::ranges::find(kBackends, std::string_view(name), &Backend::name);
  if (found == kBackends.end()) {
    return invalid_argument("ATTENTILE_BACKEND is '%s'; this build takes one of: %s", name,
                            built_backend_names());
  }
  backend = found->id;
  return {};
}

}  // namespace

Status select_backend(attentile_backend requested, int32_t device, const Backend*& selected) {
  if (device < ATTENTILE_DEVICE_CPU) {
    return invalid_argument("device is %d; it must be a CUDA ordinal, or -1 for the CPU", device);
  }
  if (requested == ATTENTILE_BACKEND_AUTO) ATTENTILE_TRY(resolve_automatic(device, requested));
  const auto* found = std::ranges::find(kBackends, requested, &Backend::id);
  if (found == kBackends.end()) {
    return invalid_argument("backend is %d; it must be an attentile_backend value", requested);
  }
  if (found->planners == nullptr) {
    return unsupported("the %s back end is not in this build, which has: %s", found->name(),
                       built_backend_names());
  }
  if (found->takes_host_memory != (device == ATTENTILE_DEVICE_CPU)) {
    return unsupported("the %s back end takes tensors on %s, but these are on %s", found->name(),
                       found->takes_host_memory ? "the CPU" : "a CUDA device",
                       found->takes_host_memory ? "a CUDA device" : "the CPU");
  }
  selected = found;
  return {};
}

const char* built_backend_names() {
  static const std::string names = [] {
    std::string text;
    for (const Backend& backend : kBackends) {
      if (backend.planners == nullptr) continue;
      if (!text.empty()) text += ' ';
      text += backend.name();
    }
    return text;
  }();
  return names.c_str();
}

const char* built_architecture_names() {
#ifdef ATTENTILE_WITH_GPU
  return ATTENTILE_ARCHITECTURE_NAMES;
#else
  return "";
#endif
}

}  // namespace attentile
