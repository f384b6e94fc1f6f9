// Masks over a block of scores.
#pragma once

#include <cstdint>

#include "core/numeric.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::tile {

// How many of the thread's slots lie left of `column`. May exceed the slots that there are.
ATTENTILE_DEVICE int slots_before(int column) {
  const int reach = greater(column - first_column(), 0);
  return reach / 8 * 2 + lesser(reach % 8, 2);
}

// A bit for each of the thread's elements of a block. Applying it costs one select an element,
// where the ranges themselves would cost two comparisons more.
template <int kColumns>
class ElementMask {
 public:
  ATTENTILE_DEVICE void keep_range(int row, Range columns) {
    const int begin = slots_before(columns.begin);
    const int end = slots_before(columns.end);
    ATTENTILE_UNROLL
    for (int word = 0; word < kWords; ++word) {
      kept_[row][word] = ptx::low_bits(greater(end - 32 * word, 0)) &
                         ~ptx::low_bits(greater(begin - 32 * word, 0));
    }
  }

  // Keeps the slots for which keeps(slot) holds. A loop, to spare code and registers.
  template <class Keeps>
  ATTENTILE_DEVICE void keep_if(int row, Keeps keeps) {
    ATTENTILE_UNROLL
    for (int word = 0; word < kWords; ++word) {
      uint32_t kept = 0;
      ATTENTILE_NO_UNROLL
      for (int four = 0; four < lesser(8, Accumulator<kColumns>::kSlots / 4 - 8 * word); ++four) {
        ATTENTILE_UNROLL
        for (int bit = 0; bit < 4; ++bit) {
          if (keeps(32 * word + 4 * four + bit)) kept |= 1U << bit << 4 * four;
        }
      }
      kept_[row][word] = kept;
    }
  }

  // Also hides the slots whose bits are clear.
  ATTENTILE_DEVICE void keep_only(int row, uint32_t slots) {
    static_assert(kWords == 1);
    kept_[row][0] &= slots;
  }

  // Hides, from both rows, the columns for which hides(column) holds. A loop, for rare use.
  template <class Hides>
  ATTENTILE_DEVICE void hide_columns(Hides hides) {
    ATTENTILE_UNROLL
    for (int word = 0; word < kWords; ++word) {
      ATTENTILE_NO_UNROLL
      for (int bit = 0; bit < lesser(32, Accumulator<kColumns>::kSlots - 32 * word); ++bit) {
        const uint32_t hidden =
            hides(first_column() + slot_offset(32 * word + bit)) ? 1U << bit : 0;
        kept_[0][word] &= ~hidden;
        kept_[1][word] &= ~hidden;
      }
    }
  }

  ATTENTILE_DEVICE void apply(Accumulator<kColumns>& scores, float replacement) const {
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      ATTENTILE_UNROLL
      for (int slot = 0; slot < scores.kSlots; ++slot) {
        if ((kept_[row][slot / 32] & 1U << slot % 32) == 0) scores.at(row, slot) = replacement;
      }
    }
  }

 private:
  static constexpr int kWords = ceil_div(Accumulator<kColumns>::kSlots, 32);
  uint32_t kept_[kThreadRows][kWords];
};

}  // namespace attentile::tile
