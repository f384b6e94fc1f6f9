// The emulated src/ptx/global.h.
#pragma once

#include <cstdint>
#include <cstring>

#include "ptx/math.h"
#include "ptx/thread.h"
#include "runtime/fault.h"

namespace attentile::ptx {

inline void store_if(bool condition, float* target, float value) {
  if (condition) *target = value;
}

inline void store_if(bool condition, void* target, const uint32_t (&words)[4]) {
  if (!condition) return;
  if (reinterpret_cast<uintptr_t>(target) % 16 != 0) {
    emulator::fault("a 16-byte store to %p is misaligned", target);
  }
  std::memcpy(target, words, sizeof(words));
}

inline void add_if(bool condition, float* target, float a, float b, float c, float d) {
  using emulator::flush_subnormal;
  if (!condition) return;
  if (reinterpret_cast<uintptr_t>(target) % 16 != 0) {
    emulator::fault("a 16-byte addition to %p is misaligned", static_cast<void*>(target));
  }
  const float terms[] = {a, b, c, d};
  for (int i = 0; i < 4; ++i) {
    target[i] = flush_subnormal(flush_subnormal(target[i]) + flush_subnormal(terms[i]));
  }
}

}  // namespace attentile::ptx
