// How a backward pass gets a weight back from its score and its row's LSE.
#pragma once

#include "core/numeric.h"
#include "ptx/math.h"
#include "ptx/thread.h"

namespace attentile::gpu {

// At most 1, which only the LSE's own rounding could make it pass.
ATTENTILE_DEVICE float weight_of(float logit, float lse) {
  return ptx::exp2_saturated((logit - lse) * kLog2E);
}

// A plain kernel's weight is exp2(q·k × scale × log2(e) + offset), in one multiply-add. Under a
// huge LSE the rounding of those factors would show, so the LSE is subtracted first.
ATTENTILE_DEVICE bool is_huge(float lse) { return ptx::abs(lse) > 1024 && lse != kInfinity; }
ATTENTILE_DEVICE float exponent_offset(float lse) { return -kLog2E * lse; }

}  // namespace attentile::gpu
