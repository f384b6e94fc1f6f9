// The C entry points of the indexer's loss.
#include "core/indexer_loss.h"

#include <cstddef>

#include "api/backends.h"
#include "api/entry.h"
#include "attentile/indexer_loss.h"

namespace attentile {

template <>
constexpr size_t kFirstBytes<LossProblem> = ATTENTILE_END_OF(LossProblem, deterministic);
template <>
constexpr size_t kFirstBytes<LossTensors> = ATTENTILE_END_OF(LossTensors, error_flag);
template <>
constexpr size_t kFirstBytes<LossGradients> = ATTENTILE_END_OF(LossGradients, d_index_weights);

template <>
void set_defaults(LossProblem& problem) {
  problem.heads = 1;
  problem.head_dim = kMaxHeadDim;
  problem.entries = -1;
  problem.max_seqlen_k = -1;
}

namespace {

constexpr const char* kMaker = "attentile_indexer_loss_plan";

Status run_backward(const attentile_plan* plan, const LossTensors* given_tensors,
                    const LossGradients* given_gradients, void* workspace, size_t bytes,
                    const Stream* stream) {
  const LossPlan* loss = nullptr;
  LossTensors tensors{};
  LossGradients gradients{};
  ATTENTILE_TRY(admit(plan, kMaker, given_tensors, loss, tensors));
  ATTENTILE_TRY(read_versioned("gradients", given_gradients, gradients));
  ATTENTILE_TRY(validate_tensors(loss->problem(), tensors, gradients));
  ATTENTILE_TRY(check_workspace(workspace, bytes, loss->backward_workspace_bytes()));
  return loss->run_backward(tensors, gradients, workspace, or_default(stream));
}

}  // namespace
}  // namespace attentile

void attentile_indexer_loss_problem_init(attentile_indexer_loss_problem* problem,
                                         size_t struct_size) {
  attentile::init_problem(problem, struct_size);
}

void attentile_indexer_loss_tensors_init(attentile_indexer_loss_tensors* tensors,
                                         size_t struct_size) {
  attentile::write_versioned({}, tensors, struct_size);
}

void attentile_indexer_loss_gradients_init(attentile_indexer_loss_gradients* gradients,
                                           size_t struct_size) {
  attentile::write_versioned({}, gradients, struct_size);
}

attentile_status attentile_indexer_loss_plan(const attentile_indexer_loss_problem* problem,
                                             attentile_plan** plan) {
  return attentile::report(
      [&] { return attentile::make_plan(&attentile::Planners::indexer_loss, problem, plan); });
}

size_t attentile_indexer_loss_workspace_bytes(const attentile_plan* plan) {
  return attentile_attention_workspace_bytes(plan);
}

size_t attentile_indexer_loss_backward_workspace_bytes(const attentile_plan* plan) {
  const attentile::LossPlan* loss = nullptr;
  return open_plan(plan, attentile::kMaker, loss).ok() ? loss->backward_workspace_bytes() : 0;
}

attentile_status attentile_indexer_loss_run(const attentile_plan* plan,
                                            const attentile_indexer_loss_tensors* tensors,
                                            void* workspace, size_t workspace_bytes,
                                            const attentile_stream* stream) {
  return attentile::report([&] {
    return attentile::run_plan<attentile::LossPlan>(plan, attentile::kMaker, tensors, workspace,
                                                    workspace_bytes, stream);
  });
}

attentile_status attentile_indexer_loss_backward_run(
    const attentile_plan* plan, const attentile_indexer_loss_tensors* tensors,
    const attentile_indexer_loss_gradients* gradients, void* workspace, size_t workspace_bytes,
    const attentile_stream* stream) {
  return attentile::report([&] {
    return attentile::run_backward(plan, tensors, gradients, workspace, workspace_bytes, stream);
  });
}
