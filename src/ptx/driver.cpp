#include "ptx/driver.h"

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include <array>
#include <cinttypes>

namespace attentile::ptx {
namespace {

Status refuse_driver() {
  int version = 0;
  cudaDriverGetVersion(&version);
  constexpr const char* kAdvice =
      "Install an NVIDIA driver of release 580 or later, or move the tensors to the CPU";
  if (version == 0) return unsupported("no NVIDIA driver was found. %s", kAdvice);
  return unsupported("the NVIDIA driver supports CUDA %d.%d, and attentile needs 13.0. %s",
                     version / 1000, version % 1000 / 10, kAdvice);
}

Status check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // or a later, sound call would report it again
  if (error == cudaErrorInsufficientDriver) return refuse_driver();
  return runtime_error("CUDA could not %s: %s", action, cudaGetErrorString(error));
}

// Driver functions are looked up at run time, so that the library loads without a driver.
struct Driver {
  template <class Function>
  static Function find(const char* name) {
    void* found = nullptr;
    cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault);
    return reinterpret_cast<Function>(found);
  }

  PFN_cuTensorMapEncodeTiled_v12000 encode = find<decltype(encode)>("cuTensorMapEncodeTiled");
  PFN_cuCtxGetCurrent_v4000 get_context = find<decltype(get_context)>("cuCtxGetCurrent");
  PFN_cuCtxSetCurrent_v4000 set_context = find<decltype(set_context)>("cuCtxSetCurrent");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

Status prepare(const void* kernel, KernelState& state, bool& may_overlap) {
  int device = 0;
  ATTENTILE_TRY(check(cudaGetDevice(&device), "name the current device"));
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if ((state.is_prepared.load() & bit) == 0) {
    cudaFuncAttributes attributes{};
    ATTENTILE_TRY(check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel"));
    // This only permits: each launch still takes no more than it asks for.
    DeviceInfo info{};
    ATTENTILE_TRY(query_device(device, info));
    const size_t shared_bytes = info.shared_bytes - attributes.sharedSizeBytes;
    ATTENTILE_TRY(check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                             static_cast<int>(shared_bytes)),
                        "permit a kernel its shared memory"));
    if (attributes.ptxVersion >= 90) state.may_overlap |= bit;
    state.is_prepared |= bit;
  }
  may_overlap = (state.may_overlap.load() & bit) != 0;
  return {};
}

}  // namespace

Status query_device(int device, DeviceInfo& info) {
  const auto read = [device](cudaDeviceAttr attribute, int& value) {
    return check(cudaDeviceGetAttribute(&value, attribute, device), "query the device");
  };
  int major = 0;
  int minor = 0;
  int l2_bytes = 0;
  int shared_bytes = 0;
  ATTENTILE_TRY(read(cudaDevAttrComputeCapabilityMajor, major));
  ATTENTILE_TRY(read(cudaDevAttrComputeCapabilityMinor, minor));
  ATTENTILE_TRY(read(cudaDevAttrMultiProcessorCount, info.multiprocessors));
  ATTENTILE_TRY(read(cudaDevAttrL2CacheSize, l2_bytes));
  ATTENTILE_TRY(read(cudaDevAttrMaxSharedMemoryPerBlockOptin, shared_bytes));
  info.shared_bytes = shared_bytes;
  info.compute_capability = 10 * major + minor;
  info.l2_bytes = l2_bytes;
  return {};
}

Status DeviceScope::enter(int device) {
  CUcontext context = nullptr;
  if (driver().get_context == nullptr || driver().get_context(&context) != CUDA_SUCCESS) {
    return runtime_error("the CUDA driver could not name the current context");
  }
  int current = 0;
  ATTENTILE_TRY(check(cudaGetDevice(&current), "name the current device"));
  if (context != nullptr && current == device) return {};
  ATTENTILE_TRY(check(cudaSetDevice(device), "select the device"));
  switched_ = current != device;
  previous_context_ = context;
  return {};
}

// cudaSetDevice would make a context on a device that the caller never used.
DeviceScope::~DeviceScope() {
  if (switched_) driver().set_context(static_cast<CUcontext>(previous_context_));
}

Status encode_tensor_map(const TensorLayout& layout, TensorMap& map) {
  static_assert(sizeof(TensorMap) == sizeof(CUtensorMap));
  const auto encode = driver().encode;
  if (encode == nullptr) return runtime_error("the CUDA driver lacks cuTensorMapEncodeTiled");
  constexpr std::array<uint32_t, 4> kEveryElement{1, 1, 1, 1};
  const CUresult result =
      encode(reinterpret_cast<CUtensorMap*>(&map), CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
             const_cast<void*>(layout.data), layout.extents.data(), layout.stride_bytes.data(),
             layout.box.data(), kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
             CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result == CUDA_SUCCESS) return {};
  return runtime_error("the CUDA driver refused a tensor map (error %d)", static_cast<int>(result));
}

Status launch_untyped(const void* kernel, const Launch& launch, const void* params,
                      KernelState& state) {
  if (launch.blocks < 1 || launch.blocks > INT32_MAX) {
    return runtime_error("a launch of %" PRId64 " blocks is outside CUDA's range", launch.blocks);
  }
  bool may_overlap = false;
  ATTENTILE_TRY(prepare(kernel, state, may_overlap));

  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (launch.overlaps_previous && may_overlap) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(launch.cluster_blocks), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = dim3(static_cast<unsigned>(launch.blocks)),
                                  .blockDim = dim3(launch.threads),
                                  .dynamicSmemBytes = launch.shared_bytes,
                                  .stream = static_cast<cudaStream_t>(launch.stream),
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  void* argument = const_cast<void*>(params);
  return check(cudaLaunchKernelExC(&config, kernel, &argument), "launch a kernel");
}

}  // namespace attentile::ptx
