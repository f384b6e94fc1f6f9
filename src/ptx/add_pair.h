// Relaxed atomic additions to neighbouring floats in global memory.
#pragma once

#include "ptx/thread.h"

namespace attentile::ptx {

// `target` is aligned to 8 bytes. Subnormals count as zero.
ATTENTILE_DEVICE void add_pair(float* target, float first, float second) {
#ifdef ATTENTILE_BEFORE_HOPPER
  atomicAdd(target, first);
  atomicAdd(target + 1, second);
#else
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(target), "f"(first), "f"(second));
#endif
}

// Likewise for four, aligned to 16 bytes.
ATTENTILE_DEVICE void add_four(float* target, float a, float b, float c, float d) {
#ifdef ATTENTILE_BEFORE_HOPPER
  add_pair(target, a, b);
  add_pair(target + 2, c, d);
#else
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(target), "f"(a), "f"(b),
               "f"(c), "f"(d));
#endif
}

}  // namespace attentile::ptx
