// Words that hold two 16-bit numbers.
#pragma once

#include <cstdint>

#include "ptx/thread.h"

namespace attentile::ptx {

// Bytes 2 kPair and 2 kPair + 1 of `word`, each widened with copies of its top bit.
template <int kPair>
ATTENTILE_DEVICE uint32_t extend_signs(uint32_t word) {
  uint32_t pair = 0;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "n"(kPair == 0 ? 0x9180 : 0xB3A2));
  return pair;
}

// Rounds to nearest, ties to even, and keeps subnormals.
ATTENTILE_DEVICE uint32_t multiply_bf16(uint32_t a, uint32_t b) {
#ifdef ATTENTILE_BEFORE_HOPPER
  constexpr uint32_t kMinusZeros = 0x80008000;
  uint32_t products = 0;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(products) : "r"(a), "r"(b), "r"(kMinusZeros));
  return products;
#else
  uint32_t products = 0;
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(products) : "r"(a), "r"(b));
  return products;
#endif
}

}  // namespace attentile::ptx
