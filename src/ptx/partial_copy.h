// The copy of ptx/async_copy.h, for a source that may end inside its 16 bytes.
#pragma once

#include <cstdint>

#include "ptx/thread.h"

namespace attentile::ptx {

// Both addresses are multiples of 16. It reads the first `bytes`, from 0 to 16, and writes zeros
// after them.
ATTENTILE_DEVICE void copy_async_first(void* shared, uintptr_t global, uint32_t bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(bytes)
               : "memory");
}

}  // namespace attentile::ptx
