// Online softmax whose weights are E4M3, by the rule of WeightRange (core/fp8.h). It keeps no sums:
// the product with V adds up the rounded weights too.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/fp8.h"
#include "core/numeric.h"
#include "core/quantisation.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/bytes.h"
#include "tile/registers.h"

namespace attentile::tile {

// A block's logits, to base 2, are its scores times their row's factor, which is positive.
template <int kColumns>
struct ScaledScores {
  Accumulator<kColumns> scores;
  float factor[kThreadRows];
  float highest[kThreadRows];  // of the thread's logits
};

class Fp8Softmax {
 public:
  ATTENTILE_DEVICE void clear() { offset_[0] = offset_[1] = FLT_MAX; }

  ATTENTILE_DEVICE void resume(const float (&offsets)[kThreadRows]) {
    offset_[0] = offsets[0];
    offset_[1] = offsets[1];
  }

  // A key weighs 2^(logit + offset).
  ATTENTILE_DEVICE float offset(int row) const { return offset_[row]; }

  // The same in all lanes.
  template <int kColumns>
  ATTENTILE_DEVICE bool must_move(const ScaledScores<kColumns>& block, WeightRange range) const {
    return ptx::any_lane(exceeds(0, block.highest[0], range) ||
                         exceeds(1, block.highest[1], range));
  }

  // Moves the references that the block exceeds, and gives what each row's sums are multiplied by.
  template <int kColumns>
  ATTENTILE_DEVICE void move(const ScaledScores<kColumns>& block, WeightRange range,
                             float (&rescale)[kThreadRows]) {
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      const float highest = quad_max(block.highest[row]);
      // Rounded upward, so that a huge logit's weight may saturate but never vanishes.
      const float wanted = ptx::fma(ptx::abs(highest), 0x1p-22F, range.peak - highest);
      const bool moves = exceeds(row, highest, range) && wanted < offset_[row];
      rescale[row] = moves ? ptx::exp2(wanted - offset_[row]) : 1.0F;
      if (moves) offset_[row] = wanted;
    }
  }

  template <int kColumns>
  ATTENTILE_DEVICE float exponent(ScaledScores<kColumns>& block, int row, int slot) const {
    return ptx::fma(block.scores.at(row, slot), block.factor[row], offset_[row]);
  }

  // Of four slots, as a word.
  template <int kColumns>
  ATTENTILE_DEVICE uint32_t weights(ScaledScores<kColumns>& block, int row, int slot) const {
    const auto weight = [&](int i) { return ptx::exp2(exponent(block, row, slot + i)); };
    return ptx::pack_fp8(weight(0), weight(1), weight(2), weight(3));
  }

  // By BitExp. Both of its limits are saturating multiply-adds, which run twice as fast as
  // comparisons.
  template <int kColumns>
  ATTENTILE_DEVICE uint32_t weights_by_bits(ScaledScores<kColumns>& block, int row,
                                            int slot) const {
    constexpr float kSlope = BitExp::kSlope / BitExp::kHighest;
    constexpr float kIntercept = BitExp::kIntercept / BitExp::kHighest;
    constexpr float kVanishes = BitExp::kLowest / BitExp::kHighest * (1 - 0x1p-18F);
    constexpr float kSteep = 0x1p30F;
    const float slope = block.factor[row] * kSlope;
    const float intercept = ptx::fma(offset_[row], kSlope, kIntercept);
    const auto rounded = [&](int i) {
      const float share = ptx::saturate(ptx::fma(block.scores.at(row, slot + i), slope, intercept));
      const float kept = ptx::saturate(ptx::fma(share, kSteep, -kVanishes * kSteep));
      return ptx::fma(share * kept, BitExp::kHighest, kRoundsToInteger);
    };
    return low_bytes(rounded(0), rounded(1), rounded(2), rounded(3));
  }

  // Turns the scores into what rounding took from those weights that reach `tau`, and adds that to
  // the thread's `sums`.
  template <int kColumns>
  ATTENTILE_DEVICE void find_residuals(ScaledScores<kColumns>& block,
                                       const Fp8Operand<kColumns>& weights, float tau,
                                       float (&sums)[kThreadRows]) const {
    block.scores.for_each([&](float& residual, int row, int slot) {
      const float exact = lesser(ptx::exp2(exponent(block, row, slot)), kLargestE4m3);
      const float rounded = weights.at(row, slot);
      residual = rounded >= tau ? exact - rounded : 0.0F;
      sums[row] += residual;
    });
  }

 private:
  ATTENTILE_DEVICE bool exceeds(int row, float logit, WeightRange range) const {
    return logit + offset_[row] > range.peak + range.headroom;
  }

  float offset_[kThreadRows];  // FLT_MAX until the row has seen a live key
};

}  // namespace attentile::tile
