#include "gpu/device.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "gpu/kernels.h"
#include "gpu/planners.h"
#include "ptx/driver.h"

namespace attentile::gpu {
namespace {

constexpr int kAmpere = 80;
constexpr int kHopper = 90;
constexpr std::array kBuiltArchitectures{ATTENTILE_ARCHITECTURES};

Status check_card(attentile_backend backend, int32_t device, int capability) {
  const int major = capability / 10;
  const int minor = capability % 10;
  if (capability < kAmpere) {
    return unsupported(
        "device %d has compute capability %d.%d; attentile needs 8.0 (Ampere) or later. Use a "
        "newer GPU, or move the tensors to the CPU",
        device, major, minor);
  }
  if (is_hopper(backend) && capability != kHopper) {
    return unsupported(
        "device %d has compute capability %d.%d; the hopper back end takes 9.0. Leave the choice "
        "to attentile, or ask for the portable one",
        device, major, minor);
  }
  const auto runs = [&](int built) { return built / 10 == major && built <= capability; };
  if (std::ranges::any_of(kBuiltArchitectures, runs)) return {};
  return unsupported(
      "device %d has compute capability %d.%d, which this build has no kernels for. Build again "
      "with -DATTENTILE_ARCHITECTURES=%d",
      device, major, minor, capability);
}

}  // namespace

bool is_hopper_card(int32_t device) {
  ptx::DeviceInfo info{};
  return ptx::query_device(device, info).ok() && info.compute_capability == kHopper;
}

Status admit_device(attentile_backend backend, int32_t device, ptx::DeviceInfo& info) {
  ATTENTILE_TRY(ptx::query_device(device, info));
  if (std::getenv("ATTENTILE_SMALL_TILES") != nullptr) info.shared_bytes = kLeastSharedBytes;
  return check_card(backend, device, info.compute_capability);
}

const Kernels& kernels_of([[maybe_unused]] attentile_backend backend) {
#ifdef ATTENTILE_WITH_HOPPER
  if (is_hopper(backend)) return hopper::kernels();
#endif
  return portable::kernels();
}

Status plan_two_segment_attention(const TwoSegmentProblem& problem,
                                  std::unique_ptr<TwoSegmentPlan>& plan) {
  return kernels_of(problem.backend).plan_two_segment(problem, plan);
}

}  // namespace attentile::gpu
