// Hides the scores outside each row's range of keys.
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

// Ranges become bit masks, which cost one select an element rather than two comparisons more.
template <int kColumns>
ATTENTILE_DEVICE void hide_outside(Accumulator<kColumns>& scores,
                                   const Range (&visible)[kThreadRows], int first_key) {
  const Range block{first_key, first_key + kColumns};
  if (!ptx::any_lane(!visible[0].intersect(visible[1]).covers(block))) return;
  ATTENTILE_UNROLL
  for (int row = 0; row < kThreadRows; ++row) {
    const int begin = slots_before(visible[row].begin - first_key);
    const int end = slots_before(visible[row].end - first_key);
    ATTENTILE_UNROLL
    for (int base = 0; base < scores.kSlots; base += 32) {
      const uint32_t kept =
          ptx::low_bits(greater(end - base, 0)) & ~ptx::low_bits(greater(begin - base, 0));
      ATTENTILE_UNROLL
      for (int bit = 0; bit < lesser(32, scores.kSlots - base); ++bit) {
        if ((kept & 1U << bit) == 0) scores.at(row, base + bit) = -kInfinity;
      }
    }
  }
}

}  // namespace attentile::tile
