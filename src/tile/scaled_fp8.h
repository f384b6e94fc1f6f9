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
// makes up for that and applies the scale, which is rounded to BF16.
class ScaledWidener {
 public:
  ATTENTILE_DEVICE explicit ScaledWidener(float scale) {
    constexpr float kBiasGap = 0x1p120F;
    const bool fits = ptx::abs(scale) <= 128;
    const float factor = fits ? scale * kBiasGap : kBiasGap;
    factors_ = ptx::pack<Bf16>(factor, factor);
    unapplied_scale_ = fits ? 1 : scale;
  }

  ATTENTILE_DEVICE Chunk widen(uint32_t first_four, uint32_t second_four) {
    note_nans(first_four);
    note_nans(second_four);
    return {{pair<0>(first_four), pair<1>(first_four), pair<0>(second_four), pair<1>(second_four)}};
  }

  // What all results so far must still be multiplied by. It is 1, but for a huge scale or a NaN
  // code, which spoils every score of its key anyway.
  ATTENTILE_DEVICE float owed_factor() const {
    constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
    return (flipped_bits_ & 0x80808080U) != 0 ? kNan : unapplied_scale_;
  }

 private:
  template <int kPair>
  ATTENTILE_DEVICE uint32_t pair(uint32_t four) const {
    return ptx::multiply_bf16(ptx::extend_signs<kPair>(four) << 4U & 0x87F087F0U, factors_);
  }

  // Only NaN's seven ones carry into the sign.
  ATTENTILE_DEVICE void note_nans(uint32_t four) { flipped_bits_ |= (four + 0x01010101U) ^ four; }

  uint32_t factors_;
  float unapplied_scale_;
  uint32_t flipped_bits_ = 0;
};

}  // namespace attentile::tile
