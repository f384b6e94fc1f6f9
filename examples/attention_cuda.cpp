// Causal BF16 attention over packed sequences on a GPU, checked against the CPU back end.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <attentile/attentile.hpp>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <random>
#include <stdexcept>
#include <vector>

namespace {

constexpr int kSkipped = 77;  // the exit code that tells CTest so
constexpr int64_t kTokens = 500;
constexpr int64_t kQueryHeads = 8;
constexpr int64_t kKeyHeads = 2;
constexpr int64_t kDim = 128;
constexpr attentile_strides kQueryStrides =
    attentile::contiguous_strides(kTokens, kQueryHeads, kDim);
constexpr attentile_strides kKeyStrides = attentile::contiguous_strides(kTokens, kKeyHeads, kDim);

using Tensor = std::vector<uint16_t>;  // BF16 [kTokens, heads, kDim]

struct Inputs {
  Tensor q, k, v;
  std::vector<int32_t> cu_seqlens;
};

void check_cuda(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// Owns a stream, and the device memory that its work uses.
class Gpu {
 public:
  Gpu() { check_cuda(cudaStreamCreate(&stream_)); }
  Gpu(const Gpu&) = delete;
  Gpu& operator=(const Gpu&) = delete;
  ~Gpu() {
    for (void* allocation : allocations_) cudaFree(allocation);
    cudaStreamDestroy(stream_);
  }

  cudaStream_t stream() const { return stream_; }

  void* allocate(size_t bytes) {
    check_cuda(cudaMalloc(&allocations_.emplace_back(), bytes));
    return allocations_.back();
  }

  template <class T>
  T* upload(const std::vector<T>& host) {
    const size_t bytes = host.size() * sizeof(T);
    void* device = allocate(bytes);
    check_cuda(cudaMemcpyAsync(device, host.data(), bytes, cudaMemcpyHostToDevice, stream_));
    return static_cast<T*>(device);
  }

  template <class T>
  void download(std::vector<T>& host, const void* device) {
    const size_t bytes = host.size() * sizeof(T);
    check_cuda(cudaMemcpyAsync(host.data(), device, bytes, cudaMemcpyDeviceToHost, stream_));
    check_cuda(cudaStreamSynchronize(stream_));
  }

 private:
  cudaStream_t stream_ = nullptr;
  std::vector<void*> allocations_;
};

attentile::Plan make_plan(const Inputs& inputs, attentile_backend backend, int32_t device) {
  attentile_attention_problem problem = attentile::attention_problem();
  problem.backend = backend;
  problem.device = device;
  problem.dtype = ATTENTILE_DTYPE_BF16;
  problem.optional_inputs = ATTENTILE_INPUT_CU_SEQLENS_Q | ATTENTILE_INPUT_CU_SEQLENS_K;
  problem.batch = static_cast<int64_t>(inputs.cu_seqlens.size()) - 1;
  problem.q_tokens = problem.k_tokens = kTokens;
  problem.q_heads = kQueryHeads;
  problem.k_heads = kKeyHeads;
  problem.head_dim = problem.value_dim = kDim;
  problem.causal = 1;
  return attentile::Plan(problem);
}

Tensor attend_on_gpu(const Inputs& inputs) {
  const attentile::Plan plan = make_plan(inputs, ATTENTILE_BACKEND_AUTO, 0);
  std::printf("%s\n", plan.describe().c_str());

  Gpu gpu;
  Tensor out(inputs.q.size());
  std::vector<uint32_t> error_flag{0};
  attentile_attention_tensors tensors = attentile::attention_tensors();
  tensors.q = {gpu.upload(inputs.q), kQueryStrides};
  tensors.k = {gpu.upload(inputs.k), kKeyStrides};
  tensors.v = {gpu.upload(inputs.v), kKeyStrides};
  tensors.out = {gpu.allocate(out.size() * sizeof(out[0])), kQueryStrides};
  tensors.cu_seqlens_q = tensors.cu_seqlens_k = gpu.upload(inputs.cu_seqlens);
  tensors.error_flag = gpu.upload(error_flag);
  plan.run(tensors, gpu.allocate(plan.workspace_bytes()), plan.workspace_bytes(),
           attentile::cuda_stream(gpu.stream()));

  // Only the device sees the lengths, so a bad one is reported here and not by run.
  gpu.download(error_flag, tensors.error_flag);
  attentile::check(attentile_check_error_flag(error_flag[0]));
  gpu.download(out, tensors.out.data);
  return out;
}

Tensor attend_on_cpu(const Inputs& inputs) {
  const attentile::Plan plan = make_plan(inputs, ATTENTILE_BACKEND_CPU, ATTENTILE_DEVICE_CPU);
  std::vector<std::byte> workspace(plan.workspace_bytes());
  Tensor out(inputs.q.size());
  attentile_attention_tensors tensors = attentile::attention_tensors();
  tensors.q = {inputs.q.data(), kQueryStrides};
  tensors.k = {inputs.k.data(), kKeyStrides};
  tensors.v = {inputs.v.data(), kKeyStrides};
  tensors.out = {out.data(), kQueryStrides};
  tensors.cu_seqlens_q = tensors.cu_seqlens_k = inputs.cu_seqlens.data();
  plan.run(tensors, workspace.data(), plan.workspace_bytes());
  return out;
}

// A BF16 number is the upper half of an FP32 one.
Tensor random_tensor(int64_t heads, unsigned seed) {
  std::mt19937 generator(seed);
  std::uniform_real_distribution<float> uniform(-1, 1);
  Tensor tensor(kTokens * heads * kDim);
  for (uint16_t& element : tensor) {
    const float value = uniform(generator);
    uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof(bits));
    element = static_cast<uint16_t>(bits >> 16U);
  }
  return tensor;
}

float to_float(uint16_t element) {
  const uint32_t bits = uint32_t{element} << 16U;
  float value = 0;
  std::memcpy(&value, &bits, sizeof(value));
  return value;
}

float largest_difference(const Tensor& a, const Tensor& b) {
  float largest = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    const float difference = std::abs(to_float(a[i]) - to_float(b[i]));
    if (std::isnan(difference)) return difference;
    largest = std::max(largest, difference);
  }
  return largest;
}

bool has_gpu() {
  int major = 0;
  return cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0) == cudaSuccess &&
         major >= 8;
}

}  // namespace

int main() try {
  if (!has_gpu()) {
    std::puts("skipped: device 0 is not a GPU from Ampere on");
    return kSkipped;
  }
  const Inputs inputs{random_tensor(kQueryHeads, 1),
                      random_tensor(kKeyHeads, 2),
                      random_tensor(kKeyHeads, 3),
                      {0, 300, 307, kTokens}};
  const float difference = largest_difference(attend_on_gpu(inputs), attend_on_cpu(inputs));
  std::printf("largest difference from the CPU: %.1e\n", difference);
  constexpr float kTwoUlps = 0x1p-7F;  // of BF16 just below 1, which bounds every value
  return difference <= kTwoUlps ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return EXIT_FAILURE;
}
