// The C entry points of sparse attention and of DeepSeek-V4's, which share their back ends.
#include "core/sparse.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

#include "api/backends.h"
#include "api/entry.h"
#include "attentile/sparse.h"
#include "attentile/v4_attention.h"
#include "core/key_segments.h"
#include "core/sparse_backward.h"
#include "core/v4_attention.h"

namespace attentile {
namespace {

// The sizes of the first release's structs: no caller's are smaller.
constexpr size_t kFirstProblemBytes = offsetof(SparseProblem, flash_mla_lse) + sizeof(int32_t);
constexpr size_t kFirstTensorsBytes =
    offsetof(SparseTensors, max_logits) + sizeof(attentile_output);
constexpr size_t kFirstV4ProblemBytes = offsetof(V4Problem, num_splits) + sizeof(int32_t);
constexpr size_t kFirstV4TensorsBytes = offsetof(V4Tensors, error_flag) + sizeof(uint32_t*);
constexpr size_t kFirstGradientsBytes = offsetof(SparseGradients, d_sinks) + sizeof(float*);
constexpr size_t kFirstV4GradientsBytes = offsetof(V4Gradients, d_sinks) + sizeof(float*);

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

// Each reads a caller's struct and checks it.
Status read(const SparseProblem* given, SegmentedProblem& problem) {
  problem = {default_problem(), {}};
  ATTENTILE_TRY(read_versioned<SparseProblem>("problem", given, kFirstProblemBytes, problem));
  return validate_problem(problem);
}

Status read(const V4Problem* given, SegmentedProblem& segmented) {
  V4Problem problem = default_v4_problem();
  ATTENTILE_TRY(read_versioned("problem", given, kFirstV4ProblemBytes, problem));
  return validate_problem(problem, segmented);
}

Status read(const SegmentedProblem& problem, const SparseTensors* given,
            SegmentedTensors& tensors) {
  ATTENTILE_TRY(read_versioned<SparseTensors>("tensors", given, kFirstTensorsBytes, tensors));
  return validate_tensors(problem, tensors);
}

Status read(const SegmentedProblem& problem, const V4Tensors* given, SegmentedTensors& segmented) {
  V4Tensors tensors{};
  ATTENTILE_TRY(read_versioned("tensors", given, kFirstV4TensorsBytes, tensors));
  return validate_tensors(problem, tensors, segmented);
}

Status read(const SparseGradients* given, SparseGradients& gradients) {
  return read_versioned("gradients", given, kFirstGradientsBytes, gradients);
}

Status read(const V4Gradients* given, SparseGradients& gradients) {
  V4Gradients v4{};
  ATTENTILE_TRY(read_versioned("gradients", given, kFirstV4GradientsBytes, v4));
  gradients = {sizeof(gradients), v4.d_out, v4.d_lse, v4.d_q, v4.d_kv, v4.d_compressed, v4.d_sinks};
  return {};
}

template <class Problem>
Status make_plan(const Problem* given, attentile_plan** result) {
  ATTENTILE_TRY(clear_result(result));
  SegmentedProblem problem{};
  ATTENTILE_TRY(read(given, problem));
  std::unique_ptr<SparsePlan> made;
  ATTENTILE_TRY(plan_on_backend(&Planners::sparse_attention, problem, made));
  *result = new attentile_plan{{}, std::move(made)};
  return {};
}

template <class Problem>
Status make_backward_plan(const Problem* given, attentile_plan** result) {
  ATTENTILE_TRY(clear_result(result));
  SegmentedProblem problem{};
  ATTENTILE_TRY(read(given, problem));
  ATTENTILE_TRY(validate_backward(problem));
  std::unique_ptr<SparseBackwardPlan> made;
  ATTENTILE_TRY(plan_on_backend(&Planners::sparse_backward, problem, made));
  *result = new attentile_plan{{}, std::move(made)};
  return {};
}

// The two operators have plans of one class, which only their problems tell apart.
template <class Kind>
Status open_own_plan(const attentile_plan* plan, bool is_v4, const char* maker, const Kind*& own) {
  ATTENTILE_TRY(open_plan(plan, maker, own));
  if (own->problem().v4.has_value() == is_v4) return {};
  return invalid_argument("plan is of another kind; this run takes one from %s", maker);
}

Status check_workspace(const BackendPlan& plan, const void* workspace, size_t bytes) {
  const size_t needed = plan.workspace_bytes();
  const bool aligned = workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % 16 == 0;
  if (needed == 0 || (aligned && bytes >= needed)) return {};
  return invalid_argument("workspace is %zu bytes at %p; the plan needs %zu bytes, aligned to 16",
                          bytes, workspace, needed);
}

template <class Tensors>
Status run(const attentile_plan* plan, const Tensors* given, void* workspace, size_t bytes,
           const Stream* stream) {
  constexpr bool kIsV4 = std::is_same_v<Tensors, V4Tensors>;
  const SparsePlan* own = nullptr;
  ATTENTILE_TRY(open_own_plan(
      plan, kIsV4, kIsV4 ? "attentile_v4_attention_plan" : "attentile_sparse_attention_plan", own));
  SegmentedTensors tensors{};
  ATTENTILE_TRY(read(own->problem(), given, tensors));
  ATTENTILE_TRY(check_workspace(*own, workspace, bytes));
  return own->run(tensors, workspace, stream != nullptr ? *stream : Stream{});
}

template <class Tensors, class Gradients>
Status run_backward(const attentile_plan* plan, const Tensors* given,
                    const Gradients* given_gradients, void* workspace, size_t bytes,
                    const Stream* stream) {
  constexpr bool kIsV4 = std::is_same_v<Tensors, V4Tensors>;
  const SparseBackwardPlan* own = nullptr;
  ATTENTILE_TRY(open_own_plan(
      plan, kIsV4,
      kIsV4 ? "attentile_v4_attention_backward_plan" : "attentile_sparse_attention_backward_plan",
      own));
  SegmentedTensors tensors{};
  ATTENTILE_TRY(read(own->problem(), given, tensors));
  SparseGradients gradients{};
  ATTENTILE_TRY(read(given_gradients, gradients));
  ATTENTILE_TRY(validate_gradients(own->problem(), tensors, gradients));
  ATTENTILE_TRY(check_workspace(*own, workspace, bytes));
  return own->run(tensors, gradients, workspace, stream != nullptr ? *stream : Stream{});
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

void attentile_sparse_attention_gradients_init(attentile_sparse_attention_gradients* gradients,
                                               size_t struct_size) {
  attentile::write_versioned({}, gradients, struct_size);
}

attentile_status attentile_sparse_attention_backward_plan(
    const attentile_sparse_attention_problem* problem, attentile_plan** plan) {
  return attentile::report([&] { return attentile::make_backward_plan(problem, plan); });
}

size_t attentile_sparse_attention_backward_workspace_bytes(const attentile_plan* plan) {
  return attentile_attention_workspace_bytes(plan);
}

attentile_status attentile_sparse_attention_backward_run(
    const attentile_plan* plan, const attentile_sparse_attention_tensors* tensors,
    const attentile_sparse_attention_gradients* gradients, void* workspace, size_t workspace_bytes,
    const attentile_stream* stream) {
  return attentile::report([&] {
    return attentile::run_backward(plan, tensors, gradients, workspace, workspace_bytes, stream);
  });
}

void attentile_v4_attention_gradients_init(attentile_v4_attention_gradients* gradients,
                                           size_t struct_size) {
  attentile::write_versioned({}, gradients, struct_size);
}

attentile_status attentile_v4_attention_backward_plan(const attentile_v4_attention_problem* problem,
                                                      attentile_plan** plan) {
  return attentile::report([&] { return attentile::make_backward_plan(problem, plan); });
}

size_t attentile_v4_attention_backward_workspace_bytes(const attentile_plan* plan) {
  return attentile_attention_workspace_bytes(plan);
}

attentile_status attentile_v4_attention_backward_run(
    const attentile_plan* plan, const attentile_v4_attention_tensors* tensors,
    const attentile_v4_attention_gradients* gradients, void* workspace, size_t workspace_bytes,
    const attentile_stream* stream) {
  return attentile::report([&] {
    return attentile::run_backward(plan, tensors, gradients, workspace, workspace_bytes, stream);
  });
}
