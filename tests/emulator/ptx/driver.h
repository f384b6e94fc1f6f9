// The emulated src/ptx/driver.h. Device memory is host memory, and a launch runs to its end on the
// calling thread.
#pragma once

#include <cstdint>

#include "core/status.h"
#include "ptx/host_types.h"

namespace attentile::emulator {

struct Kernel {
  void (*entry)(const void* params);
  const void* params;
};

Status launch(Kernel kernel, const ptx::Launch& launch);

}  // namespace attentile::emulator

namespace attentile::ptx {

Status query_device(int device, DeviceInfo& info);

class DeviceScope {
 public:
  DeviceScope() = default;
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() = default;

  Status enter(int device);
};

Status encode_tensor_map(const TensorLayout& layout, TensorMap& map);

template <auto kKernel, class Params>
Status launch(const Launch& launch, const Params& params) {
  const auto entry = [](const void* untyped) { kKernel(*static_cast<const Params*>(untyped)); };
  return emulator::launch({entry, static_cast<const void*>(&params)}, launch);
}

}  // namespace attentile::ptx
