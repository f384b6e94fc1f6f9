// The C entry points of V4's compressor.
#include "core/compress.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>

#include "api/backends.h"
#include "api/entry.h"
#include "attentile/v4_compress.h"

namespace attentile {
namespace {

// The sizes of the first release's structs: no caller's are smaller.
constexpr size_t kFirstProblemBytes =
    offsetof(CompressProblem, pages_per_sequence) + sizeof(int64_t);
constexpr size_t kFirstTensorsBytes = offsetof(CompressTensors, error_flag) + sizeof(void*);
constexpr size_t kFirstGradientsBytes = offsetof(CompressGradients, d_norm_weight) + sizeof(void*);

CompressProblem default_problem() {
  CompressProblem problem{};
  problem.device = ATTENTILE_DEVICE_CPU;
  problem.cpu_threads = 1;
  problem.norm_eps = 1e-6F;
  problem.format = ATTENTILE_WRITE_V4_PLAIN;
  return problem;
}

template <class Kind>
Status make_plan(Status (*Planners::*planner)(const CompressProblem&, std::unique_ptr<Kind>&),
                 Status (*validate)(CompressProblem&), const CompressProblem* given,
                 attentile_plan** result) {
  ATTENTILE_TRY(clear_result(result));
  CompressProblem problem = default_problem();
  ATTENTILE_TRY(read_versioned("problem", given, kFirstProblemBytes, problem));
  ATTENTILE_TRY(validate(problem));
  std::unique_ptr<Kind> made;
  ATTENTILE_TRY(plan_on_backend(planner, problem, made));
  *result = new attentile_plan{{}, std::move(made)};
  return {};
}

Status run(const attentile_plan* plan, const CompressTensors* given, const Stream* stream) {
  const CompressPlan* forward = nullptr;
  ATTENTILE_TRY(open_plan(plan, "attentile_v4_compress_plan", forward));
  CompressTensors tensors{};
  ATTENTILE_TRY(read_versioned("tensors", given, kFirstTensorsBytes, tensors));
  ATTENTILE_TRY(validate_tensors(forward->problem(), tensors));
  return forward->run(tensors, stream != nullptr ? *stream : Stream{});
}

Status run_backward(const attentile_plan* plan, const CompressTensors* given_tensors,
                    const CompressGradients* given_gradients, void* workspace, size_t bytes,
                    const Stream* stream) {
  const CompressBackwardPlan* backward = nullptr;
  ATTENTILE_TRY(open_plan(plan, "attentile_v4_compress_backward_plan", backward));
  CompressTensors tensors{};
  CompressGradients gradients{};
  ATTENTILE_TRY(read_versioned("tensors", given_tensors, kFirstTensorsBytes, tensors));
  ATTENTILE_TRY(read_versioned("gradients", given_gradients, kFirstGradientsBytes, gradients));
  ATTENTILE_TRY(validate_backward_tensors(backward->problem(), tensors, gradients));
  const size_t needed = backward->workspace_bytes();
  const bool aligned = workspace != nullptr && reinterpret_cast<uintptr_t>(workspace) % 16 == 0;
  if (needed > 0 && (!aligned || bytes < needed)) {
    return invalid_argument("workspace is %zu bytes at %p; the plan needs %zu bytes, aligned to 16",
                            bytes, workspace, needed);
  }
  return backward->run(tensors, gradients, workspace, stream != nullptr ? *stream : Stream{});
}

}  // namespace
}  // namespace attentile

using attentile::Planners;
using attentile::report;
using attentile::write_versioned;

void attentile_v4_compress_problem_init(attentile_v4_compress_problem* problem,
                                        size_t struct_size) {
  write_versioned(attentile::default_problem(), problem, struct_size);
}

void attentile_v4_compress_tensors_init(attentile_v4_compress_tensors* tensors,
                                        size_t struct_size) {
  write_versioned({}, tensors, struct_size);
}

void attentile_v4_compress_gradients_init(attentile_v4_compress_gradients* gradients,
                                          size_t struct_size) {
  write_versioned({}, gradients, struct_size);
}

attentile_status attentile_v4_compress_plan(const attentile_v4_compress_problem* problem,
                                            attentile_plan** plan) {
  return report([&] {
    return attentile::make_plan(&Planners::compress, attentile::validate_problem, problem, plan);
  });
}

attentile_status attentile_v4_compress_run(const attentile_plan* plan,
                                           const attentile_v4_compress_tensors* tensors,
                                           const attentile_stream* stream) {
  return report([&] { return attentile::run(plan, tensors, stream); });
}

attentile_status attentile_v4_compress_backward_plan(const attentile_v4_compress_problem* problem,
                                                     attentile_plan** plan) {
  return report([&] {
    return attentile::make_plan(&Planners::compress_backward, attentile::validate_backward_problem,
                                problem, plan);
  });
}

size_t attentile_v4_compress_backward_workspace_bytes(const attentile_plan* plan) {
  return attentile_attention_workspace_bytes(plan);
}

attentile_status attentile_v4_compress_backward_run(
    const attentile_plan* plan, const attentile_v4_compress_tensors* tensors,
    const attentile_v4_compress_gradients* gradients, void* workspace, size_t workspace_bytes,
    const attentile_stream* stream) {
  return report([&] {
    return attentile::run_backward(plan, tensors, gradients, workspace, workspace_bytes, stream);
  });
}
