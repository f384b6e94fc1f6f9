// Reductions that take one instruction.
#pragma once

#include <cstdint>

#include "ptx/thread.h"

namespace attentile::ptx {

// Gives every lane the sum over the warp.
ATTENTILE_DEVICE int32_t warp_sum(int32_t value) { return __reduce_add_sync(~0U, value); }

// NaN if either is.
ATTENTILE_DEVICE float max_or_nan(float a, float b) {
  float larger = 0;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

}  // namespace attentile::ptx
