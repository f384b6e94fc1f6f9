// The backward pass's plan: which kernels make the gradients, and the launches of one run.
//
// Separate kernels for dQ and for dK and dV take seven products, but each writes its result once,
// so they are deterministic and need no FP32 copy. One fused kernel takes five, and adds dQ into
// FP32 sums in memory. That pays only where a query sees enough keys to outweigh clearing and
// converting the sums. Head sizes over 256 have a plain kernel of their own.
//
// Where the keys are too few to fill the card with tiles, each part of a GQA group gets a dK and a
// dV of its own, as if it had its own key head, and those are added up afterwards.
#include <cinttypes>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "gpu/backward_params.h"
#include "gpu/backward_support.h"
#include "gpu/plan_parts.h"
#include "gpu/planners.h"
#include "gpu/tile_choice.h"
#include "gpu/wide_backward.h"
#include "portable/pooling.h"
#include "ptx/driver.h"

namespace attentile::gpu {
namespace {

using Choices = std::vector<Choice<BackwardKernel>>;

bool is_wide(const AttentionProblem& problem) {
  return greater(problem.head_dim, problem.value_dim) > kMaxBackwardDim;
}

Status check_layouts(const AttentionTensors& tensors, const AttentionGradients& gradients) {
  ATTENTILE_TRY(check_layout("q", tensors.q));
  ATTENTILE_TRY(check_layout("k", tensors.k));
  ATTENTILE_TRY(check_layout("v", tensors.v));
  ATTENTILE_TRY(check_layout("out", tensors.out));
  ATTENTILE_TRY(check_layout("d_out", gradients.d_out));
  ATTENTILE_TRY(check_layout("d_q", gradients.d_q));
  ATTENTILE_TRY(check_layout("d_k", gradients.d_k));
  return check_layout("d_v", gradients.d_v);
}

// How many tiles of keys it takes to keep a multiprocessor busy; 0 where parts do not pay.
double wanted_waves(const AttentionProblem& problem) {
  constexpr int64_t kFewRows = 1024;  // take less time than adding parts up
  if (has_compressed_keys(problem)) return 6;
  if (has_custom_mask(problem) ||
      problem.max_seqlen_q * (problem.q_heads / problem.k_heads) < kFewRows) {
    return 0;
  }
  return problem.causal != 0 && problem.window_left < 0 ? 1.5 : 0.75;
}

int32_t choose_parts(const AttentionProblem& problem, int multiprocessors) {
  constexpr int64_t kTileKeys = 128;
  const int64_t group = problem.q_heads / problem.k_heads;
  const int64_t tiles = problem.k_heads * (packed_k(problem) ? 1 : problem.batch) *
                        ceil_div(problem.k_tokens, kTileKeys);
  if (tiles == 0) return 1;
  const auto wanted = static_cast<int64_t>(wanted_waves(problem) * multiprocessors);
  int32_t parts = 1;
  while (parts < group && (group % parts != 0 || tiles * parts < wanted)) ++parts;
  return parts;
}

// As the kernels whose rows are keys see it.
AttentionProblem in_parts(AttentionProblem problem, Makes makes, int32_t parts) {
  if (makes != Makes::kQueries) problem.k_heads *= parts;
  return problem;
}

class WideBackwardPlan final : public BackwardPlan {
 public:
  WideBackwardPlan(const AttentionProblem& problem, int multiprocessors)
      : problem_(problem), multiprocessors_(multiprocessors), rows_(backward_rows_shape(problem)) {}

  size_t workspace_bytes() const override { return rows_.count * sizeof(RowStatistics); }

  std::string describe() const override {
    return describe_backend(problem_.backend) + " kernel=wide_backward";
  }

  Status run(const AttentionTensors& tensors, const AttentionGradients& gradients, void* workspace,
             const Stream& stream) const override {
    ATTENTILE_TRY(check_layouts(tensors, gradients));
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem_.device));
    BackwardCall call{problem_, tensors, gradients, rows_};
    call.rows.statistics = static_cast<RowStatistics*>(workspace);
    const ptx::Launch launch = base_launch(problem_, multiprocessors_, stream);
    ATTENTILE_TRY(launch_wide_gradients(launch, call));
    return launch_optional_gradients(launch, call);
  }

