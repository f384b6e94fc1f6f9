// The host's side of the device: queries, tensor maps and the one launcher.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/status.h"
#include "ptx/host_types.h"

namespace attentile::ptx {

Status query_device(int device, DeviceInfo& info);

// Makes a device current for this thread until the scope ends.
class DeviceScope {
 public:
  DeviceScope() = default;
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

  Status enter(int device);

 private:
  bool switched_ = false;
  void* previous_context_ = nullptr;
};

Status encode_tensor_map(const TensorLayout& layout, TensorMap& map);

// `prepared_devices` has a bit for each device where the kernel's shared-memory limit is raised.
Status launch_untyped(const void* kernel, const Launch& launch, const void* params,
                      std::atomic<uint64_t>& prepared_devices);

// A kernel takes one parameter, and always the same amount of shared memory.
template <auto kKernel, class Params>
Status launch(const Launch& launch, const Params& params) {
  static std::atomic<uint64_t> prepared_devices;
  void (*const kernel)(Params) = kKernel;
  return launch_untyped(reinterpret_cast<const void*>(kernel), launch,
                        static_cast<const void*>(&params), prepared_devices);
}

}  // namespace attentile::ptx
