// The C entry points of the operators that need no workspace.
#include <cstddef>

#include "api/backends.h"
#include "api/entry.h"
#include "attentile/attentile.h"
#include "core/append.h"
#include "core/merge.h"
#include "core/preparation.h"

namespace attentile {

template <>
constexpr size_t kFirstBytes<AppendProblem> = ATTENTILE_END_OF(AppendProblem, rotary_interleaved);
template <>
constexpr size_t kFirstBytes<AppendTensors> = ATTENTILE_END_OF(AppendTensors, error_flag);
template <>
constexpr size_t kFirstBytes<MergeProblem> = ATTENTILE_END_OF(MergeProblem, value_dim);
template <>
constexpr size_t kFirstBytes<MergeTensors> = ATTENTILE_END_OF(MergeTensors, lse);
template <>
constexpr size_t kFirstBytes<PrepareProblem> = ATTENTILE_END_OF(PrepareProblem, index_weight_scale);
template <>
constexpr size_t kFirstBytes<PrepareTensors> = ATTENTILE_END_OF(PrepareTensors, error_flag);
template <>
constexpr size_t kFirstBytes<WriteProblem> = ATTENTILE_END_OF(WriteProblem, rotary_tokens);
template <>
constexpr size_t kFirstBytes<WriteTensors> = ATTENTILE_END_OF(WriteTensors, error_flag);

template <>
void set_defaults(PrepareProblem& problem) {
  problem.index_weight_scale = 1;
  problem.norm_eps = 1e-6F;
}

template <>
void set_defaults(WriteProblem& problem) {
  problem.norm_eps = 1e-6F;
}

}  // namespace attentile

using attentile::Planners;
using attentile::report;
using attentile::write_versioned;

void attentile_append_kv_problem_init(attentile_append_kv_problem* problem, size_t struct_size) {
  attentile::init_problem(problem, struct_size);
}

void attentile_append_kv_tensors_init(attentile_append_kv_tensors* tensors, size_t struct_size) {
  write_versioned({}, tensors, struct_size);
}

attentile_status attentile_append_kv_plan(const attentile_append_kv_problem* problem,
                                          attentile_plan** plan) {
  return report([&] { return attentile::make_plan(&Planners::append_kv, problem, plan); });
}

attentile_status attentile_append_kv_run(const attentile_plan* plan,
                                         const attentile_append_kv_tensors* tensors,
                                         const attentile_stream* stream) {
  return report([&] {
    return attentile::run_plan<attentile::AppendPlan>(plan, "attentile_append_kv_plan", tensors,
                                                      stream);
  });
}

void attentile_merge_states_problem_init(attentile_merge_states_problem* problem,
                                         size_t struct_size) {
  attentile::init_problem(problem, struct_size);
}

void attentile_merge_states_tensors_init(attentile_merge_states_tensors* tensors,
                                         size_t struct_size) {
  write_versioned({}, tensors, struct_size);
}

attentile_status attentile_merge_states_plan(const attentile_merge_states_problem* problem,
                                             attentile_plan** plan) {
  return report([&] { return attentile::make_plan(&Planners::merge_states, problem, plan); });
}

attentile_status attentile_merge_states_run(const attentile_plan* plan,
                                            const attentile_merge_states_tensors* tensors,
                                            const attentile_stream* stream) {
  return report([&] {
    return attentile::run_plan<attentile::MergePlan>(plan, "attentile_merge_states_plan", tensors,
                                                     stream);
  });
}

void attentile_prepare_query_problem_init(attentile_prepare_query_problem* problem,
                                          size_t struct_size) {
  attentile::init_problem(problem, struct_size);
}

void attentile_prepare_query_tensors_init(attentile_prepare_query_tensors* tensors,
                                          size_t struct_size) {
  write_versioned({}, tensors, struct_size);
}

attentile_status attentile_prepare_query_plan(const attentile_prepare_query_problem* problem,
                                              attentile_plan** plan) {
  return report([&] { return attentile::make_plan(&Planners::prepare_query, problem, plan); });
}

attentile_status attentile_prepare_query_run(const attentile_plan* plan,
                                             const attentile_prepare_query_tensors* tensors,
                                             const attentile_stream* stream) {
  return report([&] {
    return attentile::run_plan<attentile::PreparePlan>(plan, "attentile_prepare_query_plan",
                                                       tensors, stream);
  });
}

void attentile_write_cache_problem_init(attentile_write_cache_problem* problem,
                                        size_t struct_size) {
  attentile::init_problem(problem, struct_size);
}

void attentile_write_cache_tensors_init(attentile_write_cache_tensors* tensors,
                                        size_t struct_size) {
  write_versioned({}, tensors, struct_size);
}

attentile_status attentile_write_cache_plan(const attentile_write_cache_problem* problem,
                                            attentile_plan** plan) {
  return report([&] { return attentile::make_plan(&Planners::write_cache, problem, plan); });
}

attentile_status attentile_write_cache_run(const attentile_plan* plan,
                                           const attentile_write_cache_tensors* tensors,
                                           const attentile_stream* stream) {
  return report([&] {
    return attentile::run_plan<attentile::WritePlan>(plan, "attentile_write_cache_plan", tensors,
                                                     stream);
  });
}
