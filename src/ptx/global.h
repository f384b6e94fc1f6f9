// Special accesses to global memory. Written as branches, conditional writes would make the
// compiler treat the loops around them as divergent, and take their counters out of the uniform
// registers.
#pragma once

#include <cstdint>

#include "ptx/thread.h"

namespace attentile::ptx {

ATTENTILE_DEVICE void store_if(bool condition, float* target, float value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(
                   static_cast<int>(condition)),
               "l"(target), "f"(value));
}

// `target` is aligned to 8 bytes.
ATTENTILE_DEVICE void store_if(bool condition, float* target, float first, float second) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(
                   static_cast<int>(condition)),
               "l"(target), "f"(first), "f"(second));
}

// `target` is aligned to 16 bytes.
ATTENTILE_DEVICE void store_if(bool condition, void* target, const uint32_t (&words)[4]) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
          static_cast<int>(condition)),
      "l"(target), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

// Adds 1. Whoever sees that by count_signals also sees the writes that this thread has seen.
ATTENTILE_DEVICE void signal(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

ATTENTILE_DEVICE uint32_t count_signals(const uint32_t* counter) {
  uint32_t count = 0;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Leaves no copy in L1, so it may come before wait_for_previous_kernel, to make a guess.
ATTENTILE_DEVICE int32_t peek(const int32_t* source) {
  int32_t value = 0;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(source) : "memory");
  return value;
}

}  // namespace attentile::ptx
