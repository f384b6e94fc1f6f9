// The emulated src/ptx/partial_copy.h.
#pragma once

#include <cstdint>

namespace attentile::ptx {

void copy_async_first(void* shared, uintptr_t global, uint32_t bytes);

}  // namespace attentile::ptx
