// The one symbol that libattentile_emulated exports.
#include "hopper/attention.h"

namespace attentile {

ATTENTILE_API AttentionPlanner plan_emulated_hopper_attention;

Status plan_emulated_hopper_attention(const AttentionProblem& problem,
                                      std::unique_ptr<AttentionPlan>& plan) {
  return hopper::plan_attention(problem, plan);
}

}  // namespace attentile
