#include <cuda_runtime_api.h>

#include <stdexcept>

#include "device.h"
#include "ptx/driver.h"

namespace attentile::test {
namespace {

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

}  // namespace

std::string missing_device() {
  const std::string need = "These tests need a Hopper GPU as device 0. ";
  ptx::DeviceInfo info{};
  if (const Status status = ptx::query_device(0, info); !status.ok())
    return need + status.message();
  if (info.compute_capability == 90) return "";
  return need + "This one is sm_" + std::to_string(info.compute_capability) + ".";
}

void* allocate(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes));
  return memory;
}

void copy(void* to, const void* from, size_t bytes) {
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

void release(void* memory) { cudaFree(memory); }

}  // namespace attentile::test
