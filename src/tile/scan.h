// Running totals and votes across a warp.
#pragma once

#include <cstdint>

#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::tile {

// The sum of this lane's value and those of the lanes before it.
template <class Number>
ATTENTILE_DEVICE Number running_sum(Number value) {
  const int lane = ptx::lane_index();
  ATTENTILE_UNROLL
  for (int distance = 1; distance < kWarpThreads; distance *= 2) {
    const Number earlier = ptx::shuffle(value, lane - distance);
    if (lane >= distance) value += earlier;
  }
  return value;
}

// The place of a vote's first lane. `bits` is not 0.
ATTENTILE_DEVICE int lowest_bit(uint32_t bits) { return ptx::count_ones(~bits & (bits - 1)); }

}  // namespace attentile::tile
