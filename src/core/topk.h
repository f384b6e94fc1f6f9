// Top-k: the order of scores, the search for the least that is chosen, and what is written.
#pragma once

#include <cstdint>
#include <cstring>

#include "attentile/indexer.h"
#include "core/elementwise.h"
#include "core/key_source.h"
#include "core/numeric.h"
#include "core/scored_rows.h"
#include "core/status.h"

namespace attentile {

using TopkProblem = attentile_topk_problem;
using TopkTensors = attentile_topk_tensors;
using TopkBackendPlan = ElementwisePlan<TopkProblem, TopkTensors>;

inline constexpr int32_t kMaxTopk = 4096;

Status validate_problem(TopkProblem& problem);
Status validate_tensors(const TopkProblem& problem, TopkTensors& tensors);

// A grade is an integer that rises with a score. Both zeros share one.
inline constexpr uint32_t kNoGrade = 0;
inline constexpr uint32_t kNanGrade = 1;
inline constexpr uint32_t kZeroGrade = 0x80000000;
inline constexpr uint32_t kInfinityBits = 0x7F800000;

ATTENTILE_HOST_DEVICE uint32_t grade_of(float score) {
  uint32_t bits = 0;
  memcpy(&bits, &score, sizeof(bits));
  const uint32_t magnitude = bits & ~kZeroGrade;
  if (magnitude > kInfinityBits) return kNanGrade;
  return bits == magnitude ? kZeroGrade + magnitude : kZeroGrade - magnitude;
}

// The grades among which the least chosen one lies. All above them are chosen, and of the scores
// inside, the first `wanted`.
struct GradeWindow {
  static constexpr int kBinBits = 10;
  static constexpr uint32_t kBins = 1U << kBinBits;

  uint32_t low;
  uint32_t high;
  int32_t wanted;
  int32_t shift;  // a bin holds 2^shift grades, and the last also any that are left

  ATTENTILE_HOST_DEVICE static GradeWindow whole(int32_t wanted) {
    return {kNanGrade, UINT32_MAX, wanted, 32 - kBinBits};
  }

  ATTENTILE_HOST_DEVICE bool holds(uint32_t grade) const { return grade - low <= high - low; }
  ATTENTILE_HOST_DEVICE uint32_t bin(uint32_t grade) const {
    return lesser((grade - low) >> shift, kBins - 1);
  }

  // To one bin, given how many scores the later bins hold.
  ATTENTILE_HOST_DEVICE void narrow(uint32_t bin, int32_t above) {
    wanted -= above;
    low += bin << shift;
    if (bin < kBins - 1) high = low + lesser(high - low, (1U << shift) - 1);
    const bool regular = (high - low) >> shift == 0;
    shift = regular ? greater(shift - kBinBits, 0) : 32 - kBinBits;
  }
};

// One launch, or one pass of the CPU.
struct TopkCall {
  RowRanges ranges;
  Range rows;
  RowTensor<const float> scores;
  bool scores_from_start;  // column 0 is the range's first key, not key 0
  int32_t topk;
  bool slots;
  PageTable table;
  RowTensor<int32_t> out;
  uint32_t* error_flag;

  ATTENTILE_HOST_DEVICE const float* first_score(RowPlace at, Range keys) const {
    return scores.row(at) + (scores_from_start ? 0 : keys.begin);
  }

  // What is written for the key at `offset` in its range. That takes two steps, so that a kernel
  // can start several reads of the table before it needs any.
  ATTENTILE_HOST_DEVICE int32_t page(RowPlace at, Range keys, int32_t offset) const {
    return slots && table.entries != nullptr ? table.locate(at.batch, keys.begin + offset).slab : 0;
  }
  ATTENTILE_HOST_DEVICE int32_t entry(Range keys, int32_t offset, int32_t page,
                                      uint32_t& errors) const {
    if (!slots) return offset;
    const int32_t key = keys.begin + offset;
    if (table.entries == nullptr) return key;
    if (table.holds({page, 0}))
      return page * table.page_size.value() + table.page_size.remainder(key);
    errors |= ATTENTILE_BAD_PAGE_TABLE;
    return -1;
  }
};

TopkCall make_call(const TopkProblem& problem, const TopkTensors& tensors);

}  // namespace attentile