 private:
  AttentionProblem problem_;
  int multiprocessors_;
  BackwardRows rows_;
};

class TiledBackwardPlan final : public BackwardPlan {
 public:
  TiledBackwardPlan(const AttentionProblem& problem, const Choices& choices, int multiprocessors)
      : problem_(problem),
        multiprocessors_(multiprocessors),
        parts_(choose_parts(problem, multiprocessors)),
        rows_(backward_rows_shape(problem)),
        summary_(problem, workspace_) {
    for (const auto& choice : choices) {
      const BackwardShape& shape = choice.kernel->shape;
      passes_.push_back({choice.kernel, SchedulePlan(problem, choice, multiprocessors, workspace_),
                         MaskTilesPlan(problem, choice, shape.tile.columns, workspace_)});
      if (shape.makes == Makes::kAll) rows_.sum_columns = shape.tile.head_dim;
    }
    if (is_hopper(problem.backend)) rows_.sums_order = SumsOrder::kByMatrices;
    statistics_offset_ = workspace_.add(rows_.count * sizeof(RowStatistics));
    const int64_t part_rows =
        parts_ > 1 ? key_slabs() * problem.k_tokens * problem.k_heads * parts_ : 0;
    key_parts_offset_ = workspace_.add(part_rows * problem.head_dim * sizeof(uint16_t));
    value_parts_offset_ = workspace_.add(part_rows * problem.value_dim * sizeof(uint16_t));
    // Atomic adds are quickest on whole lines of L2.
    if (is_fused())
      sums_offset_ = workspace_.add(rows_.count * rows_.sum_columns * sizeof(float) + kLineBytes);
  }

  size_t workspace_bytes() const override { return workspace_.bytes(); }

  std::string describe() const override {
    std::string text = describe_backend(problem_.backend);
    for (const Pass& pass : passes_) {
      text.append(" ").append(pass.schedule.describe(pass.kernel->name, pass.kernel->shape.tile));
    }
    return text;
  }

