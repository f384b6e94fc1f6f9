#include "core/validate.h"

#include <array>
#include <cinttypes>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>

#include "core/checks.h"
#include "core/custom_mask.h"

namespace attentile {
namespace {

// Positions and windows add up without overflow below this.
constexpr int64_t kPositionLimit = int64_t{1} << 60;
constexpr uint32_t kKnownInputs =
    ((ATTENTILE_INPUT_Q_LATENT << 1) - 1) | ATTENTILE_INPUT_Q_SCALE | ATTENTILE_INPUT_OUT_SCALE;

Status check_bound(const char* name, int64_t bound, int64_t tokens) {
  if (bound >= tokens) return {};
  return invalid_argument("%s is %" PRId64 "; it must be at least the sequences' %" PRId64
                          " tokens",
                          name, bound, tokens);
}

Status check_shapes(const AttentionProblem& problem) {
  if (!has_fp8_queries(problem) && !check_float_dtype("dtype", problem.dtype).ok()) {
    return invalid_argument("dtype is %s; it must be bf16, fp16, fp32 or fp8_e4m3",
                            dtype_name(problem.dtype));
  }
  ATTENTILE_TRY(check_range("batch", problem.batch, 0, kTokenLimit - 1));
  ATTENTILE_TRY(check_range("q_tokens", problem.q_tokens, 0, kTokenLimit - 1));
  ATTENTILE_TRY(check_range("k_tokens", problem.k_tokens, 0, kTokenLimit - 1));
  ATTENTILE_TRY(check_range("q_heads", problem.q_heads, 0, kTokenLimit - 1));
  ATTENTILE_TRY(check_range("k_heads", problem.k_heads, 1, kTokenLimit - 1));
  if (problem.q_heads % problem.k_heads != 0) {
    return invalid_argument("q has %" PRId64 " heads; that must be a multiple of k's %" PRId64,
                            problem.q_heads, problem.k_heads);
  }
  const int64_t least_head_dim = has_latent_queries(problem) ? 0 : 1;
  ATTENTILE_TRY(
      check_range("head_dim (of q and k)", problem.head_dim, least_head_dim, kMaxHeadDim));
  return check_range("value_dim (of v)", problem.value_dim, 1, kMaxValueDim);
}

Status check_cache(const AttentionProblem& problem) {
  if (has_fp8_queries(problem) && !has_fp8_cache(problem)) {
    return invalid_argument("k and v are %s; with an fp8_e4m3 q they must be fp8_e4m3 too",
                            dtype_name(problem.kv_dtype));
  }
  if (problem.kv_dtype != problem.dtype && !has_fp8_cache(problem)) {
    return invalid_argument("k and v are %s; they must be fp8_e4m3 or q's type, %s",
                            dtype_name(problem.kv_dtype), dtype_name(problem.dtype));
  }
  if (has_input(problem, ATTENTILE_INPUT_K_SCALE | ATTENTILE_INPUT_V_SCALE) &&
      !has_fp8_cache(problem)) {
    return invalid_argument("k_scale or v_scale was given, but k and v are %s; they scale fp8_e4m3",
                            dtype_name(problem.kv_dtype));
  }
  if (has_latent_queries(problem) && has_input(problem, ATTENTILE_INPUT_K_SCALE)) {
    return invalid_argument("k_scale was given with q_latent, where v_scale serves k and v alike");
  }
  if (!is_paged(problem)) return {};
  if (packed_k(problem)) {
    return invalid_argument("page_table was given with cu_seqlens_k; it takes seqlens_k");
  }
  return check_pool(problem.pages, problem.page_size);
}

Status check_query_and_output_types(const AttentionProblem& problem) {
  const attentile_dtype out = problem.out_dtype;
  if (has_fp8_queries(problem)) {
    if (out != ATTENTILE_DTYPE_BF16 && out != ATTENTILE_DTYPE_FP16 && !has_fp8_output(problem)) {
      return invalid_argument("out is %s; with an fp8_e4m3 q it must be bf16, fp16 or fp8_e4m3",
                              dtype_name(out));
    }
    if (has_latent_queries(problem)) {
      return invalid_argument("q_latent was given with an fp8_e4m3 q; it takes wider queries");
    }
  } else if (out != problem.dtype && !has_fp8_output(problem)) {
    return invalid_argument("out is %s; it must be fp8_e4m3 or q's type, %s", dtype_name(out),
                            dtype_name(problem.dtype));
  } else if (has_input(problem, ATTENTILE_INPUT_Q_SCALE)) {
    return invalid_argument("q_scale was given, but q is %s; it scales fp8_e4m3",
                            dtype_name(problem.dtype));
  }
  if (has_input(problem, ATTENTILE_INPUT_OUT_SCALE) && !has_fp8_output(problem)) {
    return invalid_argument("out_scale was given, but out is %s; it scales fp8_e4m3",
                            dtype_name(out));
  }
  return {};
}

// The first thing in the problem that only inference has, or null.
const char* serving_option(const AttentionProblem& problem) {
  if (has_fp8_queries(problem)) return "fp8 queries";
  if (has_fp8_output(problem)) return "an fp8 output";
  if (is_paged(problem)) return "page_table";
  if (has_fp8_cache(problem)) return "an fp8 cache";
  if (has_input(problem, ATTENTILE_INPUT_TREE_MASK)) return "tree_mask";
  if (has_latent_queries(problem)) return "q_latent";
  return nullptr;
}

Status check_serving_options(const AttentionProblem& problem) {
  ATTENTILE_TRY(check_range("num_splits", problem.num_splits, 0, kMaxSplits));
  ATTENTILE_TRY(check_range("tree_tokens", problem.tree_tokens, 0, kTokenLimit - 1));
  if (problem.dropout == 0) return {};
  if (greater(problem.head_dim, problem.value_dim) > kMaxBackwardDim) {
    return invalid_argument("dropout was given with a head size over 256; it takes none larger");
  }
  const char* option = problem.batch_invariant != 0 ? "batch_invariant" : serving_option(problem);
  if (option == nullptr) return {};
  return invalid_argument("dropout was given with %s, which is for inference", option);
}

Status check_options(const AttentionProblem& problem) {
  ATTENTILE_TRY(check_cpu_threads(problem.cpu_threads));
  ATTENTILE_TRY(check_range("sm_margin", problem.sm_margin, 0, INT32_MAX));
  if (has_input(problem, ~kKnownInputs)) {
    return invalid_argument("optional_inputs is 0x%x; attention takes only the bits of 0x%x",
                            problem.optional_inputs, kKnownInputs);
  }
  ATTENTILE_TRY(check_range("align", problem.align, 0, ATTENTILE_ALIGN_TOP_LEFT));
  ATTENTILE_TRY(check_range("chunk", problem.chunk, 0, kTokenLimit));
  ATTENTILE_TRY(check_range("q_offset", problem.q_offset, -kPositionLimit, kPositionLimit));
  ATTENTILE_TRY(check_range("k_offset", problem.k_offset, -kPositionLimit, kPositionLimit));
  ATTENTILE_TRY(check_range("reserved", problem.reserved, 0, 0));
  ATTENTILE_TRY(check_range("reserved_2", problem.reserved_2, 0, 0));
  if (std::isnan(problem.dropout) || problem.dropout < 0 || problem.dropout >= 1) {
    return invalid_argument("dropout is %g; it must be at least 0 and under 1", problem.dropout);
  }
  if (problem.has_scale != 0 && !std::isfinite(problem.scale)) {
    return invalid_argument("scale is %g; it must be finite", problem.scale);
  }
  if (!std::isfinite(problem.softcap) || problem.softcap < 0) {
    return invalid_argument("softcap is %g; it must be finite and positive, or 0 for none",
                            problem.softcap);
  }
  return {};
}

// The first option that has no meaning for compressed keys, or null.
const char* positional_option(const AttentionProblem& problem) {
  if (problem.window_left >= 0 || problem.window_right >= 0) return "a window";
  if (problem.chunk > 0) return "chunk";
  if (problem.k_offset != 0) return "k_offset";
  if (has_input(problem, ATTENTILE_INPUT_ALIBI_SLOPES)) return "alibi_slopes";
  if (has_input(problem, ATTENTILE_INPUT_TREE_MASK)) return "tree_mask";
  return nullptr;
}

Status check_compression(const AttentionProblem& problem) {
  if (problem.compression_length == 0 && problem.compression_stride == 0) return {};
  ATTENTILE_TRY(check_entry_rule(problem.compression_length, problem.compression_stride));
  if (const char* option = positional_option(problem)) {
    return invalid_argument("%s was given with compressed keys, which have a rule of their own",
                            option);
  }
  ATTENTILE_TRY(check_range("q_tokens", problem.q_tokens, 0, kEntryTokenLimit));
  ATTENTILE_TRY(check_range("q_offset", problem.q_offset, -kEntryTokenLimit, kEntryTokenLimit));
  return check_range("k_tokens (the entries)", problem.k_tokens, 0,
                     kEntryTokenLimit / problem.compression_stride);
}

Status check_mask_extent(const char* name, int64_t extent, int64_t full) {
  if (extent == 1 || extent == full) return {};
  return invalid_argument("%s is %" PRId64 "; it must be 1 or %" PRId64, name, extent, full);
}

Status check_mask(const AttentionProblem& problem) {
  const attentile_dtype dtype = problem.mask_dtype;
  if (dtype == ATTENTILE_DTYPE_NONE) return {};
  if (packed_q(problem) || packed_k(problem)) {
    return invalid_argument("mask was given with cu_seqlens; it takes batched input only");
  }
  const bool suits_any_q = dtype == ATTENTILE_DTYPE_BOOL || dtype == ATTENTILE_DTYPE_FP32;
  if (!suits_any_q && has_fp8_queries(problem)) {
    return invalid_argument("mask is %s; with an fp8_e4m3 q it must be bool or fp32",
                            dtype_name(dtype));
  }
  if (!suits_any_q && dtype != problem.dtype) {
    return invalid_argument("mask is %s; it must be bool, fp32 or q's type, %s", dtype_name(dtype),
                            dtype_name(problem.dtype));
  }
  ATTENTILE_TRY(check_mask_extent("mask_batch", problem.mask_batch, problem.batch));
  ATTENTILE_TRY(check_mask_extent("mask_heads", problem.mask_heads, problem.q_heads));
  return check_mask_extent("mask_tokens", problem.mask_tokens, problem.q_tokens);
}

Status check_optional_gradients(const AttentionProblem& problem) {
  uint32_t possible = 0;
  if (has_input(problem, ATTENTILE_INPUT_SINKS)) possible |= ATTENTILE_GRADIENT_SINKS;
  if (has_input(problem, ATTENTILE_INPUT_KEY_BIAS)) possible |= ATTENTILE_GRADIENT_KEY_BIAS;
  if (problem.mask_dtype != ATTENTILE_DTYPE_NONE && problem.mask_dtype != ATTENTILE_DTYPE_BOOL) {
    possible |= ATTENTILE_GRADIENT_MASK;
  }
  if (!wants_gradient(problem, ~possible)) return {};
  return invalid_argument("optional_gradients is 0x%x; the problem's inputs allow only 0x%x",
                          problem.optional_gradients, possible);
}

Shape query_shape(const AttentionProblem& problem) {
  return {packed_q(problem), problem.batch, problem.q_tokens, problem.q_heads};
}

Shape key_shape(const AttentionProblem& problem, int64_t heads) {
  return {packed_k(problem), problem.batch, problem.k_tokens, heads};
}

// Of k and v themselves.
Shape cache_shape(const AttentionProblem& problem) {
  if (!is_paged(problem)) return key_shape(problem, problem.k_heads);
  return {false, problem.pages, problem.page_size, problem.k_heads};
}

Shape mask_shape(const AttentionProblem& problem) {
  const bool has_entries = problem.mask_dtype != ATTENTILE_DTYPE_NONE && problem.k_tokens > 0;
  return {false, has_entries ? problem.mask_batch : 0, problem.mask_tokens, problem.mask_heads};
}

Status check_serving_inputs(const AttentionProblem& problem, AttentionTensors& tensors) {
  constexpr attentile_dtype kWord = ATTENTILE_DTYPE_FP32;
  const int64_t batch = problem.batch;
  tensors.page_table.strides.token = 1;
  ATTENTILE_TRY(check_tensor("page_table", tensors.page_table, key_shape(problem, 1), kWord,
                             is_paged(problem)));
  ATTENTILE_TRY(check_tensor("tree_mask", tensors.tree_mask, {false, batch, problem.tree_tokens, 1},
                             ATTENTILE_DTYPE_BOOL, has_input(problem, ATTENTILE_INPUT_TREE_MASK)));
  const auto check_scale = [&](const char* name, attentile_input& scale, uint32_t input) {
    return check_tensor(name, scale, {false, batch, 1, problem.k_heads}, kWord,
                        has_input(problem, input));
  };
  ATTENTILE_TRY(check_scale("q_scale", tensors.q_scale, ATTENTILE_INPUT_Q_SCALE));
  ATTENTILE_TRY(check_scale("k_scale", tensors.k_scale, ATTENTILE_INPUT_K_SCALE));
  ATTENTILE_TRY(check_scale("v_scale", tensors.v_scale, ATTENTILE_INPUT_V_SCALE));
  ATTENTILE_TRY(check_scale("out_scale", tensors.out_scale, ATTENTILE_INPUT_OUT_SCALE));
  ATTENTILE_TRY(check_tensor("q_latent", tensors.q_latent, query_shape(problem), problem.dtype,
                             has_latent_queries(problem)));
  if (has_latent_queries(problem)) tensors.k_scale = tensors.v_scale;
  return check_pointer("schedule", tensors.schedule, true, true, 4);
}

Status check_optional_inputs(const AttentionProblem& problem, AttentionTensors& tensors) {
  const int64_t batch = problem.batch;
  ATTENTILE_TRY(check_pointer("sinks", tensors.sinks, has_input(problem, ATTENTILE_INPUT_SINKS),
                              problem.q_heads == 0, 4));

  tensors.alibi_slopes.strides.head = tensors.key_mask.strides.token =
      tensors.key_bias.strides.token = 1;
  ATTENTILE_TRY(check_tensor("alibi_slopes", tensors.alibi_slopes,
                             {false, batch, 1, problem.q_heads}, ATTENTILE_DTYPE_FP32,
                             has_input(problem, ATTENTILE_INPUT_ALIBI_SLOPES)));
  const Shape per_key = key_shape(problem, 1);
  ATTENTILE_TRY(check_tensor("key_mask", tensors.key_mask, per_key, ATTENTILE_DTYPE_BOOL,
                             has_input(problem, ATTENTILE_INPUT_KEY_MASK)));
  ATTENTILE_TRY(check_tensor("key_bias", tensors.key_bias, per_key, ATTENTILE_DTYPE_FP32,
                             has_input(problem, ATTENTILE_INPUT_KEY_BIAS)));

  return check_tensor("mask", tensors.mask, mask_shape(problem), problem.mask_dtype,
                      problem.mask_dtype != ATTENTILE_DTYPE_NONE);
}

}  // namespace

Status validate_problem(AttentionProblem& problem) {
  ATTENTILE_TRY(check_shapes(problem));
  ATTENTILE_TRY(check_options(problem));
  ATTENTILE_TRY(check_compression(problem));
  if (has_compressed_keys(problem)) problem.causal = 1;
  if (problem.kv_dtype == ATTENTILE_DTYPE_NONE) problem.kv_dtype = problem.dtype;
  if (problem.out_dtype == ATTENTILE_DTYPE_NONE) {
    problem.out_dtype = has_fp8_queries(problem) ? ATTENTILE_DTYPE_BF16 : problem.dtype;
  }
  ATTENTILE_TRY(check_cache(problem));
  ATTENTILE_TRY(check_query_and_output_types(problem));
  ATTENTILE_TRY(check_serving_options(problem));
  ATTENTILE_TRY(check_mask(problem));
  ATTENTILE_TRY(check_custom_mask(problem));
  ATTENTILE_TRY(check_optional_gradients(problem));
  if (problem.has_scale == 0) {
    const int64_t width = problem.head_dim + (has_latent_queries(problem) ? problem.value_dim : 0);
    problem.scale = static_cast<float>(1 / std::sqrt(static_cast<double>(width)));
  }
  const auto bound = [](int64_t given, int64_t tokens) {
    return given < 0 ? tokens : lesser(given, tokens);
  };
  problem.max_seqlen_q = bound(problem.max_seqlen_q, problem.q_tokens);
  problem.max_seqlen_k = bound(problem.max_seqlen_k, problem.k_tokens);
  if (!has_query_lengths(problem)) {
    ATTENTILE_TRY(check_bound("max_seqlen_q", problem.max_seqlen_q, problem.q_tokens));
  }
  if (has_input(problem, ATTENTILE_INPUT_TREE_MASK)) {
    if (!has_query_lengths(problem)) {
      ATTENTILE_TRY(check_bound("tree_tokens", problem.tree_tokens, problem.q_tokens));
    }
    problem.max_seqlen_q = lesser<int64_t>(problem.max_seqlen_q, problem.tree_tokens);
  }
  if (!has_input(problem, ATTENTILE_INPUT_CU_SEQLENS_K | ATTENTILE_INPUT_SEQLENS_K)) {
    ATTENTILE_TRY(check_bound("max_seqlen_k", problem.max_seqlen_k, problem.k_tokens));
  }
  problem.window_left = lesser(problem.window_left, 4 * kPositionLimit);
  problem.window_right = lesser(problem.window_right, 4 * kPositionLimit);
  return {};
}

Status validate_backward(const AttentionProblem& problem) {
  const char* option = serving_option(problem);
  if (option == nullptr) return {};
  return unsupported("attention with %s is forward only, and has no gradients", option);
}

Status validate_lengths(const AttentionProblem& problem, const AttentionTensors& tensors) {
  const auto vector = [&](const char* name, const void* data, uint32_t input, int64_t size) {
    return check_pointer(name, data, has_input(problem, input), size == 0, 4);
  };
  const int64_t batch = problem.batch;
  ATTENTILE_TRY(vector("cu_seqlens_q", tensors.cu_seqlens_q, ATTENTILE_INPUT_CU_SEQLENS_Q, 1));
  ATTENTILE_TRY(vector("cu_seqlens_k", tensors.cu_seqlens_k, ATTENTILE_INPUT_CU_SEQLENS_K, 1));
  ATTENTILE_TRY(vector("seqlens_q", tensors.seqlens_q, ATTENTILE_INPUT_SEQLENS_Q, batch));
  return vector("seqlens_k", tensors.seqlens_k, ATTENTILE_INPUT_SEQLENS_K, batch);
}

Status validate_tensors(const AttentionProblem& problem, AttentionTensors& tensors) {
  ATTENTILE_TRY(validate_inputs(problem, tensors));
  const Shape queries = query_shape(problem);
  ATTENTILE_TRY(check_output("out", tensors.out, queries, problem.out_dtype, problem.value_dim));
  if (tensors.lse.data == nullptr) return {};
  return check_output("lse", tensors.lse, queries, ATTENTILE_DTYPE_FP32, 1);
}

Status validate_inputs(const AttentionProblem& problem, AttentionTensors& tensors) {
  const Shape queries = query_shape(problem);
  const Shape keys = cache_shape(problem);
  if (problem.head_dim > 0) {
    ATTENTILE_TRY(check_tensor("q", tensors.q, queries, problem.dtype));
    ATTENTILE_TRY(check_tensor("k", tensors.k, keys, problem.kv_dtype));
  } else {
    tensors.q = tensors.k = {};
  }
  ATTENTILE_TRY(check_tensor("v", tensors.v, keys, problem.kv_dtype));
  ATTENTILE_TRY(check_pointer("dropout_seed", tensors.dropout_seed, problem.dropout > 0, false, 8));
  ATTENTILE_TRY(check_pointer("error_flag", tensors.error_flag, true, true, 4));
  ATTENTILE_TRY(validate_lengths(problem, tensors));
  ATTENTILE_TRY(check_optional_inputs(problem, tensors));
  ATTENTILE_TRY(check_custom_mask_tensors(problem, tensors));
  return check_serving_inputs(problem, tensors);
}

Status validate_gradients(const AttentionProblem& problem, const AttentionTensors& tensors,
                          AttentionGradients& gradients) {
  constexpr attentile_dtype kFp32 = ATTENTILE_DTYPE_FP32;
  const Shape queries = query_shape(problem);
  const Shape keys = key_shape(problem, problem.k_heads);
  ATTENTILE_TRY(check_pointer("lse", tensors.lse.data, true, queries.empty(), 4));
  ATTENTILE_TRY(check_tensor("d_out", gradients.d_out, queries, problem.dtype));
  if (gradients.d_lse.data != nullptr) {
    ATTENTILE_TRY(check_tensor("d_lse", gradients.d_lse, queries, kFp32));
  }
  ATTENTILE_TRY(check_output("d_q", gradients.d_q, queries, problem.dtype, problem.head_dim));
  ATTENTILE_TRY(check_output("d_k", gradients.d_k, keys, problem.dtype, problem.head_dim));
  ATTENTILE_TRY(check_output("d_v", gradients.d_v, keys, problem.dtype, problem.value_dim));

  ATTENTILE_TRY(check_pointer("d_sinks", gradients.d_sinks,
                              wants_gradient(problem, ATTENTILE_GRADIENT_SINKS),
                              problem.q_heads == 0, 4));
  gradients.d_key_bias.strides.token = 1;
  ATTENTILE_TRY(check_output("d_key_bias", gradients.d_key_bias, key_shape(problem, 1), kFp32, 1,
                             wants_gradient(problem, ATTENTILE_GRADIENT_KEY_BIAS)));
  return check_output("d_mask", gradients.d_mask, mask_shape(problem), kFp32, problem.k_tokens,
                      wants_gradient(problem, ATTENTILE_GRADIENT_MASK));
}

Status check_error_bits(uint32_t bits) {
  if (bits == 0) return {};
  constexpr std::array kFaults{
      "cu_seqlens_q decreases, or leaves the range from 0 to q's tokens",
      "seqlens_q is negative, or exceeds its sequence's tokens",
      "max_seqlen_q is less than a sequence's length",
      "cu_seqlens_k decreases, or leaves the range from 0 to k's tokens",
      "seqlens_k is negative, or exceeds its tokens or entries",
      "max_seqlen_k is less than a sequence's length",
      "page_table names a page outside the cache",
      "schedule was not made for this batch",
      "cu_seqlens decreases, or leaves the range from 0 to the new tokens",
      "seqlens_k is negative, or leaves no room for the new tokens",
      "a rotary position lies outside the rotary tables",
      "slots names a slot past the end of the cache",
      "starts, ends or seqlens_k give a range that leaves the keys",
      "compressed has too few entries, bad offsets or a bad page",
      "the cache has no room for the new entries, or past_seqlens is negative",
      "state_rows names a row past the end of the state"};
  std::array<char, 360> text{};  // which leaves a Status room to count the rest
  int unnamed = 0;
  for (size_t bit = 0; bit < kFaults.size(); ++bit) {
    if ((bits >> bit & 1U) == 0) continue;
    const size_t used = std::strlen(text.data());
    if (used + std::strlen("; ") + std::strlen(kFaults[bit]) >= text.size()) {
      ++unnamed;
      continue;
    }
    std::snprintf(&text[used], text.size() - used, "%s%s", used == 0 ? "" : "; ", kFaults[bit]);
  }
  if (text[0] == '\0') {
    return invalid_argument("the error flag is 0x%x, which no run sets; clear it first", bits);
  }
  if (unnamed > 0) return invalid_argument("%s; and %d more", text.data(), unnamed);
  return invalid_argument("%s", text.data());
}

}  // namespace attentile
