// The C entry points of sparse attention and of DeepSeek-V4's, which share their back ends.
#include "core/sparse.h"

#include <cstddef>
#include <type_traits>

#include "api/backends.h"
#include "api/entry.h"
#include "attentile/sparse.h"
#include "attentile/v4_attention.h"
#include "core/key_segments.h"
#include "core/sparse_backward.h"
#include "core/v4_attention.h"

namespace attentile {

template <>
constexpr size_t kFirstBytes<SparseProblem> = ATTENTILE_END_OF(SparseProblem, flash_mla_lse);
template <>
constexpr size_t kFirstBytes<SparseTensors> = ATTENTILE_END_OF(SparseTensors, max_logits);
template <>
constexpr size_t kFirstBytes<SparseGradients> = ATTENTILE_END_OF(SparseGradients, d_sinks);
template <>
constexpr size_t kFirstBytes<V4Problem> = ATTENTILE_END_OF(V4Problem, num_splits);
template <>
constexpr size_t kFirstBytes<V4Tensors> = ATTENTILE_END_OF(V4Tensors, error_flag);
template <>
constexpr size_t kFirstBytes<V4Gradients> = ATTENTILE_END_OF(V4Gradients, d_sinks);

template <>
void set_defaults(V4Problem& problem) {
  problem.window = 128;
}

namespace {

// Each reads a caller's struct and checks it.
Status read(const SparseProblem* given, SegmentedProblem& problem) {
  ATTENTILE_TRY(read_problem<SparseProblem>(given, problem));
  return validate_problem(problem);
}

Status read(const V4Problem* given, SegmentedProblem& segmented) {
  V4Problem problem{};
  ATTENTILE_TRY(read_problem(given, problem));
  return validate_problem(problem, segmented);
}

Status read(const SegmentedProblem& problem, const SparseTensors* given,
            SegmentedTensors& tensors) {
  ATTENTILE_TRY(read_versioned<SparseTensors>("tensors", given, tensors));
  return validate_tensors(problem, tensors);
}

Status read(const SegmentedProblem& problem, const V4Tensors* given, SegmentedTensors& segmented) {
  V4Tensors tensors{};
  ATTENTILE_TRY(read_versioned("tensors", given, tensors));
  return validate_tensors(problem, tensors, segmented);
}

Status read(const SparseGradients* given, SparseGradients& gradients) {
  return read_versioned("gradients", given, gradients);
}

Status read(const V4Gradients* given, SparseGradients& gradients) {
  V4Gradients v4{};
  ATTENTILE_TRY(read_versioned("gradients", given, v4));
  gradients = {sizeof(gradients), v4.d_out, v4.d_lse, v4.d_q, v4.d_kv, v4.d_compressed, v4.d_sinks};
  return {};
}

template <class Problem>
Status make_forward_plan(const Problem* given, attentile_plan** result) {
  ATTENTILE_TRY(clear_result(result));
  SegmentedProblem problem{};
  ATTENTILE_TRY(read(given, problem));
  return plan_on_backend(&Planners::sparse_attention, problem, result);
}

template <class Problem>
Status make_backward_plan(const Problem* given, attentile_plan** result) {
  ATTENTILE_TRY(clear_result(result));
  SegmentedProblem problem{};
  ATTENTILE_TRY(read(given, problem));
  ATTENTILE_TRY(validate_backward(problem));
  return plan_on_backend(&Planners::sparse_backward, problem, result);
}

// The two operators have plans of one class, which only their problems tell apart.
template <class Kind>
Status open_own_plan(const attentile_plan* plan, bool is_v4, const char* maker, const Kind*& own) {
  ATTENTILE_TRY(open_plan(plan, maker, own));
  if (own->problem().v4.has_value() == is_v4) return {};
  return invalid_argument("plan is of another kind; this run takes one from %s", maker);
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
  ATTENTILE_TRY(check_workspace(workspace, bytes, own->workspace_bytes()));
  return own->run(tensors, workspace, or_default(stream));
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
  ATTENTILE_TRY(check_workspace(workspace, bytes, own->workspace_bytes()));
  return own->run(tensors, gradients, workspace, or_default(stream));
}

}  // namespace
}  // namespace attentile

void attentile_sparse_attention_problem_init(attentile_sparse_attention_problem* problem,
                                             size_t struct_size) {
  attentile::init_problem(problem, struct_size);
}

void attentile_sparse_attention_tensors_init(attentile_sparse_attention_tensors* tensors,
                                             size_t struct_size) {
  attentile::write_versioned({}, tensors, struct_size);
}

attentile_status attentile_sparse_attention_plan(const attentile_sparse_attention_problem* problem,
                                                 attentile_plan** plan) {
  return attentile::report([&] { return attentile::make_forward_plan(problem, plan); });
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
  attentile::init_problem(problem, struct_size);
}

void attentile_v4_attention_tensors_init(attentile_v4_attention_tensors* tensors,
                                         size_t struct_size) {
  attentile::write_versioned({}, tensors, struct_size);
}

attentile_status attentile_v4_attention_plan(const attentile_v4_attention_problem* problem,
                                             attentile_plan** plan) {
  return attentile::report([&] { return attentile::make_forward_plan(problem, plan); });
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
