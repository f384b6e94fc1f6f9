#include "core/custom_mask.h"

#include <bit>
#include <cstdint>

#include "core/checks.h"

namespace attentile {
namespace {

// The first thing in the problem that custom masks do not combine with, or null.
const char* foreign_option(const AttentionProblem& problem) {
  if (packed_q(problem) || packed_k(problem)) return "cu_seqlens; give the documents as ranges";
  if (is_paged(problem)) return "page_table";
  if (has_input(problem, ATTENTILE_INPUT_SEQLENS_Q | ATTENTILE_INPUT_SEQLENS_K)) {
    return "seqlens; hide the padding by key_mask";
  }
  if (has_fp8_cache(problem)) return "fp8 inputs; fp8_attention takes 16-bit ones with a mask";
  if (has_input(problem, ATTENTILE_INPUT_TREE_MASK)) return "tree_mask";
  if (has_latent_queries(problem)) return "q_latent";
  if (has_compressed_keys(problem)) return "compressed keys";
  if (greater(problem.head_dim, problem.value_dim) > kMaxBackwardDim) return "head sizes over 256";
  return nullptr;
}

}  // namespace

CustomMask make_custom_mask(const AttentionProblem& problem, const AttentionTensors& tensors) {
  if (!has_custom_mask(problem)) return {};
  const auto size = static_cast<uint32_t>(problem.mask_block_size);
  return {.ranges = tensors.key_ranges,
          .blocks = tensors.block_mask,
          .patterns = tensors.block_patterns,
          .pattern_count = static_cast<uint32_t>(tensors.block_pattern_count),
          .range_count = problem.key_range_count,
          .block_shift = size == 0 ? 0 : std::countr_zero(size),
          .keys = narrow(problem.k_tokens)};
}

Status check_custom_mask(const AttentionProblem& problem) {
  ATTENTILE_TRY(check_range("key_range_count", problem.key_range_count, 0, kMostKeyRanges));
  const int32_t size = problem.mask_block_size;
  if (size != 0 && size != 64 && size != 128) {
    return invalid_argument("mask_block_size is %d; it must be 64 or 128, or 0 for none", size);
  }
  const char* option = foreign_option(problem);
  if (option == nullptr || (size == 0 && problem.key_range_count == 0)) return {};
  return unsupported("%s cannot be combined with %s", size == 0 ? "key_ranges" : "block_mask",
                     option);
}

Status check_custom_mask_tensors(const AttentionProblem& problem, AttentionTensors& tensors) {
  const auto check = [&](const char* name, attentile_input& tensor, int32_t rule, int64_t rows) {
    const Shape shape{false, problem.custom_per_sequence != 0 ? problem.batch : 1,
                      has_custom_mask(problem) ? rows : 0,
                      problem.custom_per_head != 0 ? problem.q_heads : 1};
    return check_tensor(name, tensor, shape, ATTENTILE_DTYPE_FP32, rule != 0);
  };
  const int32_t size = problem.mask_block_size;
  ATTENTILE_TRY(check("key_ranges", tensors.key_ranges, problem.key_range_count, problem.q_tokens));
  ATTENTILE_TRY(check("block_mask", tensors.block_mask, size,
                      ceil_div<int64_t>(problem.q_tokens, greater(size, 1))));
  ATTENTILE_TRY(check_range("block_pattern_count", tensors.block_pattern_count, 0, kTokenLimit));
  return check_pointer("block_patterns", tensors.block_patterns, size != 0,
                       tensors.block_pattern_count == 0, 4);
}

}  // namespace attentile
