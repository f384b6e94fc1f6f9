// The emulated src/ptx/global.h.
#pragma once

#include <cstdint>
#include <cstring>

#include "ptx/thread.h"
#include "runtime/fault.h"

namespace attentile::ptx {

inline void store_if(bool condition, float* target, float value) {
  if (condition) *target = value;
}

inline void store_if(bool condition, float* target, float first, float second) {
  if (!condition) return;
  if (reinterpret_cast<uintptr_t>(target) % 8 != 0) {
    emulator::fault("an 8-byte store to %p is misaligned", static_cast<void*>(target));
  }
  target[0] = first;
  target[1] = second;
}

inline void store_if(bool condition, void* target, const uint32_t (&words)[4]) {
  if (!condition) return;
  if (reinterpret_cast<uintptr_t>(target) % 16 != 0) {
    emulator::fault("a 16-byte store to %p is misaligned", target);
  }
  std::memcpy(target, words, sizeof(words));
}

inline void signal(uint32_t* counter) { atomic_add(counter, 1U); }

inline uint32_t count_signals(const uint32_t* counter) { return *counter; }

inline int32_t peek(const int32_t* source) { return *source; }

}  // namespace attentile::ptx
