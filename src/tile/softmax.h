// Online softmax over the blocks of a row, with a lazy maximum.
//
// Weights are taken against a reference score that moves only when a score exceeds it by a factor
// of 16 or more in weight. So most blocks need no shuffle and no rescaling of the output. Whether a
// row's reference moves depends on that row alone.
#pragma once

#include "core/numeric.h"
#include "core/score.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::tile {

// The `Math` of core/score.h.
struct FastMath {
  ATTENTILE_DEVICE static float exp(float x) { return ptx::exp2(x * kLog2E); }
  ATTENTILE_DEVICE static float log(float x) { return ptx::log2(x) * kLn2; }
  ATTENTILE_DEVICE static float tanh(float x) { return ptx::tanh(x); }
  ATTENTILE_DEVICE static float abs(float x) { return ptx::abs(x); }
  ATTENTILE_DEVICE static float reciprocal(float x) { return ptx::reciprocal(x); }
};

// Never fused into a later addition, so that forward and backward round a huge logit alike.
ATTENTILE_DEVICE float rounded_product(float a, float b) { return ptx::fma(a, b, 0.0F); }

class OnlineSoftmax {
 public:
  // Starts rows that have seen no key. Their first block then goes to update().
  ATTENTILE_DEVICE void clear() {
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      reference_[row] = limit_[row] = -kInfinity;
      offset_[row] = sum_[row] = factor_[row] = 0;
    }
    moved_ = false;
  }

  // Takes the references from the rows' first block.
  template <int kColumns>
  ATTENTILE_DEVICE void start(Accumulator<kColumns>& scores, const SoftmaxScale& scale) {
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      reference_[row] = quad_max(thread_max(scores, row));
      sum_[row] = -0.0F;  // the zero whose addition the compiler may drop
    }
    adopt_references(scores, scale);
  }

  // Moves them as a later block needs. A rescale owed comes before that block's weights are used.
  template <int kColumns>
  ATTENTILE_DEVICE void update(Accumulator<kColumns>& scores, const SoftmaxScale& scale) {
    const float highest[kThreadRows] = {thread_max(scores, 0), thread_max(scores, 1)};
    moved_ = ptx::any_lane(highest[0] > limit_[0] || highest[1] > limit_[1]);
    if (moved_) move_references(scores, scale, highest);
  }

  // update(), exponentiate() and the rounding in one, for a kernel with registers for scores and
  // weights at once. It finds no maxima unless the weights' sums show that one is far too large.
  template <class Element, int kColumns>
  ATTENTILE_DEVICE void weigh(Accumulator<kColumns>& scores, const SoftmaxScale& scale,
                              Operand<Element, kColumns>& weights) {
    constexpr float kLargestSum = 16.0F * Accumulator<kColumns>::kSlots;
    float sums[kThreadRows];
    round_weights(scores, scale, weights, sums);
    const auto is_unfit = [&](int row) {
      return sums[row] > kLargestSum || limit_[row] == -kInfinity;
    };
    moved_ = ptx::any_lane(is_unfit(0) || is_unfit(1));
    if (moved_) {
      float highest[kThreadRows];
      ATTENTILE_UNROLL
      for (int row = 0; row < kThreadRows; ++row) {
        const bool quad_is_unfit = quad_max(is_unfit(row) ? 1.0F : 0.0F) > 0;
        highest[row] = quad_is_unfit ? thread_max(scores, row) : -kInfinity;
      }
      move_references(scores, scale, highest);
      round_weights(scores, scale, weights, sums);
    }
    sum_[0] += sums[0];
    sum_[1] += sums[1];
  }

  // Turns the block that start() or update() has seen into weights.
  template <int kColumns>
  ATTENTILE_DEVICE void exponentiate(Accumulator<kColumns>& scores, const SoftmaxScale& scale) {
    scores.for_each([&](float& score, int row, int) {
      score = ptx::exp2(ptx::fma(score, scale.to_exponent, offset_[row]));
      sum_[row] += score;
    });
  }

  // The same in all lanes.
  ATTENTILE_DEVICE bool owes_rescale() const { return moved_; }

  template <int kColumns>
  ATTENTILE_DEVICE void rescale(Accumulator<kColumns>& output) const {
    output.for_each([&](float& value, int row, int) { value *= factor_[row]; });
  }

  ATTENTILE_DEVICE float owed_factor(int row) const { return moved_ ? factor_[row] : 1.0F; }
  ATTENTILE_DEVICE float reference(int row) const { return reference_[row]; }
  ATTENTILE_DEVICE float sum(int row) const { return quad_sum(sum_[row]); }

  ATTENTILE_DEVICE RowResult finish(int row, float sink, const SoftmaxScale& scale) const {
    return finish_row<FastMath>(rounded_product(reference_[row], scale.to_logit),
                                quad_sum(sum_[row]), sink);
  }

  // finish().output_scale, to the bit, where there is no sink.
  ATTENTILE_DEVICE float output_scale(int row) const {
    const float total = quad_sum(sum_[row]);
    return total == 0 ? 0.0F : ptx::reciprocal(total);
  }

 private:
  // Beyond this exponent, the rounding of reference * scale would show in the weights.
  static constexpr float kLargestFoldedOffset = 4096;

  template <int kColumns>
  ATTENTILE_DEVICE void move_references(Accumulator<kColumns>& scores, const SoftmaxScale& scale,
                                        const float (&highest)[kThreadRows]) {
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      const float top = quad_max(highest[row]);
      const bool moves = top > reference_[row] + scale.headroom;
      factor_[row] = moves ? ptx::exp2((reference_[row] - top) * scale.to_exponent) : 1.0F;
      if (moves) reference_[row] = top;
      sum_[row] *= factor_[row];
    }
    adopt_references(scores, scale);
  }

  template <class Element, int kColumns>
  ATTENTILE_DEVICE void round_weights(const Accumulator<kColumns>& scores,
                                      const SoftmaxScale& scale,
                                      Operand<Element, kColumns>& weights,
                                      float (&sums)[kThreadRows]) const {
    sums[0] = sums[1] = -0.0F;
    ATTENTILE_UNROLL
    for (int i = 0; i < kColumns / 4; ++i) {
      const auto weight = [&](int next) {
        return ptx::exp2(ptx::fma(scores.sums[2 * i + next], scale.to_exponent, offset_[i % 2]));
      };
      const float pair[] = {weight(0), weight(1)};
      sums[i % 2] = sums[i % 2] + pair[0] + pair[1];
      weights.words[i / 4][i % 4] = ptx::pack<Element>(pair[0], pair[1]);
      ptx::pin(weights.words[i / 4][i % 4]);
    }
  }

  // A reference is normally folded into the exponent's multiply-add. A huge one is subtracted here
  // instead, and its limit of -inf brings each later block of the row back here.
  template <int kColumns>
  ATTENTILE_DEVICE void adopt_references(Accumulator<kColumns>& scores, const SoftmaxScale& scale) {
    float subtracted[kThreadRows];
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      const float offset = reference_[row] * -scale.to_exponent;
      const bool folded = ptx::abs(offset) <= kLargestFoldedOffset;
      offset_[row] = folded ? offset : 0.0F;
      limit_[row] = folded ? reference_[row] + scale.headroom : -kInfinity;
      subtracted[row] = folded || reference_[row] == -kInfinity ? 0.0F : reference_[row];
    }
    if (ptx::any_lane(subtracted[0] != 0 || subtracted[1] != 0)) {
      scores.for_each([&](float& score, int row, int) { score -= subtracted[row]; });
    }
  }

  float reference_[kThreadRows];
  float limit_[kThreadRows];   // a score above it needs the slow path
  float offset_[kThreadRows];  // added to the exponent
  float sum_[kThreadRows];     // of this thread's weights only
  float factor_[kThreadRows];  // owed to the output, if moved_
  bool moved_;
};

}  // namespace attentile::tile
