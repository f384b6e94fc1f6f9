#include "core/sparse.h"

#include <cfloat>
#include <cinttypes>
#include <cmath>
#include <cstdint>

#include "core/checks.h"

namespace attentile {
namespace {

constexpr int64_t kFullWidth = kLatentChannels + kRopeChannels;

Status check_format(const SparseProblem& problem) {
  if (problem.head_dim != kFullWidth && problem.head_dim != kLatentChannels) {
    return invalid_argument("head_dim is %" PRId64 "; it must be 576 or 512", problem.head_dim);
  }
  if (problem.head_dim == kFullWidth && problem.extra_keys.entries != 0) {
    return invalid_argument("head_dim is 576; with an extra cache it must be 512");
  }
  if (problem.key_format == ATTENTILE_KEYS_PLAIN) return {};
  const bool is_v4 = problem.key_format == ATTENTILE_KEYS_584_BYTES;
  if (!is_v4 && problem.key_format != ATTENTILE_KEYS_656_BYTES) {
    return invalid_argument("key_format is %u; it must be an attentile_key_format value",
                            problem.key_format);
  }
  const int bytes = is_v4 ? V4Format::kTokenBytes : SparseFormat::kTokenBytes;
  if (const int64_t width = is_v4 ? kLatentChannels : kFullWidth; problem.head_dim != width) {
    return invalid_argument("head_dim is %" PRId64 "; the %d-byte format has %" PRId64 " channels",
                            problem.head_dim, bytes, width);
  }
  if (problem.dtype == ATTENTILE_DTYPE_FP16) {
    return invalid_argument(
        "dtype is fp16, which lacks the range of the %d-byte format's keys; use bf16", bytes);
  }
  return {};
}

Status check_list_shape(const attentile_key_list_shape& keys, attentile_key_format format) {
  ATTENTILE_TRY(check_pool(keys.pages, keys.page_size));
  ATTENTILE_TRY(check_range("pages", keys.pages, 0, INT32_MAX / keys.page_size));
  if (format == ATTENTILE_KEYS_584_BYTES) {
    ATTENTILE_TRY(check_range("page_size", keys.page_size, 1, UINT32_MAX / V4Format::kTokenBytes));
  }
  return check_range("entries", keys.entries, 0, kTokenLimit - 1);
}

Status check_sizes(const SparseProblem& problem) {
  int64_t most_rows = kTokenLimit - 1;
  const auto check_axis = [&most_rows](const char* name, int64_t extent) -> Status {
    ATTENTILE_TRY(check_range(name, extent, 0, most_rows));
    most_rows /= greater<int64_t>(extent, 1);
    return {};
  };
  ATTENTILE_TRY(check_axis("heads", problem.heads));
  ATTENTILE_TRY(check_axis("tokens", problem.tokens));
  ATTENTILE_TRY(check_axis("batch", problem.batch));
  ATTENTILE_TRY(check_list_shape(problem.keys, problem.key_format));
  return check_list_shape(problem.extra_keys, problem.key_format);
}

Status check_key_list(const char* name, const SparseProblem& problem,
                      const attentile_key_list_shape& shape, attentile_key_list& list) {
  const bool is_plain = problem.key_format == ATTENTILE_KEYS_PLAIN;
  const int unit_bytes = is_plain ? element_bytes(problem.dtype) : 1;
  Strides& strides = list.cache.strides;
  ATTENTILE_TRY(check_pointer(name, list.cache.data, true, shape.pages == 0, unit_bytes));
  if (problem.key_format == ATTENTILE_KEYS_584_BYTES) strides.token = V4Format::kDataBytes;
  ATTENTILE_TRY(normalise_strides(name, strides, {false, shape.pages, shape.page_size, 1}));
  ATTENTILE_TRY(check_range("a stride of the cache", greater(strides.batch, strides.token), 0,
                            INT64_MAX / unit_bytes));
  strides.batch *= unit_bytes;
  strides.token *= unit_bytes;

  const Shape lists{false, problem.batch, problem.tokens, 1};
  ATTENTILE_TRY(check_pointer("indices", list.indices.data, true,
                              lists.empty() || shape.entries == 0, sizeof(int32_t)));
  ATTENTILE_TRY(
      normalise_strides("indices", list.indices.strides, shape.entries == 0 ? Shape{} : lists));
  ATTENTILE_TRY(check_pointer("lengths", list.lengths.data, true, true, sizeof(int32_t)));
  return normalise_strides("lengths", list.lengths.strides, lists);
}

}  // namespace

Status validate_problem(SparseProblem& problem) {
  ATTENTILE_TRY(check_float_dtype("dtype", problem.dtype));
  ATTENTILE_TRY(check_format(problem));
  if (problem.extra_keys.pages == 0) problem.extra_keys.page_size = 1;
  ATTENTILE_TRY(check_sizes(problem));
  ATTENTILE_TRY(check_cpu_threads(problem.cpu_threads));
  ATTENTILE_TRY(check_range("sm_margin", problem.sm_margin, 0, INT32_MAX));
  ATTENTILE_TRY(check_range("reserved", problem.reserved, 0, 0));
  ATTENTILE_TRY(check_range("num_splits", problem.num_splits, 0, kMaxSplits));
  if (problem.has_scale == 0) {
    problem.scale = static_cast<float>(1 / std::sqrt(static_cast<double>(problem.head_dim)));
  }
  if (problem.scale >= FLT_MIN && std::isfinite(problem.scale * kLog2E)) return {};
  return invalid_argument("scale is %g; it must be positive and finite in float32", problem.scale);
}

Status validate_tensors(const SparseProblem& problem, SparseTensors& tensors,
                        const std::array<const char*, 2>& cache_names) {
  constexpr attentile_dtype kFp32 = ATTENTILE_DTYPE_FP32;
  const Shape rows{false, problem.batch, problem.tokens, problem.heads};
  ATTENTILE_TRY(check_tensor("q", tensors.q, rows, problem.dtype));
  ATTENTILE_TRY(check_key_list(cache_names[0], problem, problem.keys, tensors.keys));
  ATTENTILE_TRY(check_key_list(cache_names[1], problem, problem.extra_keys, tensors.extra_keys));
  ATTENTILE_TRY(check_pointer("sinks", tensors.sinks, true, true, sizeof(float)));
  ATTENTILE_TRY(check_output("out", tensors.out, rows, problem.dtype, kLatentChannels));
  ATTENTILE_TRY(check_output("lse", tensors.lse, rows, kFp32, 1, tensors.lse.data != nullptr));
  if (tensors.max_logits.data != nullptr && has_v4_keys(problem)) {
    return invalid_argument("max_logits cannot be given with extra keys or the 584-byte format");
  }
  return check_output("max_logits", tensors.max_logits, rows, kFp32, 1,
                      tensors.max_logits.data != nullptr);
}

}  // namespace attentile
