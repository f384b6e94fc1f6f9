// The C entry points of two-segment attention.
#include "core/two_segment.h"

#include <cstddef>

#include "api/backends.h"
#include "api/entry.h"
#include "attentile/two_segment.h"

namespace attentile {

template <>
constexpr size_t kFirstBytes<TwoSegmentProblem> = ATTENTILE_END_OF(TwoSegmentProblem, reserved);
template <>
constexpr size_t kFirstBytes<TwoSegmentTensors> = ATTENTILE_END_OF(TwoSegmentTensors, lse);

}  // namespace attentile

void attentile_two_segment_attention_problem_init(attentile_two_segment_attention_problem* problem,
                                                  size_t struct_size) {
  attentile::init_problem(problem, struct_size);
}

void attentile_two_segment_attention_tensors_init(attentile_two_segment_attention_tensors* tensors,
                                                  size_t struct_size) {
  attentile::write_versioned({}, tensors, struct_size);
}

attentile_status attentile_two_segment_attention_plan(
    const attentile_two_segment_attention_problem* problem, attentile_plan** plan) {
  return attentile::report([&] {
    return attentile::make_plan(&attentile::Planners::two_segment_attention, problem, plan);
  });
}

size_t attentile_two_segment_attention_workspace_bytes(const attentile_plan* plan) {
  return attentile_attention_workspace_bytes(plan);
}

attentile_status attentile_two_segment_attention_run(
    const attentile_plan* plan, const attentile_two_segment_attention_tensors* tensors,
    void* workspace, size_t workspace_bytes, const attentile_stream* stream) {
  return attentile::report([&] {
    return attentile::run_plan<attentile::TwoSegmentPlan>(
        plan, "attentile_two_segment_attention_plan", tensors, workspace, workspace_bytes, stream);
  });
}
