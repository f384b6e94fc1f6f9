// From E4M3 codes and their scale to BF16, in five instructions a pair and with no conversion.
#pragma once

#include <cstdint>
#include <limits>

#include "core/numeric.h"
#include "ptx/math.h"
#include "ptx/pairs.h"
#include "ptx/thread.h"
#include "tile/shared.h"

namespace attentile::tile {

ATTENTILE_DEVICE void multiply(Chunk& bf16s, float factor) {
  Chunk products = bf16s;
  ATTENTILE_UNROLL
  for (uint32_t& pair : products.words) {
    pair = ptx::multiply_bf16(pair, ptx::pack<Bf16>(factor, factor));
  }
  bf16s = products;
}

// A code's fields, moved into a BF16, read as 2^-120 of its value, subnormals included. One product
// makes up for that and applies the scale.
class CodeWidener {
 protected:
  static constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

  ATTENTILE_DEVICE Chunk widen(uint32_t first_four, uint32_t second_four, uint32_t factors) {
    note_nans(first_four);
    note_nans(second_four);
    return {{pair<0>(first_four, factors), pair<1>(first_four, factors),
             pair<0>(second_four, factors), pair<1>(second_four, factors)}};
  }

  // Such a code spoils every score of its key anyway, so all results may become NaN.
  ATTENTILE_DEVICE bool met_nan() const { return (flipped_bits_ & 0x80808080U) != 0; }

 private:
  template <int kPair>
  ATTENTILE_DEVICE static uint32_t pair(uint32_t four, uint32_t factors) {
    return ptx::multiply_bf16(ptx::extend_signs<kPair>(four) << 4U & 0x87F087F0U, factors);
  }

  // Only NaN's seven ones carry into the sign.
  ATTENTILE_DEVICE void note_nans(uint32_t four) { flipped_bits_ |= (four + 0x01010101U) ^ four; }

  uint32_t flipped_bits_ = 0;
};

// For one FP32 scale, which is rounded to BF16.
class ScaledWidener : CodeWidener {
 public:
  ATTENTILE_DEVICE explicit ScaledWidener(float scale) {
    constexpr float kBiasGap = 0x1p120F;
    const bool fits = ptx::abs(scale) <= 128;
    const float factor = fits ? scale * kBiasGap : kBiasGap;
    factors_ = ptx::pack<Bf16>(factor, factor);
    unapplied_scale_ = fits ? 1 : scale;
  }

  ATTENTILE_DEVICE Chunk widen(uint32_t first_four, uint32_t second_four) {
    return CodeWidener::widen(first_four, second_four, factors_);
  }

  // What all results so far must still be multiplied by: 1, but for a huge scale or a NaN code.
  ATTENTILE_DEVICE float owed_factor() const { return met_nan() ? kNan : unapplied_scale_; }

 private:
  uint32_t factors_;
  float unapplied_scale_;
};

// For up to four groups of codes, whose UE8M0 scales are the bytes of a word.
class ExponentWidener : CodeWidener {
 public:
  ATTENTILE_DEVICE explicit ExponentWidener(uint32_t exponents) : exponents_(exponents) {}

  ATTENTILE_DEVICE Chunk widen(int group, uint32_t first_four, uint32_t second_four) {
    constexpr uint32_t kBothExponents = 0x00800080;
    largest_ = greater(largest_, exponent(group));
    const uint32_t applied = lesser(exponent(group), kLargestApplied);
    return CodeWidener::widen(first_four, second_four, (applied + 120) * kBothExponents);
  }

  // After a huge scale or a NaN code, each pair of results must go through settle().
  ATTENTILE_DEVICE bool owes_factors() const { return met_nan() || largest_ > kLargestApplied; }

  ATTENTILE_DEVICE uint32_t settle(int group, uint32_t pair) const {
    const float rest = ptx::float_of(greater(exponent(group), kLargestApplied) << 23U) / 128;
    const float factor = met_nan() ? kNan : rest;
    return ptx::multiply_bf16(pair, ptx::pack<Bf16>(factor, factor));
  }

 private:
  static constexpr uint32_t kLargestApplied = 127 + 7;

  ATTENTILE_DEVICE uint32_t exponent(int group) const { return exponents_ >> 8 * group & 0xFFU; }

  uint32_t exponents_;
  uint32_t largest_ = 0;
};

}  // namespace attentile::tile
