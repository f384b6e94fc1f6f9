// The emulated src/ptx/early_load.h.
#pragma once

#include <cstdint>
#include <cstring>

#include "ptx/thread.h"
#include "runtime/fault.h"

namespace attentile::ptx {

template <int kWords>
  requires(kWords == 2 || kWords == 4)
void load_early(const void* source, uint32_t (&words)[kWords]) {
  if (reinterpret_cast<uintptr_t>(source) % sizeof(words) != 0) {
    emulator::fault("a load of %zu bytes from %p is misaligned", sizeof(words), source);
  }
  std::memcpy(words, source, sizeof(words));
}

template <int kWords>
void load_once(const void* source, uint32_t (&words)[kWords]) {
  load_early(source, words);
}

}  // namespace attentile::ptx
