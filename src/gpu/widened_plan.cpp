#include "gpu/widened_plan.h"

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include "gpu/plan_parts.h"
#include "portable/convert.h"
#include "ptx/driver.h"

namespace attentile::gpu {
namespace {

// Without V's scale, an output is at most 448, which FP16 holds too. MLA's scores need that scale.
bool defers_v_scale(const AttentionProblem& problem) {
  return has_fp8_cache(problem) && has_fp8_output(problem) && !has_latent_queries(problem);
}

class WidenedPlan final : public AttentionPlan {
 public:
  WidenedPlan(const AttentionProblem& problem, int multiprocessors,
              std::unique_ptr<AttentionPlan> inner)
      : problem_(problem), multiprocessors_(multiprocessors), inner_(std::move(inner)) {
    const auto row_bytes = static_cast<size_t>(2 * slabs() * problem.q_tokens * problem.q_heads);
    workspace_.add(inner_->workspace_bytes());
    if (has_fp8_queries(problem)) queries_ = workspace_.add(row_bytes * problem.head_dim);
    if (has_fp8_output(problem)) output_ = workspace_.add(row_bytes * problem.value_dim);
    if (has_q_scale()) scales_ = workspace_.add(problem.batch * problem.k_heads * sizeof(float));
  }

  size_t workspace_bytes() const override { return workspace_.bytes(); }

  std::string describe() const override {
    return inner_->describe() + (has_fp8_queries(problem_) ? " q=widened" : "") +
           (has_fp8_output(problem_) ? " out=narrowed" : "");
  }

  Status run(const AttentionTensors& tensors, void* workspace,
             const Stream& stream) const override {
    if (problem_.q_heads == 0) return {};
    ATTENTILE_TRY(check_forward_layouts(problem_, tensors));
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem_.device));
    const ptx::Launch launch = base_launch(problem_, multiprocessors_, stream);

    AttentionTensors wide = tensors;
    if (has_fp8_queries(problem_)) {
      const attentile_output q = dense_rows(workspace, queries_, problem_.head_dim);
      float* const products = has_q_scale() ? part_of<float>(workspace, scales_) : nullptr;
      ATTENTILE_TRY(
          portable::launch_widening(launch, {conversion(tensors.q, q, problem_.head_dim),
                                             tensors.q_scale, tensors.k_scale, products}));
      wide.q = {q.data, q.strides};
      if (has_q_scale()) wide.k_scale = {products, {problem_.k_heads, 0, 1}};
    }
    if (!has_fp8_output(problem_)) return inner_->run(wide, workspace, stream);

    attentile_input owed_scale{};
    if (defers_v_scale(problem_)) std::swap(owed_scale, wide.v_scale);
    wide.out = dense_rows(workspace, output_, problem_.value_dim);
    ATTENTILE_TRY(inner_->run(wide, workspace, stream));
    return portable::launch_narrowing(
        launch, {conversion({wide.out.data, wide.out.strides}, tensors.out, problem_.value_dim),
                 owed_scale, tensors.out_scale, tensors.cu_seqlens_q});
  }

  Status make_schedule(const AttentionTensors& tensors, int32_t* schedule,
                       const Stream& stream) const override {
    return inner_->make_schedule(tensors, schedule, stream);
  }

 private:
  bool has_q_scale() const { return has_input(problem_, ATTENTILE_INPUT_Q_SCALE); }
  int64_t slabs() const { return packed_q(problem_) ? 1 : problem_.batch; }

  attentile_output dense_rows(void* workspace, size_t offset, int64_t columns) const {
    const int64_t token = problem_.q_heads * columns;
    return {part_of<std::byte>(workspace, offset),
            {packed_q(problem_) ? token : problem_.q_tokens * token, token, columns}};
  }

  portable::Conversion conversion(const attentile_input& source, const attentile_output& target,
                                  int64_t columns) const {
    return {.source = source,
            .target = target,
            .wide_dtype = widened_problem(problem_).dtype,
            .slabs = slabs(),
            .tokens = problem_.q_tokens,
            .heads = problem_.q_heads,
            .columns = columns,
            .batch = narrow(problem_.batch),
            .k_heads = narrow(problem_.k_heads)};
  }

  AttentionProblem problem_;
  int multiprocessors_;
  std::unique_ptr<AttentionPlan> inner_;
  WorkspaceLayout workspace_;
  size_t queries_ = 0;
  size_t output_ = 0;
  size_t scales_ = 0;
};

}  // namespace

AttentionProblem widened_problem(AttentionProblem problem) {
  if (defers_v_scale(problem)) problem.optional_inputs &= ~ATTENTILE_INPUT_V_SCALE;
  if (has_fp8_queries(problem)) {
    // The output is rounded twice, so the first rounding had better be fine.
    problem.dtype = has_fp8_output(problem) ? ATTENTILE_DTYPE_FP16 : problem.out_dtype;
  }
  problem.out_dtype = problem.dtype;
  if (has_input(problem, ATTENTILE_INPUT_Q_SCALE))
    problem.optional_inputs |= ATTENTILE_INPUT_K_SCALE;
  problem.optional_inputs &= ~(ATTENTILE_INPUT_Q_SCALE | ATTENTILE_INPUT_OUT_SCALE);
  return problem;
}

std::unique_ptr<AttentionPlan> widened_plan(const AttentionProblem& problem, int multiprocessors,
                                            std::unique_ptr<AttentionPlan> inner) {
  return std::make_unique<WidenedPlan>(problem, multiprocessors, std::move(inner));
}

}  // namespace attentile::gpu
