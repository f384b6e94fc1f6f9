// What every C entry point does: versioned structs in, status codes out.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <memory>
#include <type_traits>
#include <utility>

#include "api/backends.h"
#include "attentile/attentile.h"
#include "core/problem.h"
#include "core/status.h"
#include "core/validate.h"

struct attentile_plan {
  attentile::AttentionProblem problem;  // zero in the plans of other operators
  std::unique_ptr<attentile::BackendPlan> backend_plan;
};

#define ATTENTILE_END_OF(Struct, field) (offsetof(Struct, field) + sizeof(decltype(Struct::field)))

namespace attentile {

// A struct's size in its first release: no caller's is smaller. Each operator's file gives its own.
template <class Struct>
constexpr size_t kFirstBytes = 0;

// Specialised for the problems that have defaults of their own.
template <class Problem>
void set_defaults(Problem& /*problem*/) {}

template <class Problem>
Problem default_problem() {
  Problem problem{};
  problem.device = ATTENTILE_DEVICE_CPU;
  problem.cpu_threads = 1;
  set_defaults(problem);
  return problem;
}

inline thread_local Status last_failure;

template <class Call>
attentile_status report(const Call& call) noexcept {
  try {
    const Status status = call();
    if (!status.ok()) last_failure = status;
    return status.code();
  } catch (const std::exception& error) {
    last_failure = runtime_error("%s", error.what());
    return last_failure.code();
  }
}

template <class Struct>
void write_versioned(Struct defaults, Struct* destination, size_t size) {
  if (destination == nullptr) return;
  defaults.struct_size = size;
  std::memset(destination, 0, size);
  std::memcpy(destination, &defaults, std::min(size, sizeof(Struct)));
}

template <class Problem>
void init_problem(Problem* problem, size_t size) {
  write_versioned(default_problem<Problem>(), problem, size);
}

// Fields that an older caller lacks keep the defaults in `destination`.
template <class Struct>
Status read_versioned(const char* name, const Struct* source, Struct& destination) {
  static_assert(kFirstBytes<Struct> > 0);
  if (source == nullptr) return invalid_argument("%s is null", name);
  if (source->struct_size < kFirstBytes<Struct> || source->struct_size > sizeof(Struct)) {
    return invalid_argument(
        "%s.struct_size is %zu; this release takes %zu to %zu. Fill the struct through its init "
        "function, and use a library as new as the header",
        name, source->struct_size, kFirstBytes<Struct>, sizeof(Struct));
  }
  std::memcpy(&destination, source, source->struct_size);
  return {};
}

template <class Problem>
Status read_problem(const Problem* given, Problem& problem) {
  problem = default_problem<Problem>();
  return read_versioned("problem", given, problem);
}

inline Status clear_result(attentile_plan** result) {
  if (result == nullptr) return invalid_argument("plan is null; it must point to a variable");
  *result = nullptr;
  return {};
}

template <class Problem, class Kind>
using PlannerOf = Status (*Planners::*)(const Problem&, std::unique_ptr<Kind>&);

// Hands a validated problem to the back end that it selects, and records that choice in it.
template <class Problem, class Kind>
Status plan_on_backend(PlannerOf<Problem, Kind> planner, Problem& problem,
                       attentile_plan** result) {
  const Backend* backend = nullptr;
  ATTENTILE_TRY(select_backend(problem.backend, problem.device, backend));
  problem.backend = backend->id;
  std::unique_ptr<Kind> made;
  ATTENTILE_TRY((backend->planners->*planner)(problem, made));
  *result = new attentile_plan{{}, std::move(made)};
  if constexpr (std::is_base_of_v<AttentionProblem, Problem>) {
    (*result)->problem = static_cast<const AttentionProblem&>(problem);
  }
  return {};
}

template <class Problem, class Kind>
Status make_plan(PlannerOf<Problem, Kind> planner, const Problem* given, attentile_plan** result,
                 Status (*validate)(Problem&) = validate_problem) {
  ATTENTILE_TRY(clear_result(result));
  Problem problem{};
  ATTENTILE_TRY(read_problem(given, problem));
  ATTENTILE_TRY(validate(problem));
  return plan_on_backend(planner, problem, result);
}

// `maker` is the function that makes plans of this kind.
template <class Kind>
Status open_plan(const attentile_plan* plan, const char* maker, const Kind*& backend_plan) {
  if (plan == nullptr) return invalid_argument("plan is null");
  backend_plan = dynamic_cast<const Kind*>(plan->backend_plan.get());
  if (backend_plan != nullptr) return {};
  return invalid_argument("plan is of another kind; this run takes one from %s", maker);
}

// What every run starts with.
template <class Kind, class Tensors>
Status admit(const attentile_plan* plan, const char* maker, const Tensors* given,
             const Kind*& backend_plan, Tensors& tensors) {
  ATTENTILE_TRY(open_plan(plan, maker, backend_plan));
  return read_versioned("tensors", given, tensors);
}

inline Status check_workspace(const void* workspace, size_t bytes, size_t needed) {
  const bool aligned = workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % 16 == 0;
  if (needed == 0 || (aligned && bytes >= needed)) return {};
  return invalid_argument("workspace is %zu bytes at %p; the plan needs %zu bytes, aligned to 16",
                          bytes, workspace, needed);
}

inline Stream or_default(const Stream* stream) { return stream != nullptr ? *stream : Stream{}; }

template <class Kind, class Tensors>
Status run_plan(const attentile_plan* plan, const char* maker, const Tensors* given,
                const Stream* stream) {
  const Kind* own = nullptr;
  Tensors tensors{};
  ATTENTILE_TRY(admit(plan, maker, given, own, tensors));
  ATTENTILE_TRY(validate_tensors(own->problem(), tensors));
  return own->run(tensors, or_default(stream));
}

template <class Kind, class Tensors>
Status run_plan(const attentile_plan* plan, const char* maker, const Tensors* given,
                void* workspace, size_t bytes, const Stream* stream) {
  const Kind* own = nullptr;
  Tensors tensors{};
  ATTENTILE_TRY(admit(plan, maker, given, own, tensors));
  ATTENTILE_TRY(validate_tensors(own->problem(), tensors));
  ATTENTILE_TRY(check_workspace(workspace, bytes, own->workspace_bytes()));
  return own->run(tensors, workspace, or_default(stream));
}

}  // namespace attentile