  Status run(const AttentionTensors& tensors, const AttentionGradients& gradients, void* workspace,
             const Stream& stream) const override {
    ATTENTILE_TRY(check_layouts(tensors, gradients));
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem_.device));

    AttentionGradients written = gradients;
    if (parts_ > 1) {
      written.d_k = part_rows(workspace, key_parts_offset_, problem_.head_dim);
      written.d_v = part_rows(workspace, value_parts_offset_, problem_.value_dim);
    }
    BackwardCall call{problem_, tensors, written, rows_};
    call.rows.statistics = part_of<RowStatistics>(workspace, statistics_offset_);
    if (is_fused()) {
      const size_t misalignment =
          (reinterpret_cast<uintptr_t>(workspace) + sums_offset_) % kLineBytes;
      call.rows.d_q_sums = part_of<float>(workspace, sums_offset_ + kLineBytes - misalignment);
    }
    BackwardParams params{};
    params.queries = call.rows;
    params.group = narrow(problem_.q_heads / problem_.k_heads) / parts_;
    params.parts = Divisor(parts_);
    params.score = make_score(problem_, tensors);
    params.dropout = make_dropout(problem_, tensors);
    params.custom_mask = make_custom_mask(problem_, tensors);
    const int32_t head_dim = narrow(problem_.head_dim);
    const int32_t value_dim = narrow(problem_.value_dim);
    params.query_inputs = {{tensors.q, head_dim}, {gradients.d_out, value_dim}};
    params.key_inputs = {{tensors.k, head_dim}, {tensors.v, value_dim}};
    params.lse = tensors.lse;
    params.d_lse = gradients.d_lse;

    const ptx::Launch launch = base_launch(problem_, multiprocessors_, stream);
    // The sinks' gradient also reads the statistics of unused rows, which no tile has.
    if (!finds_statistics(passes_[0]) ||
        (gradients.d_sinks != nullptr && has_query_lengths(problem_))) {
      ATTENTILE_TRY(launch_row_statistics(launch, call));
    }
    ATTENTILE_TRY(summary_.prepare(launch, problem_, tensors, workspace, params.mask_summary));
    for (const Pass& pass : passes_) ATTENTILE_TRY(run_pass(pass, launch, call, workspace, params));
    if (is_fused()) ATTENTILE_TRY(launch_d_q_from_sums(launch, call));
    if (parts_ > 1) {
      ATTENTILE_TRY(add_parts(launch, written.d_k, gradients.d_k, problem_.head_dim));
      ATTENTILE_TRY(add_parts(launch, written.d_v, gradients.d_v, problem_.value_dim));
    }
    return launch_optional_gradients(launch, call);
  }

 private:
  static constexpr size_t kLineBytes = 128;

  struct Pass {
    const BackwardKernel* kernel;
    SchedulePlan schedule;
    MaskTilesPlan mask_tiles;
  };

  bool is_fused() const { return rows_.sum_columns > 0; }

  bool finds_statistics(const Pass& pass) const {
    return is_hopper(problem_.backend) && pass.kernel->shape.finds_statistics();
  }

  int64_t key_slabs() const { return packed_k(problem_) ? 1 : problem_.batch; }

  attentile_output part_rows(void* workspace, size_t offset, int64_t columns) const {
    const int64_t token = problem_.k_heads * parts_ * columns;
    return {part_of<uint16_t>(workspace, offset),
            {packed_k(problem_) ? token : problem_.k_tokens * token, token, columns}};
  }

  // That is pooling along the heads, so they and the tokens change places.
  Status add_parts(const ptx::Launch& launch, const attentile_output& parts,
                   const attentile_output& gradient, int64_t columns) const {
    const auto across = [](const Strides& given) {
      return Strides{given.batch, given.head, given.token};
    };
    PoolProblem problem{};
    problem.batch = key_slabs();
    problem.tokens = problem_.k_heads * parts_;
    problem.entries = problem_.k_heads;
    problem.heads = problem_.k_tokens;
    problem.dim = columns;
    problem.length = problem.stride = parts_;
    problem.new_tokens = -1;
    PoolTensors tensors{};
    tensors.x = {parts.data, across(parts.strides)};
    tensors.entries = {gradient.data, across(gradient.strides)};
    MeanPooling sums(problem, tensors);
    sums.factor = 1;
    return portable::launch_pooling(launch, problem_.dtype, sums);
  }

  Status run_pass(const Pass& pass, ptx::Launch launch, const BackwardCall& call, void* workspace,
                  BackwardParams& params) const {
    const Makes makes = pass.kernel->shape.makes;
    const bool by_queries = makes == Makes::kQueries;
    // The schedule may clear every row of these, so they leave out what an earlier pass has made.
    params.d_scoring = {by_queries ? call.gradients.d_q : call.gradients.d_k,
                        makes == Makes::kValues ? 0 : narrow(problem_.head_dim)};
    params.d_values = {call.gradients.d_v, by_queries ? 0 : narrow(problem_.value_dim)};
    const RowOutputs outputs{narrow(by_queries ? problem_.q_heads : problem_.k_heads * parts_),
                             params.d_scoring,
                             params.d_values,
                             {}};
    ATTENTILE_TRY(
        pass.schedule.prepare(launch, problem_, call.tensors, outputs, workspace, params.schedule));
    if (pass.schedule.blocks() == 0) return {};
    ATTENTILE_TRY(
        pass.mask_tiles.prepare(launch, params.custom_mask, workspace, params.mask_tiles));

    const RowTiling& rows = params.schedule.tiling.rows;
    const int columns = pass.kernel->shape.tile.columns;
    const RowAxis column_axis = by_queries ? RowAxis::kKeys : RowAxis::kQueries;
    ATTENTILE_TRY(
        map_side(call, row_axis(makes), rows.heads.value(), rows.tokens.value(), params.rows));
    ATTENTILE_TRY(map_side(call, column_axis, 1, columns, params.columns));
    if (finds_statistics(pass)) {
      const attentile_output& out = call.tensors.out;
      const TensorMapper mapper(problem_, RowAxis::kQueries, rows.heads.value(),
                                rows.tokens.value(), call.tensors.k.data);
      ATTENTILE_TRY(mapper.map({out.data, out.strides}, problem_.value_dim, params.out_map));
    }
    launch.blocks = pass.schedule.blocks();
    return pass.kernel->launch(launch, params);
  }

  Status map_side(const BackwardCall& call, RowAxis side, int heads, int tokens,
                  SideMaps& maps) const {
    if (!is_hopper(problem_.backend)) return {};
    const AttentionTensors& tensors = call.tensors;
    const bool queries = side == RowAxis::kQueries;
    const TensorMapper mapper(problem_, side, heads, tokens,
                              queries ? tensors.k.data : tensors.q.data);
    ATTENTILE_TRY(mapper.map(queries ? tensors.q : tensors.k, problem_.head_dim, maps.scoring));
    return mapper.map(queries ? call.gradients.d_out : tensors.v, problem_.value_dim, maps.mixing);
  }

  AttentionProblem problem_;
  int multiprocessors_;
  int32_t parts_;
  BackwardRows rows_;
  WorkspaceLayout workspace_;
  MaskSummaryPlan summary_;
  std::vector<Pass> passes_;
  size_t statistics_offset_ = 0;
  size_t sums_offset_ = 0;
  size_t key_parts_offset_ = 0;
  size_t value_parts_offset_ = 0;
};

