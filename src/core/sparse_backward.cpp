#include "core/sparse_backward.h"

#include <cstdint>

#include "core/checks.h"

namespace attentile {
namespace {

int64_t all_slots(const SparseProblem& problem) {
  return problem.keys.pages * problem.keys.page_size +
         problem.extra_keys.pages * problem.extra_keys.page_size;
}

int64_t all_entries(const SparseProblem& problem) {
  return problem.keys.entries + problem.extra_keys.entries;
}

Status check_cache_gradient(const char* name, const SparseProblem& problem,
                            const attentile_key_list_shape& shape, attentile_output& gradient) {
  ATTENTILE_TRY(check_output(name, gradient, {false, shape.pages, shape.page_size, 1},
                             problem.dtype, problem.head_dim));
  Strides& strides = gradient.strides;
  const int bytes = element_bytes(problem.dtype);
  ATTENTILE_TRY(check_range("a stride of a cache's gradient", greater(strides.batch, strides.token),
                            0, INT64_MAX / bytes));
  strides.batch *= bytes;
  strides.token *= bytes;
  return {};
}

}  // namespace

Status validate_backward(const SegmentedProblem& problem) {
  if (problem.key_format != ATTENTILE_KEYS_PLAIN) {
    return unsupported("attention over a quantised cache is forward only, and has no gradients");
  }
  if (problem.flash_mla_lse != 0) {
    return unsupported("attention with flash_mla_lse is forward only, and has no gradients");
  }
  ATTENTILE_TRY(
      check_range("the number of slots in both caches", all_slots(problem), 0, INT32_MAX));
  return check_range("the number of a token's entries", all_entries(problem), 0, kTokenLimit - 1);
}

Status validate_gradients(const SegmentedProblem& problem, const SegmentedTensors& tensors,
                          SparseGradients& gradients) {
  const Shape rows{false, problem.batch, problem.tokens, problem.heads};
  ATTENTILE_TRY(check_pointer("lse", tensors.lse.data, true, rows.empty(), sizeof(float)));
  ATTENTILE_TRY(check_tensor("d_out", gradients.d_out, rows, problem.dtype));
  ATTENTILE_TRY(check_tensor("d_lse", gradients.d_lse, rows, ATTENTILE_DTYPE_FP32,
                             gradients.d_lse.data != nullptr));
  ATTENTILE_TRY(check_output("d_q", gradients.d_q, rows, problem.dtype, problem.head_dim));
  if (gradients.d_sinks != nullptr && tensors.sinks == nullptr) {
    return invalid_argument("d_sinks was passed, but sinks is null");
  }
  ATTENTILE_TRY(check_pointer("d_sinks", gradients.d_sinks, true, true, sizeof(float)));
  ATTENTILE_TRY(check_cache_gradient(problem.v4 ? "d_kv" : "d_cache", problem, problem.keys,
                                     gradients.d_cache));
  return check_cache_gradient(problem.v4 ? "d_compressed" : "d_extra_cache", problem,
                              problem.extra_keys, gradients.d_extra_cache);
}

SparseBackwardShape::SparseBackwardShape(const SegmentedProblem& problem)
    : dtype(problem.dtype),
      batch_tokens(greater(narrow(problem.tokens), 1)),
      tokens(problem.heads > 0 ? narrow(problem.batch * problem.tokens) : 0),
      heads(narrow(problem.heads)),
      head_dim(narrow(problem.head_dim)),
      slots(narrow(all_slots(problem))),
      entries(narrow(all_entries(problem))),
      scale(problem.scale) {}

SparseBackwardCall::SparseBackwardCall(const SegmentedProblem& problem,
                                       const SegmentedTensors& tensors,
                                       const SparseGradients& gradients)
    : shape(problem),
      segments(problem, tensors),
      rotation(problem, tensors),
      keys(problem, tensors.keys.cache, tensors.extra_keys.cache),
      d_keys(problem, gradients.d_cache, gradients.d_extra_cache),
      q(tensors.q),
      out{tensors.out.data, tensors.out.strides},
      lse{tensors.lse.data, tensors.lse.strides},
      d_out(gradients.d_out),
      d_lse(gradients.d_lse),
      d_q(gradients.d_q),
      sinks(tensors.sinks) {}

}  // namespace attentile
