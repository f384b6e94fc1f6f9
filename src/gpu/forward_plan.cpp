#include "gpu/forward_plan.h"

#include "ptx/driver.h"

namespace attentile::gpu {

ForwardPlan::ForwardPlan(const AttentionProblem& problem, const Choice<ForwardKernel>& choice,
                         int multiprocessors, int32_t skipped_queries)
    : problem_(problem),
      kernel_(*choice.kernel),
      multiprocessors_(multiprocessors),
      schedule_(problem, choice, multiprocessors, workspace_, skipped_queries),
      summary_(problem, workspace_),
      mask_tiles_(problem, choice, kernel_.shape.tile.columns, workspace_) {}

std::string ForwardPlan::describe() const {
  return describe_backend(problem_.backend) + " " +
         schedule_.describe(kernel_.name, kernel_.shape.tile) + " splits=1";
}

Status ForwardPlan::run(const AttentionTensors& tensors, void* workspace,
                        const Stream& stream) const {
  if (problem_.q_heads == 0) return {};
  ATTENTILE_TRY(check_forward_layouts(problem_, tensors));
  ptx::DeviceScope scope;
  ATTENTILE_TRY(scope.enter(problem_.device));

  ForwardParams params{};
  params.out = tensors.out;
  params.lse = tensors.lse;
  params.value_dim = narrow(problem_.value_dim);
  params.score = make_score(problem_, tensors);
  params.dropout = make_dropout(problem_, tensors);
  params.softmax_scale = SoftmaxScale::of(kernel_.shape.tile.general ? 1 : problem_.scale);

  ptx::Launch launch = base_launch(problem_, multiprocessors_, stream);
  const RowOutputs outputs{
      narrow(problem_.q_heads), {tensors.out, params.value_dim}, {}, tensors.lse};
  ATTENTILE_TRY(schedule_.prepare(launch, problem_, tensors, outputs, workspace, params.schedule));
  if (schedule_.blocks() == 0) return {};
  ATTENTILE_TRY(summary_.prepare(launch, problem_, tensors, workspace, params.mask_summary));
  params.custom_mask = make_custom_mask(problem_, tensors);
  ATTENTILE_TRY(mask_tiles_.prepare(launch, params.custom_mask, workspace, params.mask_tiles));
  ATTENTILE_TRY(map_inputs(tensors, params));
  launch.blocks = schedule_.blocks();
  return kernel_.launch(launch, params);
}

Status ForwardPlan::map_inputs(const AttentionTensors& tensors, ForwardParams& params) const {
  params.queries = {tensors.q, narrow(problem_.head_dim)};
  const int bytes = element_bytes(problem_.kv_dtype);
  params.cache = {.k = tensors.k,
                  .v = tensors.v,
                  .k_scale = tensors.k_scale,
                  .v_scale = tensors.v_scale,
                  .pages = make_page_table(problem_, tensors),
                  .k_row_bytes = bytes * narrow(problem_.head_dim),
                  .v_row_bytes = bytes * narrow(problem_.value_dim),
                  .is_fp8 = has_fp8_cache(problem_),
                  .error_flag = tensors.error_flag};
  if (!is_hopper(problem_.backend)) return {};
  const RowTiling& rows = params.schedule.tiling.rows;
  const TensorMapper queries(problem_, RowAxis::kQueries, rows.heads.value(), rows.tokens.value(),
                             tensors.q.data);
  ATTENTILE_TRY(queries.map(tensors.q, problem_.head_dim, params.q));
  if (kernel_.shape.gathers) return {};
  const TensorMapper keys(problem_, RowAxis::kKeys, 1, kernel_.shape.tile.columns, tensors.q.data);
  ATTENTILE_TRY(keys.map(tensors.k, problem_.head_dim, params.k));
  return keys.map(tensors.v, problem_.value_dim, params.v);
}

Status plan_forward(const AttentionProblem& problem, const ptx::DeviceInfo& device,
                    int32_t skipped_queries, std::unique_ptr<ForwardPlan>& plan) {
  const auto admit = [&](const ForwardKernel& kernel) {
    // The portable kernels have no TMA to lose by gathering.
    const bool must_gather = is_paged(problem) || has_fp8_cache(problem);
    if (kernel.shape.gathers != must_gather && (must_gather || is_hopper(problem.backend)))
      return false;
    if (has_fp8_cache(problem) && !kernel.shape.tile.general) return false;
    return is_allowed_by_pin(kernel.name);
  };
  Choice<ForwardKernel> choice{};
  ATTENTILE_TRY(choose_kernel(kernels_of(problem.backend).forward, admit, RowAxis::kQueries,
                              problem, device, choice));
  plan = std::make_unique<ForwardPlan>(problem, choice, device.multiprocessors, skipped_queries);
  return {};
}

}  // namespace attentile::gpu
