#include "core/nsa.h"

#include <cinttypes>
#include <cstdint>

#include "core/checks.h"
#include "core/side_index.h"
#include "core/validate.h"

namespace attentile {
namespace {

constexpr attentile_dtype kWord = ATTENTILE_DTYPE_FP32;

// The first thing in the problem that only attention has, or null.
const char* foreign_option(const AttentionProblem& problem) {
  if (has_fp8_cache(problem) || has_fp8_output(problem)) return "fp8";
  if (problem.window_left >= 0 || problem.window_right >= 0) return "a window";
  if (problem.chunk > 0) return "chunk";
  if (problem.k_offset != 0) return "k_offset";
  if (problem.mask_dtype != ATTENTILE_DTYPE_NONE) return "mask";
  if (has_custom_mask(problem)) return "key_ranges or block_mask";
  if (problem.softcap > 0) return "softcap";
  if (problem.dropout > 0) return "dropout";
  if (problem.num_splits > 1) return "num_splits";
  constexpr uint32_t kOwnInputs = ATTENTILE_INPUT_CU_SEQLENS_Q | ATTENTILE_INPUT_CU_SEQLENS_K |
                                  ATTENTILE_INPUT_SEQLENS_Q | ATTENTILE_INPUT_SEQLENS_K |
                                  ATTENTILE_INPUT_PAGE_TABLE;
  return has_input(problem, ~kOwnInputs) ? "optional inputs but lengths and pages" : nullptr;
}

Status check_shared(const NsaProblem& problem) {
  const attentile_nsa_lists& lists = problem.lists;
  if (lists.block_size < 16 || lists.block_size > 128 || lists.block_size % 16 != 0) {
    return invalid_argument("block_size is %d; it must be a multiple of 16, up to 128",
                            lists.block_size);
  }
  ATTENTILE_TRY(check_range("count (of a list's blocks)", lists.count, 1, kMostListedBlocks));
  ATTENTILE_TRY(check_range("reserved", lists.reserved, 0, 0));
  if (const char* option = foreign_option(problem)) {
    return unsupported("NSA's selection does not take %s", option);
  }
  if (greater(problem.head_dim, problem.value_dim) > kMaxBackwardDim) {
    return unsupported("head_dim is %" PRId64 " and value_dim %" PRId64
                       "; NSA's selection takes up to 256",
                       problem.head_dim, problem.value_dim);
  }
  // The kernels find the largest q·k before they scale it, and divide by the scale.
  if (problem.scale < 1e-20F || problem.scale > 1e20F) {
    return invalid_argument("scale is %g; it must be from 1e-20 to 1e20", problem.scale);
  }
  const int64_t tokens = SideRows::count(packed_q(problem), problem.batch, problem.q_tokens);
  const int64_t per_token = greater(problem.q_heads, problem.k_heads * lists.count);
  if (tokens < kTokenLimit / per_token) return {};
  return unsupported("q has %" PRId64 " tokens, which is too many for one call; split the batch",
                     tokens);
}

Shape rows_of(const AttentionProblem& problem, int64_t heads) {
  return {packed_q(problem), problem.batch, problem.q_tokens, heads};
}

}  // namespace

Status validate_select(const NsaProblem& problem) {
  ATTENTILE_TRY(check_shared(problem));
  const attentile_nsa_lists& lists = problem.lists;
  const int64_t length = problem.compression_length;
  const int64_t stride = problem.compression_stride;
  ATTENTILE_TRY(check_entry_rule(length, stride));
  if (length % stride != 0 || lists.block_size % stride != 0 || length > lists.block_size) {
    return invalid_argument("length is %" PRId64 ", stride %" PRId64
                            " and block_size %d; stride must divide the other two, and length must "
                            "not exceed block_size",
                            length, stride, lists.block_size);
  }
  ATTENTILE_TRY(check_range("first_blocks", lists.first_blocks, 0, lists.count));
  return check_range("local_blocks (which count includes, with first_blocks)", lists.local_blocks,
                     0, lists.count - lists.first_blocks);
}

Status validate_selection(const NsaProblem& problem) {
  if (has_compressed_keys(problem) || problem.q_offset != 0 ||
      problem.align != ATTENTILE_ALIGN_BOTTOM_RIGHT) {
    return unsupported("selection attention's queries are the last of its own, uncompressed keys");
  }
  return check_shared(problem);
}

Status validate_select(const NsaProblem& problem, AttentionTensors& tensors,
                       SelectOutputs& outputs) {
  const Shape lists = rows_of(problem, problem.k_heads);
  const int32_t count = problem.lists.count;
  tensors.v = tensors.k;
  ATTENTILE_TRY(validate_inputs(problem, tensors));
  ATTENTILE_TRY(check_tensor("lse", tensors.lse, rows_of(problem, problem.q_heads), kWord));
  ATTENTILE_TRY(check_output("blocks", outputs.blocks, lists, kWord, count));
  return check_output("scores", outputs.scores, lists, kWord, count,
                      outputs.scores.data != nullptr);
}

Status validate_selection(const NsaProblem& problem, SelectionTensors& tensors) {
  const Shape rows = rows_of(problem, problem.q_heads);
  const Shape lists = rows_of(problem, problem.k_heads);
  const bool gated = problem.lists.gated != 0;
  const auto given = [gated](const auto& tensor) { return gated && tensor.data != nullptr; };
  attentile_nsa_selection_tensors& nsa = tensors.nsa;
  ATTENTILE_TRY(validate_tensors(problem, tensors));
  ATTENTILE_TRY(check_tensor("blocks", nsa.blocks, lists, kWord));
  ATTENTILE_TRY(check_tensor("counts", nsa.counts, lists, kWord, nsa.counts.data != nullptr));
  ATTENTILE_TRY(
      check_output("max_logits", nsa.max_logits, rows, kWord, 1, nsa.max_logits.data != nullptr));
  ATTENTILE_TRY(check_tensor("gates", nsa.gates, rows, kWord, gated));
  ATTENTILE_TRY(check_tensor("compression_out", nsa.compression_out, rows, problem.dtype,
                             given(nsa.compression_out)));
  ATTENTILE_TRY(
      check_tensor("window_out", nsa.window_out, rows, problem.dtype, given(nsa.window_out)));
  return check_output("selection_out", nsa.selection_out, rows, problem.dtype, problem.value_dim,
                      given(nsa.selection_out));
}

Status validate_selection(const NsaProblem& problem, SelectionTensors& tensors,
                          SelectionGradients& gradients) {
  const Shape rows = rows_of(problem, problem.q_heads);
  const bool gated = problem.lists.gated != 0;
  attentile_nsa_selection_tensors& nsa = tensors.nsa;
  if (!gated) nsa.selection_out = tensors.out;
  ATTENTILE_TRY(validate_gradients(problem, tensors, gradients));
  ATTENTILE_TRY(check_pointer("selection_out", nsa.selection_out.data, true, rows.empty(), 2));
  ATTENTILE_TRY(check_output("d_gates", gradients.nsa.d_gates, rows, kWord, kBranches, gated));
  ATTENTILE_TRY(check_output("d_compression_out", gradients.nsa.d_compression_out, rows,
                             problem.dtype, problem.value_dim,
                             nsa.compression_out.data != nullptr));
  return check_output("d_window_out", gradients.nsa.d_window_out, rows, problem.dtype,
                      problem.value_dim, nsa.window_out.data != nullptr);
}

}  // namespace attentile
