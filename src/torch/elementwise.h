// Plans and runs one of the C API's operators that need no workspace.
#pragma once

#include <torch/csrc/stable/ops.h>

#include <cstdint>
#include <memory>

#include "attentile/attentile.h"
#include "errors.h"
#include "runtime.h"

namespace attentile::binding {

// These plans take less time to make than to look up.
template <class Problem>
auto make_plan(attentile_status (&planner)(const Problem*, attentile_plan**), Problem problem) {
  if (problem.device == ATTENTILE_DEVICE_CPU) {
    problem.cpu_threads = static_cast<int32_t>(torch::stable::get_num_threads());
  }
  attentile_plan* made = nullptr;
  check(planner(&problem, &made));
  return std::unique_ptr<attentile_plan, decltype(&attentile_plan_destroy)>(made,
                                                                            attentile_plan_destroy);
}

template <class Problem, class Tensors>
void plan_and_run(attentile_status (&planner)(const Problem*, attentile_plan**),
                  attentile_status (&run)(const attentile_plan*, const Tensors*,
                                          const attentile_stream*),
                  const Problem& problem, const Tensors& tensors) {
  const auto plan = make_plan(planner, problem);
  const attentile_stream stream = current_stream(problem.device);
  check(run(plan.get(), &tensors, &stream));
}

}  // namespace attentile::binding
