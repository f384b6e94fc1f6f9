// How a backward pass finds a row's statistics, and gets a weight back from them and its score.
#pragma once

#include "core/numeric.h"
#include "gpu/backward_support.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/shared.h"

namespace attentile::gpu {

template <class Element>
ATTENTILE_DEVICE float dot(const tile::Chunk& a, const tile::Chunk& b) {
  const auto element = [](const tile::Chunk& chunk, int i) {
    return ptx::to_float(Element{static_cast<uint16_t>(chunk.words[i / 2] >> (16 * (i % 2)))});
  };
  float sum = 0;
  ATTENTILE_UNROLL
  for (int i = 0; i < 8; ++i) sum = ptx::fma(element(a, i), element(b, i), sum);
  return sum;
}

ATTENTILE_DEVICE RowStatistics row_statistics(float lse, float delta) {
  return lse == -kInfinity ? RowStatistics{kInfinity, 0} : RowStatistics{lse, delta};
}

// At most 1, which only the LSE's own rounding could make it pass.
ATTENTILE_DEVICE float weight_of(float logit, float lse) {
  return ptx::exp2_saturated((logit - lse) * kLog2E);
}

// A plain kernel's weight is exp2(q·k × scale × log2(e) + offset), in one multiply-add. Under a
// huge LSE the rounding of those factors would show, so the LSE is subtracted first.
ATTENTILE_DEVICE bool is_huge(float lse) { return ptx::abs(lse) > 1024 && lse != kInfinity; }
ATTENTILE_DEVICE float exponent_offset(float lse) { return -kLog2E * lse; }

}  // namespace attentile::gpu
