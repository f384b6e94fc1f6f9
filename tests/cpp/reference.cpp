// Attention and its gradients as their definitions read, one row at a time in FP64.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <tuple>
#include <vector>

#include "core/dropout.h"
#include "support.h"
#include "visibility.h"

namespace attentile::test {
namespace {

// One key of a row.
struct Entry {
  double logit = -kInfinity;
  double cap_slope = 1;  // the softcap's derivative
  double weight = 0;
  double dropout = 1;  // the factor on the weight
};

struct Place {
  int64_t batch;
  Span queries;
  Span keys;
  int64_t query;
  int64_t head;
};

struct Row {
  explicit Row(int64_t channels) : output(channels), magnitude(channels) {}

  std::vector<double> output;
  std::vector<double> magnitude;  // the sum of each output's absolute terms
  double lse = -kInfinity;
  double stored_scale = 1;  // from a real output to the stored one
  std::vector<Entry> entries;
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

double scale_of(const Problem& problem) {
  const int64_t width = problem.head_dim + (has_latent_queries(problem) ? problem.value_dim : 0);
  return problem.has_scale != 0 ? problem.scale : 1 / std::sqrt(width);
}

double fp8_scale(const attentile_input& scales, int64_t batch, int64_t key_head) {
  if (scales.data == nullptr) return 1;
  return element<float>(scales, offset_of(scales.strides, batch, 0, key_head));
}

bool tree_hides(const attentile_input& tree, const Place& place, int64_t key) {
  const int64_t draft = key - (place.keys.length - place.queries.length);
  if (tree.data == nullptr || draft < 0) return false;
  return element<uint8_t>(tree, offset_of(tree.strides, place.batch, place.query, 0) + draft) == 0;
}

// Of a row of each of two tensors.
double row_product(const Tensor& left, int64_t left_row, const Tensor& right, int64_t right_row) {
  const int64_t channels = left.strides.head;
  double sum = 0;
  for (int64_t i = 0; i < channels; ++i) {
    sum += double{left.get(left_row * channels + i)} * right.get(right_row * channels + i);
  }
  return sum;
}

double dropout_factor(const Call& call, const Place& place, int64_t key) {
  const double rate = call.problem.dropout;
  if (rate == 0) return 1;
  const DropoutPattern pattern(call.dropout_seed, place.batch, place.head);
  const uint32_t draw =
      DropoutPattern::draw(pattern.of_query<uint32_t>(place.query), pattern.of_key<uint32_t>(key));
  return draw < std::floor(rate * 0x1p32) ? 0 : 1 / (1 - rate);
}

Row reference_row(const Call& call, const Place& place) {
  const auto [batch, queries, keys, query, head] = place;
  const Problem& problem = call.problem;
  const Tensors& tensors = call.tensors;
  const int64_t key_head = head / (problem.q_heads / problem.k_heads);
  const int64_t position = query_position(problem, queries.length, keys.length, query);
  const double scale = scale_of(problem);
  const double sink = tensors.sinks != nullptr ? tensors.sinks[head] : -kInfinity;
  const bool latent = has_latent_queries(problem);
  const double v_scale = fp8_scale(tensors.v_scale, batch, key_head);
  const double k_scale = latent ? v_scale : fp8_scale(tensors.k_scale, batch, key_head);
  const double q_scale = fp8_scale(tensors.q_scale, batch, key_head);
  const double out_scale = fp8_scale(tensors.out_scale, batch, key_head);
  const int64_t query_row = (queries.first + query) * problem.q_heads + head;

  Row row(problem.value_dim);
  row.stored_scale = out_scale == 0 ? 0 : 1 / out_scale;
  row.entries.resize(keys.length);
  double highest = sink;
  for (int64_t key = 0; key < keys.length; ++key) {
    const int64_t token = keys.first + key;
    if (!is_visible(problem, position, key + problem.k_offset)) continue;
    if (tensors.key_mask.data != nullptr && element<uint8_t>(tensors.key_mask, token) == 0)
      continue;
    if (tree_hides(tensors.tree_mask, place, key)) continue;
    const int64_t key_row = token * problem.k_heads + key_head;
    double logit = scale * q_scale * k_scale * row_product(call.q, query_row, call.k, key_row);
    if (latent) logit += scale * v_scale * row_product(call.q_latent, query_row, call.v, key_row);
    Entry& entry = row.entries[key];
    if (problem.softcap > 0) {
      const double tanh = std::tanh(logit / problem.softcap);
      logit = problem.softcap * tanh;
      entry.cap_slope = 1 - tanh * tanh;
    }
    if (const attentile_input& slopes = tensors.alibi_slopes; slopes.data != nullptr) {
      const double slope = element<float>(slopes, batch * slopes.strides.batch + head);
      logit -= slope * std::abs(position - key - problem.k_offset);
    }
    if (tensors.key_bias.data != nullptr) logit += element<float>(tensors.key_bias, token);
    entry.logit = logit + mask_term(call, batch, query, head, key);
    highest = std::max(highest, entry.logit);
  }

  if (highest == -kInfinity) return row;
  double total = std::exp(sink - highest);
  for (const Entry& entry : row.entries) total += std::exp(entry.logit - highest);
  row.lse = highest + std::log(total);
  for (int64_t key = 0; key < keys.length; ++key) {
    Entry& entry = row.entries[key];
    if (entry.logit == -kInfinity) continue;
    entry.weight = std::exp(entry.logit - highest) / total;
    entry.dropout = dropout_factor(call, place, key);
    const double weight = entry.weight * entry.dropout;
    for (int64_t i = 0; i < problem.value_dim; ++i) {
      const double value =
          v_scale * call.v.get(offset_of(call.v.strides, 0, keys.first + key, key_head) + i);
      row.output[i] += weight * value;
      row.magnitude[i] += weight * std::abs(value);
    }
  }
  return row;
}

// Calls visit(index, place) for each row in use. `index` counts all rows, in memory's order.
template <class Visit>
void for_each_row(const Call& call, const Visit& visit) {
  const Problem& problem = call.problem;
  const Tensors& tensors = call.tensors;
  for (int64_t batch = 0; batch < problem.batch; ++batch) {
    const Span queries = span_of(tensors.cu_seqlens_q, tensors.seqlens_q, problem.q_tokens, batch);
    const Span keys = span_of(tensors.cu_seqlens_k, tensors.seqlens_k, problem.k_tokens, batch);
    for (int64_t query = 0; query < queries.length; ++query) {
      for (int64_t head = 0; head < problem.q_heads; ++head) {
        visit((queries.first + query) * problem.q_heads + head,
              Place{batch, queries, keys, query, head});
      }
    }
  }
}

std::vector<Row> reference(const Call& call) {
  std::vector<Row> rows(call.lse.size, Row(call.problem.value_dim));
  for_each_row(
      call, [&](int64_t index, const Place& place) { rows[index] = reference_row(call, place); });
  return rows;
}

constexpr double kE4m3Rounding = 0x1p-4;  // half an ulp

// Two ulps of a 16-bit type.
double relative_tolerance(attentile_dtype dtype) {
  if (dtype == ATTENTILE_DTYPE_FP32) return 1e-5;
  return dtype == ATTENTILE_DTYPE_BF16 ? 0x1p-7 : 0x1p-10;
}

bool is_near(double actual, double expected, double tolerance) {
  return std::isinf(expected) ? actual == expected : std::abs(actual - expected) <= tolerance;
}

// A gradient, and a bound on each element's rounding error. That is 0 where it has no terms.
struct Sums {
  explicit Sums(const Tensor& shape) : values(shape.size), errors(shape.size) {}

