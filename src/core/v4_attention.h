// Checks DeepSeek-V4's attention, and restates it as two segments of keys.
#pragma once

#include "core/key_segments.h"
#include "core/status.h"

namespace attentile {

Status validate_problem(const V4Problem& problem, SegmentedProblem& segmented);
Status validate_tensors(const SegmentedProblem& problem, V4Tensors tensors,
                        SegmentedTensors& segmented);

}  // namespace attentile
