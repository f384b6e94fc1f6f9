#include "core/preparation.h"

#include <cinttypes>
#include <cmath>
#include <cstdint>

#include "core/checks.h"

namespace attentile {
namespace {

// Sets the default.
Status check_fp32_or(attentile_dtype own, const char* name, attentile_dtype& dtype) {
  if (dtype == ATTENTILE_DTYPE_NONE) dtype = own;
  if (dtype == own || dtype == ATTENTILE_DTYPE_FP32) return {};
  return invalid_argument("%s is %s; it must be fp32 or dtype, %s", name, dtype_name(dtype),
                          dtype_name(own));
}

Status check_count(const char* name, int64_t count) {
  return check_range(name, count, 0, kTokenLimit - 1);
}

Status check_numbers(const char* name, const void* data, int32_t is_wide, int64_t tokens) {
  return check_pointer(name, data, true, tokens == 0, is_wide != 0 ? 8 : 4);
}

Shape token_rows(int64_t tokens, int64_t heads = 1) { return {false, 1, tokens, heads}; }

Status check_index_options(PrepareProblem& problem) {
  ATTENTILE_TRY(check_count("index_heads", problem.index_heads));
  ATTENTILE_TRY(check_count("index_rotary_tokens", problem.index_rotary_tokens));
  ATTENTILE_TRY(check_fp32_or(problem.dtype, "index_rotary_dtype", problem.index_rotary_dtype));
  if (problem.index_weights_dtype == ATTENTILE_DTYPE_NONE) {
    problem.index_weights_dtype = problem.dtype;
  }
  ATTENTILE_TRY(check_float_dtype("index_weights_dtype", problem.index_weights_dtype));
  if (std::isfinite(static_cast<float>(problem.index_weight_scale))) return {};
  return invalid_argument("index_weight_scale is %g; it must be finite in fp32",
                          problem.index_weight_scale);
}

Status check_index_tensors(const PrepareProblem& problem, PrepareTensors& tensors) {
  const bool used = problem.index_heads > 0;
  const Shape rows = token_rows(problem.tokens, problem.index_heads);
  ATTENTILE_TRY(check_tensor("index_q", tensors.index_q, rows, problem.dtype, used));
  ATTENTILE_TRY(check_tensor("index_weights", tensors.index_weights, rows,
                             problem.index_weights_dtype, used));
  ATTENTILE_TRY(check_tensor("index_rotary_table", tensors.index_rotary_table,
                             token_rows(problem.index_rotary_tokens), problem.index_rotary_dtype,
                             used));
  ATTENTILE_TRY(check_output("index_q_out", tensors.index_q_out, rows, ATTENTILE_DTYPE_FP8_E4M3,
                             kIndexChannels, used));
  return check_output("index_weights_out", tensors.index_weights_out, rows, ATTENTILE_DTYPE_FP32, 1,
                      used);
}

Status check_query_format(PrepareProblem& problem) {
  ATTENTILE_TRY(check_range("format", problem.format, 0, ATTENTILE_QUERY_V4));
  if (problem.format == ATTENTILE_QUERY_MLA) {
    if (problem.latent_dim == 0 || problem.latent_dim == kLatentChannels) return {};
    return invalid_argument("latent_dim is %" PRId64 "; it must be %d, or 0", problem.latent_dim,
                            kLatentChannels);
  }
  if (problem.latent_dim != V4Format::kCodedChannels) {
    return invalid_argument("latent_dim is %" PRId64 "; V4's must be %d", problem.latent_dim,
                            V4Format::kCodedChannels);
  }
  if (problem.out_dtype != problem.dtype) {
    return invalid_argument("out_dtype is %s; V4's must be dtype, %s",
                            dtype_name(problem.out_dtype), dtype_name(problem.dtype));
  }
  problem.index_interleaved = 1;
  return check_norm_eps(problem.norm_eps);
}

}  // namespace

Status check_norm_eps(float norm_eps) {
  if (std::isfinite(norm_eps) && norm_eps >= 0) return {};
  return invalid_argument("norm_eps is %g; it must be finite, and not negative", norm_eps);
}

Status check_cache(attentile_output& cache, attentile_write_format format, attentile_dtype dtype,
                   const Shape& slots, int64_t plain_width) {
  constexpr attentile_dtype kByte = ATTENTILE_DTYPE_FP8_E4M3;
  const bool has_584_bytes = format == ATTENTILE_WRITE_V4_584_BYTES;
  if (format == ATTENTILE_WRITE_INDEXER || has_584_bytes) {
    const int token_bytes = has_584_bytes ? V4Format::kTokenBytes : IndexFormat::kTokenBytes;
    ATTENTILE_TRY(check_output("cache", cache, {false, slots.batch, 1, 1}, kByte,
                               slots.tokens * token_bytes));
  } else if (format == ATTENTILE_WRITE_SPARSE_MLA) {
    ATTENTILE_TRY(check_output("cache", cache, slots, kByte, SparseFormat::kTokenBytes));
  } else {
    return check_output("cache", cache, slots, dtype, plain_width);
  }
  const int alignment = has_584_bytes ? V4Format::kScaleBytes : 4;
  if ((cache.strides.batch | cache.strides.token) % alignment != 0) {
    return invalid_argument("cache has strides (%" PRId64 ", %" PRId64
                            "); its scales need multiples of %d bytes",
                            cache.strides.batch, cache.strides.token, alignment);
  }
  return check_pointer("cache", cache.data, true, true, alignment);
}

Status validate_problem(PrepareProblem& problem) {
  ATTENTILE_TRY(check_float_dtype("dtype", problem.dtype));
  ATTENTILE_TRY(check_cpu_threads(problem.cpu_threads));
  if (problem.out_dtype == ATTENTILE_DTYPE_NONE) problem.out_dtype = problem.dtype;
  if (problem.out_dtype != problem.dtype && problem.out_dtype != ATTENTILE_DTYPE_FP8_E4M3) {
    return invalid_argument("out_dtype is %s; it must be fp8_e4m3 or dtype, %s",
                            dtype_name(problem.out_dtype), dtype_name(problem.dtype));
  }
  ATTENTILE_TRY(check_count("tokens", problem.tokens));
  ATTENTILE_TRY(check_count("heads", problem.heads));
  ATTENTILE_TRY(check_query_format(problem));
  ATTENTILE_TRY(check_count("rotary_tokens", problem.rotary_tokens));
  ATTENTILE_TRY(check_fp32_or(problem.dtype, "rotary_dtype", problem.rotary_dtype));
  return check_index_options(problem);
}

Status validate_tensors(const PrepareProblem& problem, PrepareTensors& tensors) {
  const Shape rows = token_rows(problem.tokens, problem.heads);
  ATTENTILE_TRY(
      check_numbers("positions", tensors.positions, problem.int64_positions, problem.tokens));
  ATTENTILE_TRY(check_tensor("q_rope", tensors.q_rope, rows, problem.dtype));
  ATTENTILE_TRY(
      check_tensor("q_latent", tensors.q_latent, rows, problem.dtype, problem.latent_dim > 0));
  ATTENTILE_TRY(check_tensor("rotary_table", tensors.rotary_table,
                             token_rows(problem.rotary_tokens), problem.rotary_dtype));
  ATTENTILE_TRY(check_pointer("q_scale", tensors.q_scale,
                              problem.out_dtype == ATTENTILE_DTYPE_FP8_E4M3, true, 4));
  ATTENTILE_TRY(check_output("out", tensors.out, rows, problem.out_dtype,
                             problem.latent_dim + kRopeChannels));
  ATTENTILE_TRY(check_index_tensors(problem, tensors));
  return check_pointer("error_flag", tensors.error_flag, true, true, 4);
}

Status validate_problem(WriteProblem& problem) {
  ATTENTILE_TRY(check_float_dtype("dtype", problem.dtype));
  ATTENTILE_TRY(check_cpu_threads(problem.cpu_threads));
  ATTENTILE_TRY(check_range("format", problem.format, 0, ATTENTILE_WRITE_V4_584_BYTES));
  if (problem.tight_scales != 0 && problem.format != ATTENTILE_WRITE_SPARSE_MLA) {
    return invalid_argument("tight_scales is set, but only the 656-byte format has that choice");
  }
  if (problem.index_interleaved != 0 && problem.format != ATTENTILE_WRITE_INDEXER) {
    return invalid_argument("index_interleaved is set, but the format is not the indexer's");
  }
  if (problem.norm_dtype != ATTENTILE_DTYPE_NONE) {
    ATTENTILE_TRY(check_fp32_or(problem.dtype, "norm_dtype", problem.norm_dtype));
  }
  ATTENTILE_TRY(check_norm_eps(problem.norm_eps));
  ATTENTILE_TRY(check_count("tokens", problem.tokens));
  ATTENTILE_TRY(check_pool(problem.pages, problem.page_size));
  ATTENTILE_TRY(check_range("pages * page_size", problem.pages * problem.page_size, 0, INT32_MAX));
  ATTENTILE_TRY(check_count("rotary_tokens", problem.rotary_tokens));
  return check_fp32_or(problem.dtype, "rotary_dtype", problem.rotary_dtype);
}

Status validate_tensors(const WriteProblem& problem, WriteTensors& tensors) {
  const bool is_index = problem.format == ATTENTILE_WRITE_INDEXER;
  const bool normalises = problem.norm_dtype != ATTENTILE_DTYPE_NONE;
  const int norm_bytes = element_bytes(problem.norm_dtype);
  const Shape rows = token_rows(problem.tokens);
  const int width = is_v4(problem.format) ? V4Format::kChannels : kLatentChannels + kRopeChannels;
  ATTENTILE_TRY(check_cache(tensors.cache, problem.format, cache_dtype(problem),
                            {false, problem.pages, problem.page_size, 1}, width));
  ATTENTILE_TRY(check_numbers("slots", tensors.slots, problem.int64_slots, problem.tokens));
  ATTENTILE_TRY(
      check_numbers("positions", tensors.positions, problem.int64_positions, problem.tokens));
  ATTENTILE_TRY(check_tensor("k", tensors.k, rows, problem.dtype));
  ATTENTILE_TRY(check_tensor("k_rope", tensors.k_rope, rows, problem.dtype,
                             !is_index && !is_v4(problem.format)));
  ATTENTILE_TRY(check_tensor("rotary_table", tensors.rotary_table,
                             token_rows(problem.rotary_tokens), problem.rotary_dtype));
  ATTENTILE_TRY(check_pointer("norm_weight", tensors.norm_weight, normalises, false, norm_bytes));
  ATTENTILE_TRY(
      check_pointer("norm_bias", tensors.norm_bias, normalises && is_index, true, norm_bytes));
  ATTENTILE_TRY(check_pointer("cache_scale", tensors.cache_scale,
                              problem.format == ATTENTILE_WRITE_MLA_FP8, true, 4));
  return check_pointer("error_flag", tensors.error_flag, true, true, 4);
}

}  // namespace attentile
