// The C entry points of the operators that need no workspace.
#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>

#include "api/backends.h"
#include "api/entry.h"
#include "attentile/attentile.h"
#include "core/append.h"
#include "core/merge.h"
#include "core/preparation.h"

namespace attentile {
namespace {

// The sizes of the first release's structs: no caller's are smaller.
constexpr size_t first_bytes(const AppendProblem& /*type*/) {
  return offsetof(AppendProblem, rotary_interleaved) + sizeof(int32_t);
}

constexpr size_t first_bytes(const AppendTensors& /*type*/) {
  return offsetof(AppendTensors, error_flag) + sizeof(void*);
}

constexpr size_t first_bytes(const MergeProblem& /*type*/) {
  return offsetof(MergeProblem, value_dim) + sizeof(int64_t);
}

constexpr size_t first_bytes(const MergeTensors& /*type*/) {
  return offsetof(MergeTensors, lse) + sizeof(attentile_output);
}

constexpr size_t first_bytes(const PrepareProblem& /*type*/) {
  return offsetof(PrepareProblem, index_weight_scale) + sizeof(double);
}

constexpr size_t first_bytes(const PrepareTensors& /*type*/) {
  return offsetof(PrepareTensors, error_flag) + sizeof(void*);
}

constexpr size_t first_bytes(const WriteProblem& /*type*/) {
  return offsetof(WriteProblem, rotary_tokens) + sizeof(int64_t);
}

constexpr size_t first_bytes(const WriteTensors& /*type*/) {
  return offsetof(WriteTensors, error_flag) + sizeof(void*);
}

template <class Problem>
Problem default_problem() {
  Problem problem{};
  problem.device = ATTENTILE_DEVICE_CPU;
  problem.cpu_threads = 1;
  if constexpr (std::is_same_v<Problem, PrepareProblem>) problem.index_weight_scale = 1;
  if constexpr (requires { problem.norm_eps; }) problem.norm_eps = 1e-6F;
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

template <class Kind, class Tensors>
Status run(const attentile_plan* plan, const char* maker, const Tensors* given,
           const Stream* stream) {
  const Kind* backend_plan = nullptr;
  ATTENTILE_TRY(open_plan(plan, maker, backend_plan));
  Tensors tensors{};
  ATTENTILE_TRY(read_versioned("tensors", given, first_bytes(tensors), tensors));
  ATTENTILE_TRY(validate_tensors(backend_plan->problem(), tensors));
  return backend_plan->run(tensors, stream != nullptr ? *stream : Stream{});
}

}  // namespace
}  // namespace attentile

using attentile::default_problem;
using attentile::Planners;
using attentile::report;
using attentile::write_versioned;

void attentile_append_kv_problem_init(attentile_append_kv_problem* problem, size_t struct_size) {
  write_versioned(default_problem<attentile_append_kv_problem>(), problem, struct_size);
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
    return attentile::run<attentile::AppendPlan>(plan, "attentile_append_kv_plan", tensors, stream);
  });
}

void attentile_merge_states_problem_init(attentile_merge_states_problem* problem,
                                         size_t struct_size) {
  write_versioned(default_problem<attentile_merge_states_problem>(), problem, struct_size);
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
    return attentile::run<attentile::MergePlan>(plan, "attentile_merge_states_plan", tensors,
                                                stream);
  });
}

void attentile_prepare_query_problem_init(attentile_prepare_query_problem* problem,
                                          size_t struct_size) {
  write_versioned(default_problem<attentile_prepare_query_problem>(), problem, struct_size);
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
    return attentile::run<attentile::PreparePlan>(plan, "attentile_prepare_query_plan", tensors,
                                                  stream);
  });
}

void attentile_write_cache_problem_init(attentile_write_cache_problem* problem,
                                        size_t struct_size) {
  write_versioned(default_problem<attentile_write_cache_problem>(), problem, struct_size);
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
    return attentile::run<attentile::WritePlan>(plan, "attentile_write_cache_plan", tensors,
                                                stream);
  });
}
