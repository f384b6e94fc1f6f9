// Reads of global memory that some lanes leave out. Each has its condition inside, for the reason
// in ptx/global.h, and the loads are relaxed for the one in ptx/early_load.h.
//
// Keys gain nothing from an eviction hint, and with one ptxas 13.0 can turn a cp.async into an
// illegal instruction.
#pragma once

#include <bit>
#include <cstdint>

#include "ptx/thread.h"

namespace attentile::ptx {

// `global` is a multiple of 16. Unless `exists`, it reads nothing and gives zeros.
ATTENTILE_DEVICE void load_if(bool exists, uint32_t (&words)[4], uintptr_t global) {
  words[0] = words[1] = words[2] = words[3] = 0;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0;\n"
      "@p ld.relaxed.cta.global.v4.b32 {%0, %1, %2, %3}, [%5]; }"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "r"(static_cast<int>(exists)), "l"(global)
      : "memory");
}

template <class Word>
ATTENTILE_DEVICE Word load_or(Word otherwise, bool exists, uintptr_t global) {
  auto bits = std::bit_cast<uint32_t>(otherwise);
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.relaxed.cta.global.b32 %0, [%2]; }"
               : "+r"(bits)
               : "r"(static_cast<int>(exists)), "l"(global)
               : "memory");
  return std::bit_cast<Word>(bits);
}

// A hint about valid bytes, whose address and count are multiples of 16. It may come before
// wait_for_previous_kernel. A warp's lanes take turns at it.
ATTENTILE_DEVICE void prefetch_if(bool exists, uintptr_t global, uint32_t bytes) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.bulk.prefetch.L2.global [%1], %2; }" ::"r"(
          static_cast<int>(exists)),
      "l"(global), "r"(bytes));
}

ATTENTILE_DEVICE void prefetch_line_if(bool exists, uintptr_t global) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p prefetch.global.L2 [%1]; }" ::"r"(
                   static_cast<int>(exists)),
               "l"(global));
}

}  // namespace attentile::ptx
