// Whether a back end runs on a card, and how its kernels fit there.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "core/planners.h"
#include "core/status.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

// What a block may have on every card from Ampere on, and on Hopper.
inline constexpr size_t kLeastSharedBytes = size_t{99} << 10U;
inline constexpr size_t kMostSharedBytes = size_t{227} << 10U;

// Only this back end uses TMA and clusters.
constexpr bool is_hopper(attentile_backend backend) {
  return backend == ATTENTILE_BACKEND_HOPPER || backend == ATTENTILE_BACKEND_EMULATED_HOPPER;
}

bool is_hopper_card(int32_t device);

// Refuses a card that the back end, or this build, has no kernels for.
Status admit_device(attentile_backend backend, int32_t device, ptx::DeviceInfo& info);

// How every description starts.
inline std::string describe_backend(attentile_backend backend) {
  return std::string("backend=") + backend_name(backend);
}

// What one block of a kernel takes of a multiprocessor. A Hopper kernel's is the default.
struct Footprint {
  size_t shared_bytes = 0;
  int most_blocks = 1;  // that there are registers for

  bool fits(const ptx::DeviceInfo& device) const { return shared_bytes <= device.shared_bytes; }

  // Several blocks for each multiprocessor would spread over those that a margin keeps free.
  int resident_blocks(const ptx::DeviceInfo& device, int32_t sm_margin) const {
    constexpr size_t kReservedBytes = 1024;  // for each block
    const auto room = (device.shared_bytes + kReservedBytes) / (shared_bytes + kReservedBytes);
    return sm_margin > 0 ? 1 : lesser(most_blocks, static_cast<int>(room));
  }
};

}  // namespace attentile::gpu
