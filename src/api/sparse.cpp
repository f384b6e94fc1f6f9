// The C entry points of sparse attention and of DeepSeek-V4's, which share their back ends.
#include "core/sparse.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "api/backends.h"
#include "api/entry.h"
#include "attentile/sparse.h"
#include "attentile/v4_attention.h"
#include "core/key_segments.h"
#include "core/v4_attention.h"

namespace attentile {
namespace {

// The sizes of the first release's structs: no caller's are smaller.
constexpr size_t kFirstProblemBytes = offsetof(SparseProblem, flash_mla_lse) + sizeof(int32_t);
constexpr size_t kFirstTensorsBytes =
    offsetof(SparseTensors, max_logits) + sizeof(attentile_output);
constexpr size_t kFirstV4ProblemBytes = offsetof(V4Problem, num_splits) + sizeof(int32_t);
constexpr size_t kFirstV4TensorsBytes = offsetof(V4Tensors, error_flag) + sizeof(uint32_t*);

SparseProblem default_problem() {
  SparseProblem problem{};
  problem.device = ATTENTILE_DEVICE_CPU;
  problem.cpu_threads = 1;
  return problem;
}

V4Problem default_v4_problem() {
  V4Problem problem{};
  problem.device = ATTENTILE_DEVICE_CPU;
  problem.cpu_threads = 1;
  problem.window = 128;
  return problem;
}

Status plan_segments(SegmentedProblem& problem, attentile_plan** result) {
  std::unique_ptr<SparsePlan> made;
  ATTENTILE_TRY(plan_on_backend(&Planners::sparse_attention, problem, made));
  *result = new attentile_plan{{}, std::move(made)};
  return {};
}

Status make_plan(const SparseProblem* given, attentile_plan** result) {
  ATTENTILE_TRY(clear_result(result));
  SegmentedProblem problem{default_problem(), {}};
  ATTENTILE_TRY(read_versioned<SparseProblem>("problem", given, kFirstProblemBytes, problem));
  ATTENTILE_TRY(validate_problem(problem));
  return plan_segments(problem, result);
}

Status make_plan(const V4Problem* given, attentile_plan** result) {
  ATTENTILE_TRY(clear_result(result));
  V4Problem problem = default_v4_problem();
  ATTENTILE_TRY(read_versioned("problem", given, kFirstV4ProblemBytes, problem));
  SegmentedProblem segmented{};
  ATTENTILE_TRY(validate_problem(problem, segmented));
  return plan_segments(segmented, result);
}

Status run_segments(const SparsePlan& plan, const SegmentedTensors& tensors, void* workspace,
                    size_t bytes, const Stream* stream) {
  const size_t needed = plan.workspace_bytes();
  const bool aligned = workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % 16 == 0;
  if (needed > 0 && (!aligned || bytes < needed)) {
    return invalid_argument("workspace is %zu bytes at %p; the plan needs %zu bytes, aligned to 16",
                            bytes, workspace, needed);
  }
  return plan.run(tensors, workspace, stream != nullptr ? *stream : Stream{});
}

Status run(const attentile_plan* plan, const SparseTensors* given, void* workspace, size_t bytes,
           const Stream* stream) {
  const SparsePlan* sparse = nullptr;
  ATTENTILE_TRY(open_plan(plan, "attentile_sparse_attention_plan", sparse));
  if (sparse->problem().v4) {
    return invalid_argument(
        "plan is of another kind; this run takes one from attentile_sparse_attention_plan");
  }
  SegmentedTensors tensors{};
  ATTENTILE_TRY(read_versioned<SparseTensors>("tensors", given, kFirstTensorsBytes, tensors));
  ATTENTILE_TRY(validate_tensors(sparse->problem(), tensors));
  return run_segments(*sparse, tensors, workspace, bytes, stream);
}

Status run(const attentile_plan* plan, const V4Tensors* given, void* workspace, size_t bytes,
           const Stream* stream) {
  const SparsePlan* sparse = nullptr;
  ATTENTILE_TRY(open_plan(plan, "attentile_v4_attention_plan", sparse));
  V4Tensors tensors{};
  ATTENTILE_TRY(read_versioned("tensors", given, kFirstV4TensorsBytes, tensors));
  SegmentedTensors segmented{};
  ATTENTILE_TRY(validate_tensors(sparse->problem(), tensors, segmented));
  return run_segments(*sparse, segmented, workspace, bytes, stream);
}

}  // namespace
}  // namespace attentile

void attentile_sparse_attention_problem_init(attentile_sparse_attention_problem* problem,
                                             size_t struct_size) {
  attentile::write_versioned(attentile::default_problem(), problem, struct_size);
}

void attentile_sparse_attention_tensors_init(attentile_sparse_attention_tensors* tensors,
                                             size_t struct_size) {
  attentile::write_versioned({}, tensors, struct_size);
}

attentile_status attentile_sparse_attention_plan(const attentile_sparse_attention_problem* problem,
                                                 attentile_plan** plan) {
  return attentile::report([&] { return attentile::make_plan(problem, plan); });
}

size_t attentile_sparse_attention_workspace_bytes(const attentile_plan* plan) {
  return attentile_attention_workspace_bytes(plan);
}

attentile_status attentile_sparse_attention_run(const attentile_plan* plan,
                                                const attentile_sparse_attention_tensors* tensors,
                                                void* workspace, size_t workspace_bytes,
                                                const attentile_stream* stream) {
  return attentile::report(
      [&] { return attentile::run(plan, tensors, workspace, workspace_bytes, stream); });
}

void attentile_v4_attention_problem_init(attentile_v4_attention_problem* problem,
                                         size_t struct_size) {
  attentile::write_versioned(attentile::default_v4_problem(), problem, struct_size);
}

void attentile_v4_attention_tensors_init(attentile_v4_attention_tensors* tensors,
                                         size_t struct_size) {
  attentile::write_versioned({}, tensors, struct_size);
}

attentile_status attentile_v4_attention_plan(const attentile_v4_attention_problem* problem,
                                             attentile_plan** plan) {
  return attentile::report([&] { return attentile::make_plan(problem, plan); });
}

size_t attentile_v4_attention_workspace_bytes(const attentile_plan* plan) {
  return attentile_attention_workspace_bytes(plan);
}

attentile_status attentile_v4_attention_run(const attentile_plan* plan,
                                            const attentile_v4_attention_tensors* tensors,
                                            void* workspace, size_t workspace_bytes,
                                            const attentile_stream* stream) {
  return attentile::report(
      [&] { return attentile::run(plan, tensors, workspace, workspace_bytes, stream); });
}
