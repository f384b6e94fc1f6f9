// Attention that quantises by itself: its problem, its blocks of keys and its weights.
// core/quantisation.h has the scales, and docs/fp8.md the whole method.
#pragma once

#include <cstdint>
#include <memory>

#include "attentile/attentile.h"
#include "core/numeric.h"
#include "core/problem.h"
#include "core/status.h"

namespace attentile {

using Fp8Method = attentile_fp8_method;

struct Fp8Problem : AttentionProblem {
  Fp8Method method;
};

inline constexpr int kMaxFp8Dim = 256;
inline constexpr int kMaxRepairedDim = 128;
inline constexpr int kRepairedKeys = 64;  // of a block

// Takes a problem that validate_problem has passed.
Status validate_fp8(const Fp8Problem& problem);

inline bool has_int8_dots(const Fp8Method& method) {
  return method.qk_dtype == ATTENTILE_DTYPE_INT8;
}

inline bool repairs(const Fp8Method& method) { return method.repair_tau >= 0; }

// Keys are weighed in blocks of this many, counted from their sequence's first. Results depend on
// it, so every back end uses what fits Hopper's registers.
inline int32_t fp8_block_keys(const Fp8Problem& problem) {
  const int64_t width = greater(problem.head_dim, problem.value_dim);
  if (repairs(problem.method)) return kRepairedKeys;
  if (width > 128) return 64;
  // A custom mask's edges tend to lie at multiples of 64.
  return width > 64 && has_int8_dots(problem.method) && !has_custom_mask(problem) ? 96 : 128;
}

// E4M3 queries and keys share a scale, and diagonal_first an order, in spans of this many tokens.
inline constexpr int32_t kSpanTokens = 128;

// With diagonal_first, the block that a query takes first. From the last one it wraps around.
ATTENTILE_HOST_DEVICE int32_t diagonal_block(int32_t query, int32_t queries, int32_t blocks) {
  return static_cast<int32_t>(int64_t{query / kSpanTokens} * blocks /
                              ceil_div(queries, kSpanTokens));
}

// Each row has a reference logit, at first the highest of its first block with a live key. A later
// block's highest replaces it if that lies over `headroom` above. A key then weighs
// 2^(logit - reference + peak), rounded to E4M3, and the row's denominator sums the rounded
// weights. Logits here are to base 2.
struct WeightRange {
  float peak;
  float headroom;

  // The usual range reaches 446, just under E4M3's largest, so that few small weights vanish.
  // Less headroom would rescale more often, and more would cost accuracy on outliers.
  static WeightRange of(const Fp8Method& method) {
    return method.lazy_rescale != 0 ? WeightRange{0, 8} : WeightRange{7, 1.8F};
  }
};

// An E4M3 byte 8 e + f means 2^(e - 7) (1 + f / 8), so it is nearly linear in the logarithm.
struct BitExp {
  static constexpr float kSlope = 8;
  static constexpr float kIntercept = 56;
  static constexpr float kLowest = 8;  // anything under it becomes 0
  static constexpr float kHighest = 126;
};

class Fp8Plan : public BackendPlan {
 public:
  virtual Status run(const AttentionTensors& tensors, void* workspace,
                     const Stream& stream) const = 0;
};

using Fp8Planner = Status(const Fp8Problem& problem, std::unique_ptr<Fp8Plan>& plan);

}  // namespace attentile