  void add(int64_t index, double term, double error) {
    values[index] += term;
    errors[index] += error;
  }

  std::vector<double> values;
  std::vector<double> errors;
};

class ReferenceGradients {
 public:
  explicit ReferenceGradients(const Backward& backward)
      : d_q(backward.d_q),
        d_k(backward.d_k),
        d_v(backward.d_v),
        d_sinks(backward.d_sinks),
        d_key_bias(backward.d_key_bias),
        d_mask(backward.d_mask),
        backward_(backward) {
    for_each_row(backward.call, [&](int64_t index, const Place& place) { add_row(index, place); });
  }

  Sums d_q, d_k, d_v, d_sinks, d_key_bias, d_mask;

 private:
  // A sum that back ends take in FP32, whatever the tensors' type.
  struct Dot {
    double value = 0;
    double error = 0;

    void add(double term) {
      value += term;
      error += relative_tolerance(ATTENTILE_DTYPE_FP32) * std::abs(term);
    }
  };

  Dot times_d_out(int64_t row, const Tensor& tensor, int64_t tensor_row) const {
    const int64_t channels = backward_.call.problem.value_dim;
    Dot dot;
    for (int64_t i = 0; i < channels; ++i) {
      dot.add(double{backward_.d_out.get(row * channels + i)} *
              tensor.get(tensor_row * channels + i));
    }
    return dot;
  }

  // Adds a multiple of a row of `source` to a row of `sums`.
  static void add_multiple(Sums& sums, int64_t row, const Tensor& source, int64_t source_row,
                           double factor, double error) {
    const int64_t channels = source.strides.head;
    for (int64_t i = 0; i < channels; ++i) {
      const double value = source.get(source_row * channels + i);
      sums.add(row * channels + i, factor * value, error * std::abs(value));
    }
  }