bool should_fuse(const AttentionProblem& problem, const Choice<BackwardKernel>& by_queries) {
  if (problem.deterministic != 0 || problem.q_heads == 0) return false;
  // The sums are as wide as the tile. They must not outgrow an FP32 copy of the gradients.
  const int sum_columns = by_queries.kernel->shape.tile.head_dim;
  const auto rows = static_cast<double>(backward_rows_shape(problem).count);
  const auto keys = static_cast<double>(problem.k_tokens * (packed_k(problem) ? 1 : problem.batch));
  const auto key_elements =
      static_cast<double>(problem.k_heads * (problem.head_dim + problem.value_dim));
  if (rows * static_cast<double>(sum_columns - problem.head_dim) > keys * key_elements)
    return false;
  if (!is_hopper(problem.backend)) return by_queries.mean_columns >= 200;
  // Wider heads have larger sums to clear and convert, and fewer exponentials to spare.
  return by_queries.mean_columns >= (sum_columns == 64 ? 450 : 650);
}

Status choose_passes(const AttentionProblem& problem, const ptx::DeviceInfo& device,
                     Choices& choices) {
  const int32_t parts = choose_parts(problem, device.multiprocessors);
  const auto add = [&](Makes makes) -> Status {
    const auto admit = [makes](const BackwardKernel& kernel) {
      return kernel.shape.makes == makes;
    };
    Choice<BackwardKernel> choice{};
    ATTENTILE_TRY(choose_kernel(kernels_of(problem.backend).backward, admit, row_axis(makes),
                                in_parts(problem, makes, parts), device, choice));
    choices.push_back(choice);
    return {};
  };

  ATTENTILE_TRY(add(Makes::kQueries));
  if (should_fuse(problem, choices[0]) && add(Makes::kAll).ok()) {
    choices.erase(choices.begin());
    return {};
  }
  // With score options, the widest heads leave registers for one gradient at a time.
  if (add(Makes::kKeysAndValues).ok()) return {};
  ATTENTILE_TRY(add(Makes::kKeys));
  return add(Makes::kValues);
}

}  // namespace

Status plan_backward(const AttentionProblem& problem, std::unique_ptr<BackwardPlan>& plan) {
  ptx::DeviceInfo device{};
  ATTENTILE_TRY(admit_problem(problem, device));
  if (is_wide(problem)) {
    if (const int64_t rows = backward_rows_shape(problem).count; rows > INT32_MAX) {
      return unsupported("q has %" PRId64 " rows; one backward call takes under 2^31", rows);
    }
    plan = std::make_unique<WideBackwardPlan>(problem, device.multiprocessors);
    return {};
  }
  Choices choices;
  ATTENTILE_TRY(choose_passes(problem, device, choices));
  plan = std::make_unique<TiledBackwardPlan>(problem, choices, device.multiprocessors);
  return {};
}

}  // namespace attentile::gpu
