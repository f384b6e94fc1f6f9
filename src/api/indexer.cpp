// The C entry points of the indexer and of top-k.
#include "attentile/indexer.h"

#include <cstddef>

#include "api/backends.h"
#include "api/entry.h"
#include "core/indexer.h"
#include "core/topk.h"

namespace attentile {

template <>
constexpr size_t kFirstBytes<IndexerProblem> = ATTENTILE_END_OF(IndexerProblem, slots);
template <>
constexpr size_t kFirstBytes<IndexerTensors> = ATTENTILE_END_OF(IndexerTensors, error_flag);
template <>
constexpr size_t kFirstBytes<TopkProblem> = ATTENTILE_END_OF(TopkProblem, page_size);
template <>
constexpr size_t kFirstBytes<TopkTensors> = ATTENTILE_END_OF(TopkTensors, error_flag);

template <>
void set_defaults(IndexerProblem& problem) {
  problem.batch = 1;
  problem.max_seqlen_k = -1;
  problem.fill = 1;
}

template <>
void set_defaults(TopkProblem& problem) {
  problem.batch = 1;
}

}  // namespace attentile

using attentile::Planners;
using attentile::report;
using attentile::write_versioned;

void attentile_indexer_problem_init(attentile_indexer_problem* problem, size_t struct_size) {
  attentile::init_problem(problem, struct_size);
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
  return report([&] {
    return attentile::run_plan<attentile::IndexerBackendPlan>(
        plan, "attentile_indexer_plan", tensors, workspace, workspace_bytes, stream);
  });
}

void attentile_topk_problem_init(attentile_topk_problem* problem, size_t struct_size) {
  attentile::init_problem(problem, struct_size);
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
  return report([&] {
    return attentile::run_plan<attentile::TopkBackendPlan>(plan, "attentile_topk_plan", tensors,
                                                           stream);
  });
}
