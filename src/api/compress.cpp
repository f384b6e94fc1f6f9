// The C entry points of V4's compressor.
#include "core/compress.h"

#include <cstddef>

#include "api/backends.h"
#include "api/entry.h"
#include "attentile/v4_compress.h"

namespace attentile {

template <>
constexpr size_t kFirstBytes<CompressProblem> =
    ATTENTILE_END_OF(CompressProblem, pages_per_sequence);
template <>
constexpr size_t kFirstBytes<CompressTensors> = ATTENTILE_END_OF(CompressTensors, error_flag);
template <>
constexpr size_t kFirstBytes<CompressGradients> =
    ATTENTILE_END_OF(CompressGradients, d_norm_weight);

template <>
void set_defaults(CompressProblem& problem) {
  problem.norm_eps = 1e-6F;
  problem.format = ATTENTILE_WRITE_V4_PLAIN;
}

namespace {

Status run_backward(const attentile_plan* plan, const CompressTensors* given_tensors,
                    const CompressGradients* given_gradients, void* workspace, size_t bytes,
                    const Stream* stream) {
  const CompressBackwardPlan* backward = nullptr;
  CompressTensors tensors{};
  CompressGradients gradients{};
  ATTENTILE_TRY(
      admit(plan, "attentile_v4_compress_backward_plan", given_tensors, backward, tensors));
  ATTENTILE_TRY(read_versioned("gradients", given_gradients, gradients));
  ATTENTILE_TRY(validate_backward_tensors(backward->problem(), tensors, gradients));
  ATTENTILE_TRY(check_workspace(workspace, bytes, backward->workspace_bytes()));
  return backward->run(tensors, gradients, workspace, or_default(stream));
}

}  // namespace
}  // namespace attentile

using attentile::Planners;
using attentile::report;
using attentile::write_versioned;

void attentile_v4_compress_problem_init(attentile_v4_compress_problem* problem,
                                        size_t struct_size) {
  attentile::init_problem(problem, struct_size);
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
  return report([&] { return attentile::make_plan(&Planners::compress, problem, plan); });
}

attentile_status attentile_v4_compress_run(const attentile_plan* plan,
                                           const attentile_v4_compress_tensors* tensors,
                                           const attentile_stream* stream) {
  return report([&] {
    return attentile::run_plan<attentile::CompressPlan>(plan, "attentile_v4_compress_plan", tensors,
                                                        stream);
  });
}

attentile_status attentile_v4_compress_backward_plan(const attentile_v4_compress_problem* problem,
                                                     attentile_plan** plan) {
  return report([&] {
    return attentile::make_plan(&Planners::compress_backward, problem, plan,
                                attentile::validate_backward_problem);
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
