// Causal grouped-query attention on the CPU, checked against the textbook formula.
#include <algorithm>
#include <attentile/attentile.hpp>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <random>
#include <vector>

namespace {

constexpr int64_t kTokens = 200;
constexpr int64_t kQueryHeads = 8;
constexpr int64_t kKeyHeads = 2;
constexpr int64_t kDim = 64;

using Tensor = std::vector<float>;  // [1, kTokens, heads, kDim]

Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v) {
  attentile_attention_problem problem = attentile::attention_problem();
  problem.dtype = ATTENTILE_DTYPE_FP32;
  problem.batch = 1;
  problem.q_tokens = problem.k_tokens = kTokens;
  problem.q_heads = kQueryHeads;
  problem.k_heads = kKeyHeads;
  problem.head_dim = problem.value_dim = kDim;
  problem.causal = 1;
  problem.cpu_threads = 4;

  // The plan and the workspace serve any number of runs with these shapes.
  const attentile::Plan plan(problem);
  std::vector<std::byte> workspace(plan.workspace_bytes());
  std::printf("%s\n", plan.describe().c_str());

  Tensor out(q.size());
  attentile_attention_tensors tensors = attentile::attention_tensors();
  tensors.q = {q.data(), attentile::contiguous_strides(kTokens, kQueryHeads, kDim)};
  tensors.k = {k.data(), attentile::contiguous_strides(kTokens, kKeyHeads, kDim)};
  tensors.v = {v.data(), tensors.k.strides};
  tensors.out = {out.data(), tensors.q.strides};
  plan.run(tensors, workspace.data(), plan.workspace_bytes(), attentile::threaded_stream());
  return out;
}

Tensor random_tensor(int64_t heads, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  Tensor tensor(kTokens * heads * kDim);
  for (float& element : tensor) element = normal(generator);
  return tensor;
}

double largest_error(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out) {
  double largest = 0;
  for (int64_t row = 0; row < kTokens * kQueryHeads; ++row) {
    const int64_t key_head = row % kQueryHeads / (kQueryHeads / kKeyHeads);
    std::vector<double> sums(kDim);
    double total = 0;
    for (int64_t key = 0; key <= row / kQueryHeads; ++key) {
      const int64_t at = (key * kKeyHeads + key_head) * kDim;
      double dot = 0;
      for (int64_t i = 0; i < kDim; ++i) dot += double{q[row * kDim + i]} * k[at + i];
      const double weight = std::exp(dot / std::sqrt(kDim));
      for (int64_t i = 0; i < kDim; ++i) sums[i] += weight * v[at + i];
      total += weight;
    }
    for (int64_t i = 0; i < kDim; ++i) {
      const double error = std::abs(out[row * kDim + i] - sums[i] / total);
      if (std::isnan(error)) return error;
      largest = std::max(largest, error);
    }
  }
  return largest;
}

}  // namespace

int main() try {
  const Tensor q = random_tensor(kQueryHeads, 1);
  const Tensor k = random_tensor(kKeyHeads, 2);
  const Tensor v = random_tensor(kKeyHeads, 3);
  const double error = largest_error(q, k, v, attend(q, k, v));
  std::printf("largest error: %.1e\n", error);
  return error < 1e-5 ? EXIT_SUCCESS : EXIT_FAILURE;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return EXIT_FAILURE;
}
