#include "core/two_segment.h"

#include <bit>
#include <cfloat>
#include <cinttypes>
#include <cmath>
#include <cstdint>

#include "core/checks.h"

namespace attentile {
namespace {

Status check_sizes(const TwoSegmentProblem& problem) {
  if (problem.head_dim < 64 || problem.head_dim > kMaxTwoSegmentDim ||
      !std::has_single_bit(static_cast<uint64_t>(problem.head_dim))) {
    return invalid_argument("head_dim is %" PRId64 "; it must be 64, 128, 256 or 512",
                            problem.head_dim);
  }
  int64_t most_rows = kTokenLimit - 1;
  const auto check_axis = [&most_rows](const char* name, int64_t extent) -> Status {
    ATTENTILE_TRY(check_range(name, extent, 0, most_rows));
    most_rows /= greater<int64_t>(extent, 1);
    return {};
  };
  ATTENTILE_TRY(check_axis("heads", problem.heads));
  ATTENTILE_TRY(check_axis("tokens", problem.tokens));
  return check_axis("batch", problem.batch);
}

Status check_segments(const TwoSegmentProblem& problem) {
  ATTENTILE_TRY(check_range("keys", problem.keys, 0, kTokenLimit - 1));
  if (problem.n_compressed >= 0 && problem.window_len >= 0 &&
      problem.window_len <= problem.keys - problem.n_compressed) {
    return {};
  }
  return invalid_argument("n_compressed is %" PRId64 " and window_len is %" PRId64
                          "; neither may be negative, and together they must fit the %" PRId64
                          " keys",
                          problem.n_compressed, problem.window_len, problem.keys);
}

Status check_values(const TwoSegmentProblem& problem, attentile_input& v) {
  const Shape shape{false, problem.batch, live_keys(problem), problem.head_dim};
  ATTENTILE_TRY(check_tensor("v", v, shape, problem.dtype));
  if (shape.tokens <= 1) v.strides.token = 1;
  if (shape.empty() || v.strides.token == 1 || v.strides.head == 1) return {};
  return invalid_argument("v has a token stride of %" PRId64 " and a head stride of %" PRId64
                          "; one of them must be 1",
                          v.strides.token, v.strides.head);
}

}  // namespace

Status validate_problem(TwoSegmentProblem& problem) {
  ATTENTILE_TRY(check_float_dtype("dtype", problem.dtype));
  ATTENTILE_TRY(check_sizes(problem));
  ATTENTILE_TRY(check_segments(problem));
  ATTENTILE_TRY(check_cpu_threads(problem.cpu_threads));
  ATTENTILE_TRY(check_range("align", problem.align, 0, 1));
  ATTENTILE_TRY(check_range("sink_mode", problem.sink_mode, 0, 1));
  ATTENTILE_TRY(check_range("reserved", problem.reserved, 0, 0));
  if (problem.has_scale == 0) {
    problem.scale = static_cast<float>(1 / std::sqrt(static_cast<double>(problem.head_dim)));
  }
  if (problem.scale >= FLT_MIN && std::isfinite(problem.scale)) return {};
  return invalid_argument("scale is %g; it must be positive and finite in float32", problem.scale);
}

Status validate_tensors(const TwoSegmentProblem& problem, TwoSegmentTensors& tensors) {
  constexpr attentile_dtype kFp32 = ATTENTILE_DTYPE_FP32;
  const Shape rows{false, problem.batch, problem.tokens, problem.heads};
  const Shape keys{false, problem.batch, live_keys(problem), 1};
  ATTENTILE_TRY(check_tensor("q", tensors.q, rows, problem.dtype));
  ATTENTILE_TRY(check_tensor("k", tensors.k, keys, problem.dtype));
  ATTENTILE_TRY(check_values(problem, tensors.v));
  ATTENTILE_TRY(check_tensor("sinks", tensors.sinks, rows, kFp32, tensors.sinks.data != nullptr));
  ATTENTILE_TRY(check_output("out", tensors.out, rows, problem.dtype, problem.head_dim));
  return check_output("lse", tensors.lse, rows, kFp32, 1, tensors.lse.data != nullptr);
}

}  // namespace attentile
