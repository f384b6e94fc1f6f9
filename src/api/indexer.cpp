// The C entry points of the indexer and of top-k.
#include "attentile/indexer.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

#include "api/backends.h"
#include "api/entry.h"
#include "core/indexer.h"
#include "core/topk.h"

namespace attentile {
namespace {

// The sizes of the first release's structs: no caller's are smaller.
constexpr size_t first_bytes(const IndexerProblem& /*type*/) {
  return offsetof(IndexerProblem, slots) + sizeof(int32_t);
}

constexpr size_t first_bytes(const IndexerTensors& /*type*/) {
  return offsetof(IndexerTensors, error_flag) + sizeof(void*);
}

constexpr size_t first_bytes(const TopkProblem& /*type*/) {
  return offsetof(TopkProblem, page_size) + sizeof(int64_t);
}

constexpr size_t first_bytes(const TopkTensors& /*type*/) {
  return offsetof(TopkTensors, error_flag) + sizeof(void*);
}

template <class Problem>
Problem default_problem() {
  Problem problem{};
  problem.device = ATTENTILE_DEVICE_CPU;
  problem.cpu_threads = 1;
  problem.batch = 1;
  if constexpr (std::is_same_v<Problem, IndexerProblem>) {
    problem.max_seqlen_k = -1;
    problem.fill = 1;
  }
  return problem;
}

template <class Problem, class Kind>
Status make_plan(Status (*Planners::*planner)(const Problem&, std::unique_ptr<Kind>&),
                 const Problem* given, attentile_plan** result) {
  ATTENTILE_TRY(clear_result(result));
  auto problem = default_problem<Problem>();
  ATTENTILE_TRY(read_versioned("problem", given, first_bytes(problem), problem));
  ATTENTILE_TRY(validate_problem(problem));
  std::unique_ptr<Kind> made;
  ATTENTILE_TRY(plan_on_backend(planner, problem, made));
  *result = new attentile_plan{{}, std::move(made)};
  return {};
}

// What both runs start with.
template <class Kind, class Tensors>
Status admit(const attentile_plan* plan, const char* maker, const Tensors* given,
             const Kind*& backend_plan, Tensors& tensors) {
  ATTENTILE_TRY(open_plan(plan, maker, backend_plan));
  ATTENTILE_TRY(read_versioned("tensors", given, first_bytes(tensors), tensors));
  return validate_tensors(backend_plan->problem(), tensors);
}

Status run_indexer(const attentile_plan* plan, const IndexerTensors* given, void* workspace,
                   size_t bytes, const Stream* stream) {
  const IndexerBackendPlan* indexer = nullptr;
  IndexerTensors tensors{};
  ATTENTILE_TRY(admit(plan, "attentile_indexer_plan", given, indexer, tensors));
  const size_t needed = indexer->workspace_bytes();
  const bool aligned = workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % 16 == 0;
  if (needed > 0 && (!aligned || bytes < needed)) {
    return invalid_argument("workspace is %zu bytes at %p; the plan needs %zu bytes, aligned to 16",
                            bytes, workspace, needed);
  }
  return indexer->run(tensors, workspace, stream != nullptr ? *stream : Stream{});
}

Status run_topk(const attentile_plan* plan, const TopkTensors* given, const Stream* stream) {
  const TopkBackendPlan* topk = nullptr;
  TopkTensors tensors{};
  ATTENTILE_TRY(admit(plan, "attentile_topk_plan", given, topk, tensors));
  return topk->run(tensors, stream != nullptr ? *stream : Stream{});
}

}  // namespace
}  // namespace attentile

using attentile::default_problem;
using attentile::Planners;
using attentile::report;
using attentile::write_versioned;

void attentile_indexer_problem_init(attentile_indexer_problem* problem, size_t struct_size) {
  write_versioned(default_problem<attentile_indexer_problem>(), problem, struct_size);
}

void attentile_indexer_tensors_init(attentile_indexer_tensors* tensors, size_t struct_size) {
  write_versioned({}, tensors, struct_size);
}

attentile_status attentile_indexer_plan(const attentile_indexer_problem* problem,
                                        attentile_plan** plan) {
  return report([&] { return attentile::make_plan(&Planners::indexer, problem, plan); });
}

size_t attentile_indexer_workspace_bytes(const attentile_plan* plan) {
  return attentile_attention_workspace_bytes(plan);
}

attentile_status attentile_indexer_run(const attentile_plan* plan,
                                       const attentile_indexer_tensors* tensors, void* workspace,
                                       size_t workspace_bytes, const attentile_stream* stream) {
  return report(
      [&] { return attentile::run_indexer(plan, tensors, workspace, workspace_bytes, stream); });
}

void attentile_topk_problem_init(attentile_topk_problem* problem, size_t struct_size) {
  write_versioned(default_problem<attentile_topk_problem>(), problem, struct_size);
}

void attentile_topk_tensors_init(attentile_topk_tensors* tensors, size_t struct_size) {
  write_versioned({}, tensors, struct_size);
}

attentile_status attentile_topk_plan(const attentile_topk_problem* problem, attentile_plan** plan) {
  return report([&] { return attentile::make_plan(&Planners::topk, problem, plan); });
}

attentile_status attentile_topk_run(const attentile_plan* plan,
                                    const attentile_topk_tensors* tensors,
                                    const attentile_stream* stream) {
  return report([&] { return attentile::run_topk(plan, tensors, stream); });
}
