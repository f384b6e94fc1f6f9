// The C entry points of two-segment attention.
#include "core/two_segment.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "api/backends.h"
#include "api/entry.h"
#include "attentile/two_segment.h"

namespace attentile {
namespace {

// The sizes of the first release's structs: no caller's are smaller.
constexpr size_t kFirstProblemBytes = offsetof(TwoSegmentProblem, reserved) + sizeof(int32_t);
constexpr size_t kFirstTensorsBytes = offsetof(TwoSegmentTensors, lse) + sizeof(attentile_output);

TwoSegmentProblem default_problem() {
  TwoSegmentProblem problem{};
  problem.device = ATTENTILE_DEVICE_CPU;
  problem.cpu_threads = 1;
  return problem;
}

Status make_plan(const TwoSegmentProblem* given, attentile_plan** result) {
  ATTENTILE_TRY(clear_result(result));
  TwoSegmentProblem problem = default_problem();
  ATTENTILE_TRY(read_versioned("problem", given, kFirstProblemBytes, problem));
  ATTENTILE_TRY(validate_problem(problem));
  std::unique_ptr<TwoSegmentPlan> made;
  ATTENTILE_TRY(plan_on_backend(&Planners::two_segment_attention, problem, made));
  *result = new attentile_plan{{}, std::move(made)};
  return {};
}

Status run(const attentile_plan* plan, const TwoSegmentTensors* given, void* workspace,
           size_t bytes, const Stream* stream) {
  const TwoSegmentPlan* opened = nullptr;
  ATTENTILE_TRY(open_plan(plan, "attentile_two_segment_attention_plan", opened));
  TwoSegmentTensors tensors{};
  ATTENTILE_TRY(read_versioned("tensors", given, kFirstTensorsBytes, tensors));
  ATTENTILE_TRY(validate_tensors(opened->problem(), tensors));
  const size_t needed = opened->workspace_bytes();
  const bool aligned = workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % 16 == 0;
  if (needed > 0 && (!aligned || bytes < needed)) {
    return invalid_argument("workspace is %zu bytes at %p; the plan needs %zu bytes, aligned to 16",
                            bytes, workspace, needed);
  }
  return opened->run(tensors, workspace, stream != nullptr ? *stream : Stream{});
}

}  // namespace
}  // namespace attentile

void attentile_two_segment_attention_problem_init(attentile_two_segment_attention_problem* problem,
                                                  size_t struct_size) {
  attentile::write_versioned(attentile::default_problem(), problem, struct_size);
}

void attentile_two_segment_attention_tensors_init(attentile_two_segment_attention_tensors* tensors,
                                                  size_t struct_size) {
  attentile::write_versioned({}, tensors, struct_size);
}

attentile_status attentile_two_segment_attention_plan(
    const attentile_two_segment_attention_problem* problem, attentile_plan** plan) {
  return attentile::report([&] { return attentile::make_plan(problem, plan); });
}

size_t attentile_two_segment_attention_workspace_bytes(const attentile_plan* plan) {
  return attentile_attention_workspace_bytes(plan);
}

attentile_status attentile_two_segment_attention_run(
    const attentile_plan* plan, const attentile_two_segment_attention_tensors* tensors,
    void* workspace, size_t workspace_bytes, const attentile_stream* stream) {
  return attentile::report(
      [&] { return attentile::run(plan, tensors, workspace, workspace_bytes, stream); });
}
