// Two-segment attention on the CPU: the plan, and the kernel that each instruction set has a copy
// of.
#pragma once

#include <cstdint>

#include "core/two_segment.h"

namespace attentile::cpu {

TwoSegmentPlan::Planner plan_two_segment_attention;

struct TwoSegmentCall {
  const TwoSegmentProblem& problem;
  attentile_input k;
  attentile_input v;
  TwoSegmentRows rows;
};

// A thread's memory. All but `block` have a strip's rows side by side.
struct alignas(64) TwoSegmentScratch {
  static constexpr int32_t kRows = 32;
  static constexpr int32_t kKeys = 48;

  float queries[kMaxTwoSegmentDim * kRows];
  float outputs[kMaxTwoSegmentDim * kRows];
  float weights[kKeys * kRows];
  float block[kKeys * kMaxTwoSegmentDim];  // of K, and then of V
};

using TwoSegmentKernel = void(const TwoSegmentCall& call, int32_t batch, Range rows,
                              TwoSegmentScratch& scratch);

namespace baseline {
TwoSegmentKernel attend_two_segments;
}

namespace avx2 {
TwoSegmentKernel attend_two_segments;
}

namespace avx512 {
TwoSegmentKernel attend_two_segments;
}

}  // namespace attentile::cpu
