// The emulated src/ptx/mma.h.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/numeric.h"
#include "ptx/thread.h"

namespace attentile::emulator {

void mma(bool is_bf16, float* sums, const uint32_t* a, const uint32_t* b);

}  // namespace attentile::emulator

namespace attentile::ptx {

template <class Element>
void mma(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  emulator::mma(std::is_same_v<Element, Bf16>, sums, a, b);
}

}  // namespace attentile::ptx
