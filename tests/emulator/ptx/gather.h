// The emulated src/ptx/gather.h. There is no L2, so the prefetches do nothing.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "runtime/fault.h"

namespace attentile::emulator {

inline void load_or_zero(bool exists, void* target, uintptr_t global, size_t bytes) {
  const auto* source = std::bit_cast<const void*>(global);
  if (exists && global % bytes != 0) fault("a %zu-byte load from %p is misaligned", bytes, source);
  if (exists) {
    std::memcpy(target, source, bytes);
  } else {
    std::memset(target, 0, bytes);
  }
}

}  // namespace attentile::emulator

namespace attentile::ptx {

inline void load_if(bool exists, uint32_t (&words)[4], uintptr_t global) {
  emulator::load_or_zero(exists, words, global, sizeof(words));
}

template <class Word>
Word load_or(Word otherwise, bool exists, uintptr_t global) {
  if (exists) emulator::load_or_zero(exists, &otherwise, global, sizeof(Word));
  return otherwise;
}

inline void prefetch_line_if(bool /*exists*/, uintptr_t /*global*/) {}

inline void prefetch_if(bool exists, uintptr_t global, uint32_t bytes) {
  if (exists && (global == 0 || (global | bytes) % 16 != 0)) {
    emulator::fault("a prefetch has %u bytes at %p; both must be multiples of 16, and it not null",
                    bytes, std::bit_cast<const void*>(global));
  }
}

}  // namespace attentile::ptx