  // The stored output is an input here, so its rounding is no error of the backward pass.
  void add_row(int64_t index, const Place& place) {
    const Call& call = backward_.call;
    const Problem& problem = call.problem;
    const Row row = reference_row(call, place);
    if (row.lse == -kInfinity) return;
    const double rounding = relative_tolerance(problem.dtype);
    const double scale = scale_of(problem);
    Dot delta = times_d_out(index, call.out, index);
    if (backward_.gradients.d_lse.data != nullptr) delta.add(-backward_.d_lse.get(index));
    if (!d_sinks.values.empty()) {
      const double weight = std::exp(call.tensors.sinks[place.head] - row.lse);
      d_sinks.add(place.head, -weight * delta.value,
                  weight * (rounding * std::abs(delta.value) + delta.error));
    }

    const int64_t key_head = place.head / (problem.q_heads / problem.k_heads);
    const int64_t mask_row =
        offset_of(backward_.d_mask.strides, place.batch % problem.mask_batch,
                  place.query % problem.mask_tokens, place.head % problem.mask_heads);
    for (int64_t key = 0; key < place.keys.length; ++key) {
      const Entry& entry = row.entries[key];
      if (entry.logit == -kInfinity) continue;
      const int64_t token = place.keys.first + key;
      const int64_t key_row = token * problem.k_heads + key_head;
      const Dot d_weight = times_d_out(index, call.v, key_row);
      const double kept = entry.weight * entry.dropout;
      const double d_logit = kept * d_weight.value - entry.weight * delta.value;
      const double error =
          rounding * std::abs(d_logit) + kept * d_weight.error + entry.weight * delta.error;
      const double d_dot = d_logit * entry.cap_slope * scale;
      add_multiple(d_q, index, call.k, key_row, d_dot, error * std::abs(scale));
      add_multiple(d_k, key_row, call.q, index, d_dot, error * std::abs(scale));
      add_multiple(d_v, key_row, backward_.d_out, index, kept, rounding * kept);
      if (!d_key_bias.values.empty()) d_key_bias.add(token, d_logit, error);
      if (!d_mask.values.empty()) d_mask.add(mask_row + key, d_logit, error);
    }
  }

  const Backward& backward_;
};

}  // namespace

testing::AssertionResult matches_reference(Backward& backward) {
  backward.run();
  return results_match_reference(backward);
}

testing::AssertionResult results_match_reference(Backward& backward) {
  const ReferenceGradients expected(backward);
  for (const auto& [name, tensor, sums] :
       {std::tuple{"d_q", &backward.d_q, &expected.d_q},
        {"d_k", &backward.d_k, &expected.d_k},
        {"d_v", &backward.d_v, &expected.d_v},
        {"d_sinks", &backward.d_sinks, &expected.d_sinks},
        {"d_key_bias", &backward.d_key_bias, &expected.d_key_bias},
        {"d_mask", &backward.d_mask, &expected.d_mask}}) {
    if (tensor->size == 0) continue;
    const double tolerance = std::ranges::max(sums->errors);
    for (int64_t i = 0; i < tensor->size; ++i) {
      if (is_near(tensor->get(i), sums->values[i], sums->errors[i] == 0 ? 0 : tolerance)) continue;
      return testing::AssertionFailure() << name << "[" << i << "] is " << tensor->get(i)
                                         << ", not " << sums->values[i] << " within " << tolerance;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult matches_reference(Call& call) {
  call.run();
  const Problem& problem = call.problem;
  const bool may_round_weights = problem.backend != ATTENTILE_BACKEND_CPU &&
                                 has_fp8_queries(problem) && !is_paged(problem) &&
                                 problem.q_tokens > 16;
  return results_match_reference(call,
                                 may_round_weights ? Slack{kE4m3Rounding, kE4m3Rounding} : Slack{});
}

testing::AssertionResult results_match_reference(const Call& call, Slack slack) {
  // The GPU's tanh is a fast approximation, and a softcap multiplies its error.
  const double lse_tolerance = call.problem.dtype == ATTENTILE_DTYPE_FP32 ? 1e-5 : 1e-3;
  const int64_t channels = call.problem.value_dim;
  const bool stores_fp8 = has_fp8_output(call.problem);
  const attentile_dtype unrounded =
      has_fp8_queries(call.problem) ? ATTENTILE_DTYPE_BF16 : call.problem.dtype;
  const double share = relative_tolerance(stores_fp8 ? unrounded : call.out.dtype) + slack.output;
  for (int64_t index = 0; const Row& row : reference(call)) {
    if (!is_near(call.lse.get(index), row.lse,
                 lse_tolerance * (1 + std::abs(row.lse)) + slack.lse)) {
      return testing::AssertionFailure()
             << "row " << index << " has LSE " << call.lse.get(index) << ", not " << row.lse;
    }
    const double tolerance = share * std::ranges::max(row.magnitude) * std::abs(row.stored_scale);
    for (int64_t i = 0; i < channels; ++i) {
      const float actual = call.out.get(index * channels + i);
      double expected = row.output[i] * row.stored_scale;
      double rounding = 0;
      if (stores_fp8 && tolerance > 0) {
        expected = std::clamp(expected, -448.0, 448.0);
        rounding = kE4m3Rounding * std::max(std::abs(expected) + tolerance, 0x1p-6);
      }
      if (!is_near(actual, expected, tolerance + rounding)) {
        return testing::AssertionFailure()
               << "row " << index << ", channel " << i << " is " << actual << ", not " << expected;
      }
    }
    ++index;
  }
  return testing::AssertionSuccess();
}

double relative_error(const Call& call) {
  double errors = 0;
  double squares = 0;
  for (int64_t index = 0; const Row& row : reference(call)) {
    for (const double expected : row.output) {
      errors += std::pow(call.out.get(index++) - expected, 2);
      squares += expected * expected;
    }
  }
  return std::sqrt(errors / squares);
}

}  // namespace attentile::test
