// The emulated src/ptx/streaming.h.
#pragma once

#include <cstdint>

#include "ptx/gather.h"
#include "ptx/global.h"

namespace attentile::ptx {

inline void store_streaming_if(bool condition, void* target, const uint32_t (&words)[4]) {
  store_if(condition, target, words);
}

inline void load_streaming_if(bool exists, uint32_t (&words)[4], uintptr_t global) {
  load_if(exists, words, global);
}

inline void prefetch_streaming_if(bool exists, uintptr_t global, uint32_t bytes) {
  prefetch_if(exists, global, bytes);
}

}  // namespace attentile::ptx
