// A relaxed atomic addition to two neighbouring floats in global memory.
#pragma once

#include "ptx/thread.h"

namespace attentile::ptx {

// `target` is aligned to 8 bytes. Subnormals count as zero.
ATTENTILE_DEVICE void add_pair(float* target, float first, float second) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(target), "f"(first), "f"(second));
}

}  // namespace attentile::ptx
