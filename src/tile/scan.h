// Running totals across a warp.
#pragma once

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

}  // namespace attentile::tile
