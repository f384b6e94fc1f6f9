// Visibility that the caller spells out: ranges of keys for each query, a table of blocks, or both.
// Their contents are untrusted, and only this file reads them.
#pragma once

#include <cstdint>

#include "core/numeric.h"
#include "core/problem.h"
#include "core/status.h"

namespace attentile {

inline constexpr int32_t kMostKeyRanges = 8;

// Bit i says whether first + i lies in the range.
ATTENTILE_HOST_DEVICE uint32_t bits_within(Range range, int32_t first) {
  const auto before = [first](int32_t end) {
    return static_cast<uint32_t>((uint64_t{1} << (clamped(end, first, first + 32) - first)) - 1);
  };
  return before(range.end) & ~before(range.begin);
}

// Of a batch's sequence and a query head.
struct MaskPlane {
  int32_t batch;
  int32_t head;
};

struct CustomMask {
  static constexpr int32_t kFullBlock = 1;
  static constexpr uint32_t kFirstPattern = 2;

  attentile_input ranges;
  attentile_input blocks;
  const uint32_t* patterns;
  uint32_t pattern_count;
  int32_t range_count;
  int32_t block_shift;  // log2 of the size; 0 without blocks
  int32_t keys;

  ATTENTILE_HOST_DEVICE bool exists() const { return range_count != 0 || block_shift != 0; }

  // It may be reversed, or leave the keys.
  ATTENTILE_HOST_DEVICE Range range(MaskPlane plane, int32_t query, int32_t index) const {
    const int32_t* pair = row(ranges, plane, query) + 2 * index;
    return {pair[0], pair[1]};
  }

  ATTENTILE_HOST_DEVICE int32_t block(MaskPlane plane, int32_t down, int32_t across) const {
    return row(blocks, plane, down)[across];
  }

  ATTENTILE_HOST_DEVICE bool is_pattern(int32_t block) const {
    return static_cast<uint32_t>(block) - kFirstPattern < pattern_count;
  }

  // Bit i says whether the query sees key first + i. For keys that do not exist, it means nothing.
  ATTENTILE_HOST_DEVICE uint32_t bits(MaskPlane plane, int32_t query, int32_t first) const {
    uint32_t seen = range_count == 0 ? ~0U : 0;
#ifdef __CUDACC__
#pragma unroll 1
#endif
    for (int32_t index = 0; index < range_count; ++index) {
      seen |= bits_within(range(plane, query, index), first);
    }
    if (block_shift == 0) return seen;
    const int32_t skipped = first & 31;
    uint32_t shown = block_word(plane, query, first - skipped) >> skipped;
    if (skipped != 0) shown |= block_word(plane, query, first - skipped + 32) << (32 - skipped);
    return seen & shown;
  }

 private:
  ATTENTILE_HOST_DEVICE static const int32_t* row(const attentile_input& tensor, MaskPlane plane,
                                                  int32_t index) {
    return static_cast<const int32_t*>(tensor.data) +
           offset_of(tensor.strides, plane.batch, index, plane.head);
  }

  // `key` is a multiple of 32.
  ATTENTILE_HOST_DEVICE uint32_t block_word(MaskPlane plane, int32_t query, int32_t key) const {
    if (key < 0 || key >= keys) return 0;
    const int32_t entry = block(plane, query >> block_shift, key >> block_shift);
    if (!is_pattern(entry)) return entry == kFullBlock ? ~0U : 0;
    const int32_t last = (1 << block_shift) - 1;
    const int32_t word = ((query & last) << block_shift | (key & last)) >> 5;
    return patterns[(int64_t{entry - kFirstPattern} << (2 * block_shift - 5)) + word];
  }
};

CustomMask make_custom_mask(const AttentionProblem& problem, const AttentionTensors& tensors);

Status check_custom_mask(const AttentionProblem& problem);
Status check_custom_mask_tensors(const AttentionProblem& problem, AttentionTensors& tensors);

}  // namespace attentile
