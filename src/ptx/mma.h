// A warp's product: sums[16 × 8] += A[16 × 16] · B[16 × 8].
//
// In lane l, sum i is row l / 4 + 8 (i / 2), column 2 (l % 4) + i % 2. Word i of A is row
// l / 4 + 8 (i % 2), columns 2 (l % 4) + 8 (i / 2) and the next. Word i of B is column l / 4, rows
// 2 (l % 4) + 8 i and the next.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/numeric.h"
#include "ptx/thread.h"

#define ATTENTILE_MMA(type)                                                           \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

namespace attentile::ptx {

template <class Element>
ATTENTILE_DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  if constexpr (std::is_same_v<Element, Bf16>) {
    ATTENTILE_MMA("bf16");
  } else {
    ATTENTILE_MMA("f16");
  }
}

}  // namespace attentile::ptx

#undef ATTENTILE_MMA
