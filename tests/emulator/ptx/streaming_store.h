// The emulated src/ptx/streaming_store.h.
#pragma once

#include <cstdint>

#include "ptx/global.h"

namespace attentile::ptx {

inline void store_streaming_if(bool condition, void* target, const uint32_t (&words)[4]) {
  store_if(condition, target, words);
}

}  // namespace attentile::ptx
