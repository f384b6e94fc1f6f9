// A warp's product of 8-bit numbers: sums[16 × 8] += A[16 × 32] · B[32 × 8].
//
// The sums lie as in ptx/mma.h. In lane l, word i of A is row l / 4 + 8 (i % 2), and four columns
// from 4 (l % 4) + 16 (i / 2). Word i of B is column l / 4, and four rows from 4 (l % 4) + 16 i.
#pragma once

#include <cstdint>

#include "ptx/math.h"
#include "ptx/mma.h"
#include "ptx/thread.h"

namespace attentile::ptx {

// INT8.
ATTENTILE_DEVICE void mma8(int32_t (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// E4M3. Some cards truncate these sums, so keep them short.
ATTENTILE_DEVICE void mma8(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#ifdef ATTENTILE_BEFORE_ADA
  // Both operands put a lane's four numbers in the same order, and no other order matters.
  const auto low = [](uint32_t four) { return widen_fp8(static_cast<uint16_t>(four)); };
  const auto high = [](uint32_t four) { return widen_fp8(static_cast<uint16_t>(four >> 16U)); };
  mma<Fp16>(sums, {low(a[0]), low(a[1]), high(a[0]), high(a[1])}, {low(b[0]), high(b[0])});
  mma<Fp16>(sums, {low(a[2]), low(a[3]), high(a[2]), high(a[3])}, {low(b[1]), high(b[1])});
#else
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#endif
}

}  // namespace attentile::ptx
