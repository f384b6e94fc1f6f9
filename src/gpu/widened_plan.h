// Serves an FP8 q or output with the kernels that take 16-bit ones, through copies in the
// workspace.
#pragma once

#include <memory>

#include "core/problem.h"

namespace attentile::gpu {

// What those kernels are asked. It is the problem itself if neither q nor the output is FP8.
AttentionProblem widened_problem(AttentionProblem problem);

// `inner` is the plan of widened_problem(problem).
std::unique_ptr<AttentionPlan> widened_plan(const AttentionProblem& problem, int multiprocessors,
                                            std::unique_ptr<AttentionPlan> inner);

}  // namespace attentile::gpu
