#include "core/compress.h"

#include <cinttypes>
#include <cstdint>

#include "core/checks.h"
#include "core/preparation.h"

namespace attentile {
namespace {

// Leaves room to count tiles, of which a packed batch has one more for each sequence.
constexpr int64_t kMostSequences = 1 << 24;

Status check_either(const char* name, int64_t value, int first, int second) {
  if (value == first || value == second) return {};
  return invalid_argument("%s is %" PRId64 "; it must be %d or %d", name, value, first, second);
}

Status check_dtypes(CompressProblem& problem) {
  if (problem.out_dtype == ATTENTILE_DTYPE_NONE) problem.out_dtype = problem.dtype;
  if (problem.rotary_dtype == ATTENTILE_DTYPE_NONE) problem.rotary_dtype = problem.dtype;
  ATTENTILE_TRY(check_float_dtype("dtype", problem.dtype));
  ATTENTILE_TRY(check_float_dtype("out_dtype", problem.out_dtype));
  ATTENTILE_TRY(check_float_dtype("rotary_dtype", problem.rotary_dtype));
  if (problem.norm_dtype == ATTENTILE_DTYPE_NONE) return {};
  return check_float_dtype("norm_dtype", problem.norm_dtype);
}

Status check_format(const CompressProblem& problem) {
  const attentile_write_format quantised =
      problem.head_dim == kIndexChannels ? ATTENTILE_WRITE_INDEXER : ATTENTILE_WRITE_V4_584_BYTES;
  if (problem.format == ATTENTILE_WRITE_V4_PLAIN || problem.format == quantised) return {};
  return invalid_argument("format is %d; with a head_dim of %" PRId64 " it must be V4_PLAIN or %s",
                          problem.format, problem.head_dim,
                          quantised == ATTENTILE_WRITE_INDEXER ? "INDEXER" : "V4_584_BYTES");
}

Status check_pages(const CompressProblem& problem) {
  const bool paged = problem.paged != 0;
  ATTENTILE_TRY(check_range("pages", problem.pages, 0, INT32_MAX));
  ATTENTILE_TRY(check_range("page_size", problem.page_size, paged ? 1 : 0, kTokenLimit - 1));
  if (problem.packed_entries != 0) {
    if (problem.packed == 0 || paged || problem.state_tokens != 0 || problem.pages != 1) {
      return invalid_argument("packed_entries needs packed, one page, no page table and no state");
    }
    return check_range("page_size", problem.page_size, problem.tokens / problem.ratio,
                       kTokenLimit - 1);
  }
  if (paged) {
    return check_range("pages_per_sequence", problem.pages_per_sequence, 0,
                       (kTokenLimit - 1) / problem.page_size);
  }
  if (problem.pages == problem.batch) return {};
  return invalid_argument("the cache has %" PRId64
                          " pages; without a page table it must have one for each of the %" PRId64
                          " sequences",
                          problem.pages, problem.batch);
}

Shape token_shape(const CompressProblem& problem) {
  return {problem.packed != 0, problem.batch, problem.tokens, 1};
}

Shape slot_shape(const CompressProblem& problem) {
  return {false, problem.pages, problem.page_size, 1};
}

Status check_state(const CompressProblem& problem, CompressTensors& tensors) {
  const bool has_state = problem.state_tokens != 0;
  ATTENTILE_TRY(check_output("state", tensors.state,
                             {false, problem.state_row_count, problem.state_tokens, 2},
                             problem.dtype, Pooling(problem).width(), has_state));
  ATTENTILE_TRY(check_pointer("past_seqlens", tensors.past_seqlens, has_state, true, 4));
  ATTENTILE_TRY(check_pointer("state_rows", tensors.state_rows, has_state, true, 4));
  if (!has_state || tensors.state_rows != nullptr || problem.state_row_count >= problem.batch)
    return {};
  return invalid_argument("state has %" PRId64
                          " rows; without state_rows it must have one for each of the %" PRId64
                          " sequences",
                          problem.state_row_count, problem.batch);
}

// All but the cache.
Status check_inputs(const CompressProblem& problem, CompressTensors& tensors) {
  ATTENTILE_TRY(check_tensor("content", tensors.content, token_shape(problem), problem.dtype));
  ATTENTILE_TRY(check_tensor("gate", tensors.gate, token_shape(problem), problem.dtype));
  ATTENTILE_TRY(check_pointer("position_bias", tensors.position_bias, true, false, 4));
  ATTENTILE_TRY(check_pointer("norm_weight", tensors.norm_weight,
                              problem.norm_dtype != ATTENTILE_DTYPE_NONE, false,
                              element_bytes(problem.norm_dtype)));
  ATTENTILE_TRY(check_tensor("rotary_table", tensors.rotary_table,
                             {false, 1, problem.rotary_tokens, 1}, problem.rotary_dtype));
  ATTENTILE_TRY(check_pointer("cu_seqlens", tensors.cu_seqlens, problem.packed != 0, false, 4));
  ATTENTILE_TRY(check_state(problem, tensors));
  ATTENTILE_TRY(check_tensor("page_table", tensors.page_table,
                             {false, problem.batch, problem.pages_per_sequence, 1},
                             ATTENTILE_DTYPE_FP32, problem.paged != 0));
  return check_pointer("error_flag", tensors.error_flag, true, true, 4);
}

}  // namespace

Status validate_problem(CompressProblem& problem) {
  ATTENTILE_TRY(check_dtypes(problem));
  ATTENTILE_TRY(check_cpu_threads(problem.cpu_threads));
  ATTENTILE_TRY(check_norm_eps(problem.norm_eps));
  ATTENTILE_TRY(check_either("ratio", problem.ratio, kOverlappingRatio, kHeavyRatio));
  ATTENTILE_TRY(check_either("head_dim", problem.head_dim, V4Format::kChannels, kIndexChannels));
  ATTENTILE_TRY(check_range("batch", problem.batch, 0, kMostSequences));
  const int64_t slabs = problem.packed != 0 ? 1 : greater<int64_t>(problem.batch, 1);
  ATTENTILE_TRY(check_range("tokens", problem.tokens, 0, (kTokenLimit - 1) / slabs));
  ATTENTILE_TRY(check_range("rotary_tokens", problem.rotary_tokens, 0, kTokenLimit - 1));
  ATTENTILE_TRY(check_range("state_row_count", problem.state_row_count, 0, INT32_MAX));
  if (problem.state_tokens != 0) {
    ATTENTILE_TRY(check_range("state_tokens", problem.state_tokens, Pooling(problem).members(),
                              kTokenLimit - 1));
  }
  ATTENTILE_TRY(check_format(problem));
  return check_pages(problem);
}

Status validate_tensors(const CompressProblem& problem, CompressTensors& tensors) {
  ATTENTILE_TRY(check_inputs(problem, tensors));
  return check_cache(tensors.cache, problem.format, problem.out_dtype, slot_shape(problem),
                     problem.head_dim);
}

Status validate_backward_problem(CompressProblem& problem) {
  ATTENTILE_TRY(validate_problem(problem));
  if (problem.format == ATTENTILE_WRITE_V4_PLAIN && problem.state_tokens == 0 &&
      problem.paged == 0) {
    return {};
  }
  return invalid_argument("the backward pass takes V4_PLAIN, no state and no page table");
}

Status validate_backward_tensors(const CompressProblem& problem, CompressTensors& tensors,
                                 CompressGradients& gradients) {
  const Shape tokens = token_shape(problem);
  const int width = Pooling(problem).width();
  ATTENTILE_TRY(check_inputs(problem, tensors));
  ATTENTILE_TRY(
      check_tensor("d_entries", gradients.d_entries, slot_shape(problem), problem.out_dtype));
  ATTENTILE_TRY(check_output("d_content", gradients.d_content, tokens, problem.dtype, width));
  ATTENTILE_TRY(check_output("d_gate", gradients.d_gate, tokens, problem.dtype, width));
  ATTENTILE_TRY(check_pointer("d_position_bias", gradients.d_position_bias, true, false, 4));
  return check_pointer("d_norm_weight", gradients.d_norm_weight,
                       problem.norm_dtype != ATTENTILE_DTYPE_NONE, false, 4);
}

}  // namespace attentile
