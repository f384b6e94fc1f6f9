// Accesses of ptx/global.h and ptx/gather.h, for data that passes once. Its lines are the first
// that L2 gives up, which leaves room for what is read again.
#pragma once

#include <cstdint>

#include "ptx/host_types.h"
#include "ptx/thread.h"

namespace attentile::ptx {

// `target` is aligned to 16 bytes.
ATTENTILE_DEVICE void store_streaming_if(bool condition, void* target, const uint32_t (&words)[4]) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.cs.v4.b32 [%1], {%2, %3, %4, %5}; }" ::
          "r"(static_cast<int>(condition)),
      "l"(target), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

ATTENTILE_DEVICE void load_streaming_if(bool exists, uint32_t (&words)[4], uintptr_t global) {
  words[0] = words[1] = words[2] = words[3] = 0;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0;\n"
      "@p ld.relaxed.cta.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%5], %6; }"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "r"(static_cast<int>(exists)), "l"(global), "l"(static_cast<uint64_t>(Eviction::kFirst))
      : "memory");
}

ATTENTILE_DEVICE void prefetch_streaming_if(bool exists, uintptr_t global, uint32_t bytes) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0;\n"
      "@p cp.async.bulk.prefetch.L2.global.L2::cache_hint [%1], %2, %3; }" ::"r"(
          static_cast<int>(exists)),
      "l"(global), "r"(bytes), "l"(static_cast<uint64_t>(Eviction::kFirst)));
}

}  // namespace attentile::ptx
