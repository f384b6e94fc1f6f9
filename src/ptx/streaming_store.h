// The store of ptx/global.h, for data that is far larger than L2.
#pragma once

#include <cstdint>

#include "ptx/thread.h"

namespace attentile::ptx {

// `target` is aligned to 16 bytes. Its line is among the first to be evicted.
ATTENTILE_DEVICE void store_streaming_if(bool condition, void* target, const uint32_t (&words)[4]) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.cs.v4.b32 [%1], {%2, %3, %4, %5}; }" ::
          "r"(static_cast<int>(condition)),
      "l"(target), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}

}  // namespace attentile::ptx
