// Attention as its definition reads, one row at a time in FP64.
#include <cmath>
#include <cstdint>
#include <vector>

#include "support.h"
#include "visibility.h"

namespace attentile::test {
namespace {

struct Span {
  int64_t first;  // token, counted through the whole tensor
  int64_t length;
};

Span span_of(const int32_t* starts, const int32_t* used, int64_t tokens, int64_t batch) {
  Span span{batch * tokens, tokens};
  if (starts != nullptr) span = {starts[batch], starts[batch + 1] - starts[batch]};
  if (used != nullptr) span.length = used[batch];
  return span;
}

struct Row {
  explicit Row(int64_t channels) : output(channels), magnitude(channels) {}

  std::vector<double> output;
  std::vector<double> magnitude;  // the sum of each output's absolute terms
  double lse = -kInfinity;
};

template <class Element>
Element element(const attentile_input& tensor, int64_t index) {
  return static_cast<const Element*>(tensor.data)[index];
}

double mask_term(const Call& call, int64_t batch, int64_t query, int64_t head, int64_t key) {
  const Problem& problem = call.problem;
  const attentile_input& mask = call.tensors.mask;
  if (problem.mask_dtype == ATTENTILE_DTYPE_NONE) return 0;
  const int64_t index = key + offset_of(mask.strides, batch % problem.mask_batch,
                                        query % problem.mask_tokens, head % problem.mask_heads);
  if (problem.mask_dtype == ATTENTILE_DTYPE_BOOL) {
    return element<uint8_t>(mask, index) != 0 ? 0 : -kInfinity;
  }
  return cpu::with_element_type(problem.mask_dtype, [&]<class Element>(Element) {
    return cpu::to_float(element<Element>(mask, index));
  });
}

Row reference_row(const Call& call, int64_t batch, Span queries, Span keys, int64_t query,
                  int64_t head) {
  const Problem& problem = call.problem;
  const Tensors& tensors = call.tensors;
  const int64_t key_head = head / (problem.q_heads / problem.k_heads);
  const int64_t position = query_position(problem, queries.length, keys.length, query);
  const double scale = problem.has_scale != 0 ? problem.scale : 1 / std::sqrt(problem.head_dim);
  const double sink = tensors.sinks != nullptr ? tensors.sinks[head] : -kInfinity;

  std::vector<double> logits(keys.length, -kInfinity);
  double highest = sink;
  for (int64_t key = 0; key < keys.length; ++key) {
    const int64_t token = keys.first + key;
    if (!is_visible(problem, position, key + problem.k_offset)) continue;
    if (tensors.key_mask.data != nullptr && element<uint8_t>(tensors.key_mask, token) == 0)
      continue;
    double logit = 0;
    for (int64_t i = 0; i < problem.head_dim; ++i) {
      logit += scale * call.q.get(offset_of(call.q.strides, 0, queries.first + query, head) + i) *
               call.k.get(offset_of(call.k.strides, 0, token, key_head) + i);
    }
    if (problem.softcap > 0) logit = problem.softcap * std::tanh(logit / problem.softcap);
    if (const attentile_input& slopes = tensors.alibi_slopes; slopes.data != nullptr) {
      const double slope = element<float>(slopes, batch * slopes.strides.batch + head);
      logit -= slope * std::abs(position - key - problem.k_offset);
    }
    if (tensors.key_bias.data != nullptr) logit += element<float>(tensors.key_bias, token);
    logits[key] = logit + mask_term(call, batch, query, head, key);
    highest = std::max(highest, logits[key]);
  }

  Row row(problem.value_dim);
  if (highest == -kInfinity) return row;
  double total = std::exp(sink - highest);
  for (const double logit : logits) total += std::exp(logit - highest);
  row.lse = highest + std::log(total);
  for (int64_t key = 0; key < keys.length; ++key) {
    if (logits[key] == -kInfinity) continue;
    const double weight = std::exp(logits[key] - highest) / total;
    for (int64_t i = 0; i < problem.value_dim; ++i) {
      const double value = call.v.get(offset_of(call.v.strides, 0, keys.first + key, key_head) + i);
      row.output[i] += weight * value;
      row.magnitude[i] += weight * std::abs(value);
    }
  }
  return row;
}

std::vector<Row> reference(const Call& call) {
  const Problem& problem = call.problem;
  const Tensors& tensors = call.tensors;
  std::vector<Row> rows(call.lse.size, Row(problem.value_dim));
  for (int64_t batch = 0; batch < problem.batch; ++batch) {
    const Span queries = span_of(tensors.cu_seqlens_q, tensors.seqlens_q, problem.q_tokens, batch);
    const Span keys = span_of(tensors.cu_seqlens_k, tensors.seqlens_k, problem.k_tokens, batch);
    for (int64_t query = 0; query < queries.length; ++query) {
      for (int64_t head = 0; head < problem.q_heads; ++head) {
        rows[(queries.first + query) * problem.q_heads + head] =
            reference_row(call, batch, queries, keys, query, head);
      }
    }
  }
  return rows;
}

// Two ulps of a 16-bit type.
double relative_tolerance(attentile_dtype dtype) {
  if (dtype == ATTENTILE_DTYPE_FP32) return 1e-5;
  return dtype == ATTENTILE_DTYPE_BF16 ? 0x1p-7 : 0x1p-10;
}

bool is_near(double actual, double expected, double tolerance) {
  return std::isinf(expected) ? actual == expected : std::abs(actual - expected) <= tolerance;
}

}  // namespace

testing::AssertionResult matches_reference(Call& call) {
  call.run();
  // The GPU's tanh is a fast approximation, and a softcap multiplies its error.
  const double lse_tolerance = call.problem.dtype == ATTENTILE_DTYPE_FP32 ? 1e-5 : 1e-3;
  const int64_t channels = call.problem.value_dim;
  for (int64_t index = 0; const Row& row : reference(call)) {
    if (!is_near(call.lse.get(index), row.lse, lse_tolerance * (1 + std::abs(row.lse)))) {
      return testing::AssertionFailure()
             << "row " << index << " has LSE " << call.lse.get(index) << ", not " << row.lse;
    }
    const double tolerance =
        relative_tolerance(call.problem.dtype) * std::ranges::max(row.magnitude);
    for (int64_t i = 0; i < channels; ++i) {
      const float actual = call.out.get(index * channels + i);
      if (!is_near(actual, row.output[i], tolerance)) {
        return testing::AssertionFailure() << "row " << index << ", channel " << i << " is "
                                           << actual << ", not " << row.output[i];
      }
    }
    ++index;
  }
  return testing::AssertionSuccess();
}

}  // namespace attentile::test
