// Tiles of 8-bit numbers in shared memory, and their products. Each product is one wgmma group, as
// in tile/product.h.
#pragma once

#include <cstdint>

#include "ptx/math.h"
#include "ptx/thread.h"
#include "ptx/wgmma.h"
#include "ptx/wgmma8.h"
#include "tile/registers.h"

namespace attentile::tile {

// The bytes of a row that one instruction contracts. A tile has a panel for each such step, so any
// multiple of it will do for a depth.
inline constexpr int kStepBytes = 32;

// Under the 32-byte swizzle, the last four of each eight rows have their halves exchanged.
constexpr int place_in_tile(int rows, int row, int byte) {
  return (byte / kStepBytes * rows + row) * kStepBytes + (byte % kStepBytes ^ (row & 4) << 2);
}

template <int kRows, int kDepth>
struct alignas(256) ByteTile {
  static_assert(kRows % 8 == 0 && kDepth % kStepBytes == 0);
  uint8_t bytes[kRows * kDepth];
};

// A ByteTile as a wgmma operand, from a multiple of 8 rows on.
template <int kRows, int kDepth>
class ByteOperand {
 public:
  ATTENTILE_DEVICE explicit ByteOperand(const ByteTile<kRows, kDepth>& tile, int first_row = 0)
      : low_((ptx::shared_address(&tile.bytes[first_row * kStepBytes]) & 0x3FFFFU) / 16 |
             1U << 16U) {
    ptx::pin(low_);  // or each step's descriptor gets a base of its own, held in a register
  }

  ATTENTILE_DEVICE uint64_t descriptor(int step, int later_rows = 0) const {
    constexpr uint64_t kEightRowStride = uint64_t{8 * kStepBytes / 16} << 32U;
    return kSwizzle32 | kEightRowStride | (low_ + (step * kRows + later_rows) * kStepBytes / 16);
  }

  // The first step of an operand in which every eight rows are the first eight.
  ATTENTILE_DEVICE uint64_t repeating_eight_rows() const { return kSwizzle32 | low_; }

 private:
  static constexpr uint64_t kSwizzle32 = uint64_t{3} << 62U;

  uint32_t low_;
};

// Added to a small number, this leaves it rounded to an integer in the sum's lowest bits.
inline constexpr float kRoundsToInteger = 0x1.8p23F;

ATTENTILE_DEVICE uint32_t low_bytes(float a, float b, float c, float d) {
  return ptx::permute_bytes(ptx::permute_bytes(ptx::bits_of(a), ptx::bits_of(b), 0x40),
                            ptx::permute_bytes(ptx::bits_of(c), ptx::bits_of(d), 0x40), 0x5410);
}

// E4M3 numbers as the left operand of a product. A word takes four of a thread's own slots, so the
// right operand must have its depth in slot_order().
template <int kColumns>
struct Fp8Operand {
  static constexpr int kSteps = kColumns / kStepBytes;

  uint32_t words[kSteps][4];

  // Takes each of these words from word_of(row, first slot).
  template <int kBegin, int kEnd, class WordOf>
  ATTENTILE_DEVICE void fill(WordOf word_of) {
    ATTENTILE_UNROLL
    for (int i = kBegin; i < kEnd; ++i) words[i / 4][i % 4] = word_of(i % 2, i / 2 * 4);
    ATTENTILE_UNROLL
    for (int i = kBegin; i < kEnd; ++i) ptx::pin(words[i / 4][i % 4]);
  }

  ATTENTILE_DEVICE float at(int row, int slot) const {
    const uint32_t word = words[slot / 8][slot / 4 % 2 * 2 + row];
    const uint32_t pair = ptx::widen_fp8(static_cast<uint16_t>(word >> (slot / 2 % 2 * 16)));
    return ptx::to_float(Fp16{static_cast<uint16_t>(pair >> (slot % 2 * 16))});
  }
};

// result = a · bᵀ in INT8, for the 64 rows at which `a` starts
template <int kRows, int kColumns, int kDepth>
ATTENTILE_DEVICE void start_a_bt(Accumulator<kColumns, int32_t>& result,
                                 ByteOperand<kRows, kDepth> a, ByteOperand<kColumns, kDepth> b) {
  ATTENTILE_UNROLL
  for (int step = 0; step < kDepth / kStepBytes; ++step) {
    ptx::wgmma_int8(result.sums, a.descriptor(step), b.descriptor(step), step > 0);
  }
  ptx::wgmma_commit();
}

// The same in E4M3.
template <int kRows, int kColumns, int kDepth>
ATTENTILE_DEVICE void start_a_bt(Accumulator<kColumns>& result, ByteOperand<kRows, kDepth> a,
                                 ByteOperand<kColumns, kDepth> b) {
  ATTENTILE_UNROLL
  for (int step = 0; step < kDepth / kStepBytes; ++step) {
    ptx::wgmma_fp8(result.sums, a.descriptor(step), b.descriptor(step), step > 0);
  }
  ptx::wgmma_commit();
}

// result = a · bᵀ, plus its old value if `accumulate`
template <int kColumns, int kDepth>
ATTENTILE_DEVICE void start_a_bt(Accumulator<kColumns>& result, const Fp8Operand<kDepth>& a,
                                 ByteOperand<kColumns, kDepth> b, bool accumulate) {
  // One instruction takes at most 256 columns.
  constexpr int kFirst = kColumns > 256 ? 128 : 0;
  ATTENTILE_UNROLL
  for (int step = 0; step < kDepth / kStepBytes; ++step) {
    if constexpr (kFirst > 0) {
      ptx::wgmma_fp8(result.template columns<kFirst>(0).sums, a.words[step], b.descriptor(step),
                     accumulate || step > 0);
    }
    ptx::wgmma_fp8(result.template columns<kColumns - kFirst>(kFirst).sums, a.words[step],
                   b.descriptor(step, kFirst), accumulate || step > 0);
  }
  ptx::wgmma_commit();
}

}  // namespace attentile::tile
