// The C entry points of Native Sparse Attention.
#include "core/nsa.h"

#include <cstddef>

#include "api/attention_structs.h"
#include "api/backends.h"
#include "api/entry.h"
#include "attentile/nsa.h"
#include "core/pooling.h"

namespace attentile {

template <>
constexpr size_t kFirstBytes<PoolProblem> = ATTENTILE_END_OF(PoolProblem, entry_page_size);
template <>
constexpr size_t kFirstBytes<PoolTensors> = ATTENTILE_END_OF(PoolTensors, error_flag);
template <>
constexpr size_t kFirstBytes<PoolGradients> = ATTENTILE_END_OF(PoolGradients, d_x);
template <>
constexpr size_t kFirstBytes<attentile_nsa_lists> = ATTENTILE_END_OF(attentile_nsa_lists, reserved);
template <>
constexpr size_t kFirstBytes<SelectOutputs> = ATTENTILE_END_OF(SelectOutputs, scores);
template <>
constexpr size_t kFirstBytes<attentile_nsa_selection_tensors> =
    ATTENTILE_END_OF(attentile_nsa_selection_tensors, selection_out);
template <>
constexpr size_t kFirstBytes<attentile_nsa_selection_gradients> =
    ATTENTILE_END_OF(attentile_nsa_selection_gradients, d_window_out);

template <>
void set_defaults(PoolProblem& problem) {
  problem.length = 32;
  problem.stride = 16;
  problem.new_tokens = -1;
}

namespace {

constexpr const char* kPoolMaker = "attentile_nsa_compress_plan";

constexpr attentile_nsa_lists kDefaultLists{.struct_size = sizeof(attentile_nsa_lists),
                                            .block_size = 64,
                                            .count = 16,
                                            .first_blocks = 1,
                                            .local_blocks = 2,
                                            .gated = 0,
                                            .reserved = 0};

template <class Kind>
attentile_status make_nsa_plan(PlannerOf<NsaProblem, Kind> planner,
                               Status (*validate)(const NsaProblem&), const AttentionProblem* given,
                               const attentile_nsa_lists* lists, attentile_plan** result) {
  return report([&]() -> Status {
    ATTENTILE_TRY(clear_result(result));
    NsaProblem problem{{}, kDefaultLists};
    ATTENTILE_TRY(read_problem<AttentionProblem>(given, problem));
    ATTENTILE_TRY(read_versioned("lists", lists, problem.lists));
    ATTENTILE_TRY(validate_problem(problem));
    ATTENTILE_TRY(validate(problem));
    return plan_on_backend(planner, problem, result);
  });
}

Status validate_for_backward(const NsaProblem& problem) {
  ATTENTILE_TRY(validate_selection(problem));
  return validate_backward(problem);
}

template <class Kind>
Status admit_selection(const attentile_plan* plan, const char* maker, const AttentionTensors* given,
                       const attentile_nsa_selection_tensors* selection, const Kind*& own,
                       SelectionTensors& tensors) {
  ATTENTILE_TRY((admit<Kind, AttentionTensors>(plan, maker, given, own, tensors)));
  ATTENTILE_TRY(read_versioned("selection", selection, tensors.nsa));
  return validate_selection(own->problem(), tensors);
}

}  // namespace
}  // namespace attentile

using attentile::Planners;
using attentile::report;
using attentile::Status;

void attentile_nsa_compress_problem_init(attentile_nsa_compress_problem* problem,
                                         size_t struct_size) {
  attentile::init_problem(problem, struct_size);
}

void attentile_nsa_lists_init(attentile_nsa_lists* lists, size_t struct_size) {
  attentile::write_versioned(attentile::kDefaultLists, lists, struct_size);
}

void attentile_nsa_compress_tensors_init(attentile_nsa_compress_tensors* tensors,
                                         size_t struct_size) {
  attentile::write_versioned({}, tensors, struct_size);
}

void attentile_nsa_compress_gradients_init(attentile_nsa_compress_gradients* gradients,
                                           size_t struct_size) {
  attentile::write_versioned({}, gradients, struct_size);
}

void attentile_nsa_select_outputs_init(attentile_nsa_select_outputs* outputs, size_t struct_size) {
  attentile::write_versioned({}, outputs, struct_size);
}

void attentile_nsa_selection_tensors_init(attentile_nsa_selection_tensors* tensors,
                                          size_t struct_size) {
  attentile::write_versioned({}, tensors, struct_size);
}

void attentile_nsa_selection_gradients_init(attentile_nsa_selection_gradients* gradients,
                                            size_t struct_size) {
  attentile::write_versioned({}, gradients, struct_size);
}

attentile_status attentile_nsa_compress_plan(const attentile_nsa_compress_problem* problem,
                                             attentile_plan** plan) {
  return report([&] { return attentile::make_plan(&Planners::nsa_compress, problem, plan); });
}

