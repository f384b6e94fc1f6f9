// The C entry points of the indexer's loss.
#include "core/indexer_loss.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "api/backends.h"
#include "api/entry.h"
#include "attentile/indexer_loss.h"

namespace attentile {
namespace {

// The sizes of the first release's structs: no caller's are smaller.
constexpr size_t kFirstProblemBytes = offsetof(LossProblem, deterministic) + sizeof(int32_t);
constexpr size_t kFirstTensorsBytes = offsetof(LossTensors, error_flag) + sizeof(uint32_t*);
constexpr size_t kFirstGradientsBytes =
    offsetof(LossGradients, d_index_weights) + sizeof(attentile_output);

constexpr const char* kMaker = "attentile_indexer_loss_plan";

LossProblem default_problem() {
  LossProblem problem{};
  problem.device = ATTENTILE_DEVICE_CPU;
  problem.cpu_threads = 1;
  problem.heads = 1;
  problem.head_dim = kMaxHeadDim;
  problem.entries = -1;
  problem.max_seqlen_k = -1;
  return problem;
}

Status make_plan(const LossProblem* given, attentile_plan** result) {
  ATTENTILE_TRY(clear_result(result));
  LossProblem problem = default_problem();
  ATTENTILE_TRY(read_versioned("problem", given, kFirstProblemBytes, problem));
  ATTENTILE_TRY(validate_problem(problem));
  std::unique_ptr<LossPlan> made;
  ATTENTILE_TRY(plan_on_backend(&Planners::indexer_loss, problem, made));
  *result = new attentile_plan{{}, std::move(made)};
  return {};
}

Status check_room(const void* workspace, size_t bytes, size_t needed) {
  const bool aligned = workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % 16 == 0;
  if (needed == 0 || (aligned && bytes >= needed)) return {};
  return invalid_argument("workspace is %zu bytes at %p; the plan needs %zu bytes, aligned to 16",
                          bytes, workspace, needed);
}

Status run(const attentile_plan* plan, const LossTensors* given, void* workspace, size_t bytes,
           const Stream* stream) {
  const LossPlan* loss = nullptr;
  ATTENTILE_TRY(open_plan(plan, kMaker, loss));
  LossTensors tensors{};
  ATTENTILE_TRY(read_versioned("tensors", given, kFirstTensorsBytes, tensors));
  ATTENTILE_TRY(validate_tensors(loss->problem(), tensors));
  ATTENTILE_TRY(check_room(workspace, bytes, loss->workspace_bytes()));
  return loss->run(tensors, workspace, stream != nullptr ? *stream : Stream{});
}

Status run_backward(const attentile_plan* plan, const LossTensors* given_tensors,
                    const LossGradients* given_gradients, void* workspace, size_t bytes,
                    const Stream* stream) {
  const LossPlan* loss = nullptr;
  ATTENTILE_TRY(open_plan(plan, kMaker, loss));
  LossTensors tensors{};
  LossGradients gradients{};
  ATTENTILE_TRY(read_versioned("tensors", given_tensors, kFirstTensorsBytes, tensors));
  ATTENTILE_TRY(read_versioned("gradients", given_gradients, kFirstGradientsBytes, gradients));
  ATTENTILE_TRY(validate_tensors(loss->problem(), tensors, gradients));
  ATTENTILE_TRY(check_room(workspace, bytes, loss->backward_workspace_bytes()));
  return loss->run_backward(tensors, gradients, workspace, stream != nullptr ? *stream : Stream{});
}

}  // namespace
}  // namespace attentile

void attentile_indexer_loss_problem_init(attentile_indexer_loss_problem* problem,
                                         size_t struct_size) {
  attentile::write_versioned(attentile::default_problem(), problem, struct_size);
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
  return attentile::report([&] { return attentile::make_plan(problem, plan); });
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
  return attentile::report(
      [&] { return attentile::run(plan, tensors, workspace, workspace_bytes, stream); });
}

attentile_status attentile_indexer_loss_backward_run(
    const attentile_plan* plan, const attentile_indexer_loss_tensors* tensors,
    const attentile_indexer_loss_gradients* gradients, void* workspace, size_t workspace_bytes,
    const attentile_stream* stream) {
  return attentile::report([&] {
    return attentile::run_backward(plan, tensors, gradients, workspace, workspace_bytes, stream);
  });
}
