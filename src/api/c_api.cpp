// The C entry points of attention, and those that belong to no operator.
#include <cstddef>
#include <cstdint>
#include <cstdio>

#include "api/attention_structs.h"
#include "api/backends.h"
#include "api/entry.h"
#include "attentile/attentile.h"
#include "core/fp8.h"
#include "core/problem.h"
#include "core/validate.h"

namespace attentile {

template <>
constexpr size_t kFirstBytes<Fp8Method> = ATTENTILE_END_OF(Fp8Method, repair_tau);

namespace {

constexpr Fp8Method kDefaultMethod{.struct_size = sizeof(Fp8Method),
                                   .qk_dtype = ATTENTILE_DTYPE_INT8,
                                   .smooth_v = 1,
                                   .bit_exp = 0,
                                   .lazy_rescale = 0,
                                   .diagonal_first = 0,
                                   .repair_tau = -1};

Status validate_for_backward(AttentionProblem& problem) {
  ATTENTILE_TRY(validate_problem(problem));
  return validate_backward(problem);
}

Status make_fp8_plan(const AttentionProblem* given, const Fp8Method* method,
                     attentile_plan** result) {
  ATTENTILE_TRY(clear_result(result));
  Fp8Problem problem{{}, kDefaultMethod};
  ATTENTILE_TRY(read_problem<AttentionProblem>(given, problem));
  ATTENTILE_TRY(validate_problem(problem));
  if (method != nullptr) {
    ATTENTILE_TRY(read_versioned("method", method, problem.method));
  }
  ATTENTILE_TRY(validate_fp8(problem));
  return plan_on_backend(&Planners::fp8_attention, problem, result);
}

template <class Kind>
Status run_forward(const attentile_plan* plan, const char* maker, const AttentionTensors* given,
                   void* workspace, size_t workspace_bytes, const Stream* stream) {
  const Kind* forward = nullptr;
  AttentionTensors tensors{};
  ATTENTILE_TRY(admit(plan, maker, given, forward, tensors));
  ATTENTILE_TRY(validate_tensors(plan->problem, tensors));
  ATTENTILE_TRY(check_workspace(workspace, workspace_bytes, forward->workspace_bytes()));
  return forward->run(tensors, workspace, or_default(stream));
}

Status run_schedule(const attentile_plan* plan, const AttentionTensors* given, int32_t* schedule,
                    size_t bytes, const Stream* stream) {
  const AttentionPlan* forward = nullptr;
  AttentionTensors tensors{};
  ATTENTILE_TRY(admit(plan, "attentile_attention_plan", given, forward, tensors));
  ATTENTILE_TRY(validate_lengths(plan->problem, tensors));
  const size_t needed = attentile_attention_schedule_bytes(plan);
  if (needed == 0) return {};
  if (schedule == nullptr || reinterpret_cast<uintptr_t>(schedule) % 4 != 0 || bytes < needed) {
    return invalid_argument("schedule is %zu bytes at %p; the plan needs %zu bytes, aligned to 4",
                            bytes, static_cast<void*>(schedule), needed);
  }
  return forward->make_schedule(tensors, schedule, or_default(stream));
}

Status run_backward(const attentile_plan* plan, const AttentionTensors* given_tensors,
                    const AttentionGradients* given_gradients, void* workspace,
                    size_t workspace_bytes, const Stream* stream) {
  const BackwardPlan* backward = nullptr;
  AttentionTensors tensors{};
  ATTENTILE_TRY(admit(plan, "attentile_attention_backward_plan", given_tensors, backward, tensors));
  ATTENTILE_TRY(validate_tensors(plan->problem, tensors));
  AttentionGradients gradients{};
  ATTENTILE_TRY(read_versioned("gradients", given_gradients, gradients));
  ATTENTILE_TRY(validate_gradients(plan->problem, tensors, gradients));
  ATTENTILE_TRY(check_workspace(workspace, workspace_bytes, backward->workspace_bytes()));
  return backward->run(tensors, gradients, workspace, or_default(stream));
}

}  // namespace
}  // namespace attentile

using attentile::report;
using attentile::Status;

const char* attentile_version() { return ATTENTILE_VERSION; }

const char* attentile_built_backends() { return attentile::built_backend_names(); }

const char* attentile_built_architectures() { return attentile::built_architecture_names(); }

const char* attentile_last_error() { return attentile::last_failure.message(); }

attentile_status attentile_check_error_flag(uint32_t flag) {
  return report([&] { return attentile::check_error_bits(flag); });
}