attentile_status attentile_nsa_compress_run(const attentile_plan* plan,
                                            const attentile_nsa_compress_tensors* tensors,
                                            const attentile_stream* stream) {
  return report([&]() -> Status {
    const attentile::PoolPlan* own = nullptr;
    attentile::PoolTensors read{};
    ATTENTILE_TRY(attentile::admit(plan, attentile::kPoolMaker, tensors, own, read));
    ATTENTILE_TRY(attentile::validate_tensors(own->problem(), read));
    return own->run({own->problem(), read}, attentile::or_default(stream));
  });
}

attentile_status attentile_nsa_compress_backward_run(
    const attentile_plan* plan, const attentile_nsa_compress_tensors* tensors,
    const attentile_nsa_compress_gradients* gradients, const attentile_stream* stream) {
  return report([&]() -> Status {
    const attentile::PoolPlan* own = nullptr;
    attentile::PoolTensors read{};
    attentile::PoolGradients read_gradients{};
    ATTENTILE_TRY(attentile::admit(plan, attentile::kPoolMaker, tensors, own, read));
    ATTENTILE_TRY(attentile::read_versioned("gradients", gradients, read_gradients));
    ATTENTILE_TRY(attentile::validate_gradients(own->problem(), read, read_gradients));
    return own->run({own->problem(), read, &read_gradients}, attentile::or_default(stream));
  });
}

size_t attentile_nsa_workspace_bytes(const attentile_plan* plan) {
  return attentile_attention_workspace_bytes(plan);
}

attentile_status attentile_nsa_select_plan(const attentile_attention_problem* problem,
                                           const attentile_nsa_lists* lists,
                                           attentile_plan** plan) {
  return attentile::make_nsa_plan(&Planners::nsa_select, attentile::validate_select, problem, lists,
                                  plan);
}

attentile_status attentile_nsa_select_run(const attentile_plan* plan,
                                          const attentile_attention_tensors* tensors,
                                          const attentile_nsa_select_outputs* outputs,
                                          void* workspace, size_t workspace_bytes,
                                          const attentile_stream* stream) {
  return report([&]() -> Status {
    const attentile::SelectPlan* own = nullptr;
    attentile::AttentionTensors read{};
    attentile::SelectOutputs read_outputs{};
    ATTENTILE_TRY(attentile::admit(plan, "attentile_nsa_select_plan", tensors, own, read));
    ATTENTILE_TRY(attentile::read_versioned("outputs", outputs, read_outputs));
    ATTENTILE_TRY(attentile::validate_select(own->problem(), read, read_outputs));
    ATTENTILE_TRY(attentile::check_workspace(workspace, workspace_bytes, own->workspace_bytes()));
    return own->run(read, read_outputs, workspace, attentile::or_default(stream));
  });
}

attentile_status attentile_nsa_selection_plan(const attentile_attention_problem* problem,
                                              const attentile_nsa_lists* lists,
                                              attentile_plan** plan) {
  return attentile::make_nsa_plan(&Planners::nsa_selection, attentile::validate_selection, problem,
                                  lists, plan);
}

attentile_status attentile_nsa_selection_run(const attentile_plan* plan,
                                             const attentile_attention_tensors* tensors,
                                             const attentile_nsa_selection_tensors* selection,
                                             void* workspace, size_t workspace_bytes,
                                             const attentile_stream* stream) {
  return report([&]() -> Status {
    const attentile::SelectionPlan* own = nullptr;
    attentile::SelectionTensors read{};
    ATTENTILE_TRY(attentile::admit_selection(plan, "attentile_nsa_selection_plan", tensors,
                                             selection, own, read));
    ATTENTILE_TRY(attentile::check_workspace(workspace, workspace_bytes, own->workspace_bytes()));
    return own->run(read, workspace, attentile::or_default(stream));
  });
}

attentile_status attentile_nsa_selection_backward_plan(const attentile_attention_problem* problem,
                                                       const attentile_nsa_lists* lists,
                                                       attentile_plan** plan) {
  return attentile::make_nsa_plan(&Planners::nsa_selection_backward,
                                  attentile::validate_for_backward, problem, lists, plan);
}

attentile_status attentile_nsa_selection_backward_run(
    const attentile_plan* plan, const attentile_attention_tensors* tensors,
    const attentile_nsa_selection_tensors* selection,
    const attentile_attention_gradients* gradients,
    const attentile_nsa_selection_gradients* selection_gradients, void* workspace,
    size_t workspace_bytes, const attentile_stream* stream) {
  return report([&]() -> Status {
    const attentile::SelectionBackwardPlan* own = nullptr;
    attentile::SelectionTensors read{};
    attentile::SelectionGradients wanted{};
    ATTENTILE_TRY(attentile::admit_selection(plan, "attentile_nsa_selection_backward_plan", tensors,
                                             selection, own, read));
    ATTENTILE_TRY(
        attentile::read_versioned<attentile::AttentionGradients>("gradients", gradients, wanted));
    ATTENTILE_TRY(
        attentile::read_versioned("selection_gradients", selection_gradients, wanted.nsa));
    ATTENTILE_TRY(attentile::validate_selection(own->problem(), read, wanted));
    ATTENTILE_TRY(attentile::check_workspace(workspace, workspace_bytes, own->workspace_bytes()));
    return own->run(read, wanted, workspace, attentile::or_default(stream));
  });
}
