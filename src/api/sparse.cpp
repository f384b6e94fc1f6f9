// The C entry points of sparse attention.
#include "core/sparse.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "api/backends.h"
#include "api/entry.h"
#include "attentile/sparse.h"

namespace attentile {
namespace {

// The sizes of the first release's structs: no caller's are smaller.
constexpr size_t kFirstProblemBytes = offsetof(SparseProblem, flash_mla_lse) + sizeof(int32_t);
constexpr size_t kFirstTensorsBytes =
    offsetof(SparseTensors, max_logits) + sizeof(attentile_output);

SparseProblem default_problem() {
  SparseProblem problem{};
  problem.device = ATTENTILE_DEVICE_CPU;
  problem.cpu_threads = 1;
  return problem;
}

Status make_plan(const SparseProblem* given, attentile_plan** result) {
  ATTENTILE_TRY(clear_result(result));
  SparseProblem problem = default_problem();
  ATTENTILE_TRY(read_versioned("problem", given, kFirstProblemBytes, problem));
  ATTENTILE_TRY(validate_problem(problem));
  std::unique_ptr<SparsePlan> made;
  ATTENTILE_TRY(plan_on_backend(&Planners::sparse_attention, problem, made));
  *result = new attentile_plan{{}, std::move(made)};
  return {};
}

Status run(const attentile_plan* plan, const SparseTensors* given, void* workspace, size_t bytes,
           const Stream* stream) {
  const SparsePlan* sparse = nullptr;
  ATTENTILE_TRY(open_plan(plan, "attentile_sparse_attention_plan", sparse));
  SparseTensors tensors{};
  ATTENTILE_TRY(read_versioned("tensors", given, kFirstTensorsBytes, tensors));
  ATTENTILE_TRY(validate_tensors(sparse->problem(), tensors));
  const size_t needed = sparse->workspace_bytes();
  const bool aligned = workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % 16 == 0;
  if (needed > 0 && (!aligned || bytes < needed)) {
    return invalid_argument("workspace is %zu bytes at %p; the plan needs %zu bytes, aligned to 16",
                            bytes, workspace, needed);
  }
  return sparse->run(tensors, workspace, stream != nullptr ? *stream : Stream{});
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