void attentile_attention_problem_init(attentile_attention_problem* problem, size_t struct_size) {
  attentile::init_problem(problem, struct_size);
}

void attentile_attention_tensors_init(attentile_attention_tensors* tensors, size_t struct_size) {
  attentile::write_versioned({}, tensors, struct_size);
}

void attentile_attention_gradients_init(attentile_attention_gradients* gradients,
                                        size_t struct_size) {
  attentile::write_versioned({}, gradients, struct_size);
}

attentile_status attentile_attention_plan(const attentile_attention_problem* problem,
                                          attentile_plan** plan) {
  return report(
      [&] { return attentile::make_plan(&attentile::Planners::attention, problem, plan); });
}

size_t attentile_attention_workspace_bytes(const attentile_plan* plan) {
  return plan != nullptr ? plan->backend_plan->workspace_bytes() : 0;
}

attentile_status attentile_attention_run(const attentile_plan* plan,
                                         const attentile_attention_tensors* tensors,
                                         void* workspace, size_t workspace_bytes,
                                         const attentile_stream* stream) {
  return report([&] {
    return attentile::run_forward<attentile::AttentionPlan>(
        plan, "attentile_attention_plan", tensors, workspace, workspace_bytes, stream);
  });
}

size_t attentile_attention_schedule_bytes(const attentile_plan* plan) {
  return plan != nullptr ? plan->problem.batch * sizeof(int32_t) : 0;
}

attentile_status attentile_attention_schedule_run(const attentile_plan* plan,
                                                  const attentile_attention_tensors* tensors,
                                                  int32_t* schedule, size_t schedule_bytes,
                                                  const attentile_stream* stream) {
  return report(
      [&] { return attentile::run_schedule(plan, tensors, schedule, schedule_bytes, stream); });
}

attentile_status attentile_attention_backward_plan(const attentile_attention_problem* problem,
                                                   attentile_plan** plan) {
  return report([&] {
    return attentile::make_plan(&attentile::Planners::backward, problem, plan,
                                attentile::validate_for_backward);
  });
}

size_t attentile_attention_backward_workspace_bytes(const attentile_plan* plan) {
  return attentile_attention_workspace_bytes(plan);
}

attentile_status attentile_attention_backward_run(const attentile_plan* plan,
                                                  const attentile_attention_tensors* tensors,
                                                  const attentile_attention_gradients* gradients,
                                                  void* workspace, size_t workspace_bytes,
                                                  const attentile_stream* stream) {
  return report([&] {
    return attentile::run_backward(plan, tensors, gradients, workspace, workspace_bytes, stream);
  });
}

void attentile_fp8_method_init(attentile_fp8_method* method, size_t struct_size) {
  attentile::write_versioned(attentile::kDefaultMethod, method, struct_size);
}

attentile_status attentile_fp8_attention_plan(const attentile_attention_problem* problem,
                                              const attentile_fp8_method* method,
                                              attentile_plan** plan) {
  return report([&] { return attentile::make_fp8_plan(problem, method, plan); });
}

size_t attentile_fp8_attention_workspace_bytes(const attentile_plan* plan) {
  return attentile_attention_workspace_bytes(plan);
}

attentile_status attentile_fp8_attention_run(const attentile_plan* plan,
                                             const attentile_attention_tensors* tensors,
                                             void* workspace, size_t workspace_bytes,
                                             const attentile_stream* stream) {
  return report([&] {
    return attentile::run_forward<attentile::Fp8Plan>(plan, "attentile_fp8_attention_plan", tensors,
                                                      workspace, workspace_bytes, stream);
  });
}

attentile_status attentile_select_backend(attentile_backend requested, int32_t device,
                                          attentile_backend* selected) {
  return report([&]() -> Status {
    if (selected == nullptr) return attentile::invalid_argument("selected is null");
    const attentile::Backend* backend = nullptr;
    ATTENTILE_TRY(attentile::select_backend(requested, device, backend));
    *selected = backend->id;
    return {};
  });
}

size_t attentile_plan_describe(const attentile_plan* plan, char* text, size_t size) {
  size_t length = 0;
  report([&] {
    const std::string description = plan != nullptr ? plan->backend_plan->describe() : "";
    if (text != nullptr) std::snprintf(text, size, "%s", description.c_str());
    length = description.size();
    return Status();
  });
  return length;
}

void attentile_plan_destroy(attentile_plan* plan) { delete plan; }
