// The emulated src/ptx/mma8.h.
#pragma once

#include <cstdint>

#include "ptx/thread.h"

namespace attentile::ptx {

void mma8(int32_t (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);
void mma8(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]);

}  // namespace attentile::ptx
