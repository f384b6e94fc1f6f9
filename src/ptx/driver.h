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

// What is known of one kernel, with a bit for each device.
struct KernelState {
  std::atomic<uint64_t> is_prepared;
  std::atomic<uint64_t> may_overlap;  // its code for that device waits for the previous kernel
};

Status launch_untyped(const void* kernel, const Launch& launch, const void* params,
                      KernelState& state);

// A kernel takes one parameter.
template <auto kKernel, class Params>
Status launch(const Launch& launch, const Params& params) {
  static KernelState state;
  void (*const kernel)(Params) = kKernel;
  return launch_untyped(reinterpret_cast<const void*>(kernel), launch,
                        static_cast<const void*>(&params), state);
}

}  // namespace attentile::ptx
