// Chooses how many blocks share the keys of each tile of rows, and maps K and V for them.
#include <cstdint>
#include <memory>
#include <string>

#include "gpu/plan_parts.h"
#include "hopper/two_segment_params.h"
#include "ptx/driver.h"

namespace attentile::gpu::hopper {
namespace {

constexpr int kLargestCluster = 8;
constexpr int kChunkElements = 8;

int64_t row_tiles(const TwoSegmentProblem& problem) {
  return ceil_div<int64_t>(problem.tokens * problem.heads, kSegmentPanel);
}

// A cluster lies within one group of 16 or 18 multiprocessors, so larger ones leave some unused.
int64_t clusters_at_once(int splits, int multiprocessors) {
  constexpr int kGroup = 16;
  if (splits <= 2 || multiprocessors < 2 * kGroup) return multiprocessors / splits;
  return (multiprocessors / kGroup - 1) * (kGroup / splits);
}

// Counts in steps, and takes a block's start and its merge for one more.
int choose_splits(const TwoSegmentProblem& problem, int multiprocessors) {
  const int64_t tiles = problem.batch * row_tiles(problem);
  const int steps = ceil_div(live_keys(problem), kSegmentStepKeys);
  const auto time = [&](int splits) {
    return ceil_div(tiles, clusters_at_once(splits, multiprocessors)) *
           (ceil_div(steps, splits) + 1);
  };
  int best = 1;
  for (int splits = 2; splits <= lesser(kLargestCluster, multiprocessors); ++splits) {
    if (time(splits) < time(best)) best = splits;
  }
  return best;
}

ValueLayout layout_of(const attentile_input& v) {
  if (!is_transposed(v)) return ValueLayout::kByKey;
  const bool fits_tma = check_layout("v", v.data, {v.strides.batch, 0, v.strides.head}).ok();
  return fits_tma ? ValueLayout::kTransposed : ValueLayout::kUnaligned;
}

uintptr_t end_of_transposed(const TwoSegmentProblem& problem, const attentile_input& v) {
  const int64_t last_row =
      (problem.batch - 1) * v.strides.batch + (problem.head_dim - 1) * v.strides.head;
  return reinterpret_cast<uintptr_t>(v.data) + 2 * (last_row + live_keys(problem));
}

class Plan final : public TwoSegmentPlan {
 public:
  Plan(const TwoSegmentProblem& problem, int splits)
      : TwoSegmentPlan(problem),
        splits_(splits),
        blocks_(problem.batch * row_tiles(problem) * splits) {}

  size_t workspace_bytes() const override { return 0; }

  std::string describe() const override {
    return describe_backend(problem().backend) +
           " kernel=two_segment splits=" + std::to_string(splits_) +
           " blocks=" + std::to_string(blocks_);
  }

  Status run(const TwoSegmentTensors& tensors, void* /*workspace*/,
             const Stream& stream) const override {
    if (blocks_ == 0) return {};
    ATTENTILE_TRY(check_layout("q", tensors.q));
    ATTENTILE_TRY(check_layout("out", tensors.out));
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));
    const ValueLayout layout = layout_of(tensors.v);
    // An unaligned row's chunks also hold up to seven elements from before the step.
    const int step_keys =
        kSegmentStepKeys - (layout == ValueLayout::kUnaligned ? kChunkElements : 0);
    const bool reads_again = row_tiles(problem()) > 1 || tensors.v.data == tensors.k.data;
    TwoSegmentParams params{
        .k_map = {},
        .v_map = {},
        .rows = {problem(), tensors},
        .v = tensors.v,
        .v_end = end_of_transposed(problem(), tensors.v),
        .layout = layout,
        .eviction = reads_again ? ptx::Eviction::kNormal : ptx::Eviction::kFirst,
        .splits = Divisor(splits_),
        .row_tiles = Divisor(narrow(row_tiles(problem()))),
        .step_keys = Divisor(step_keys),
        .channel_panels = narrow(problem().head_dim) / kSegmentPanel,
        .scale = problem().scale};
    if (live_keys(problem()) > 0) {
      ATTENTILE_TRY(map("k", tensors.k, false, params.k_map));
      if (layout != ValueLayout::kUnaligned) {
        ATTENTILE_TRY(map("v", tensors.v, layout == ValueLayout::kTransposed, params.v_map));
      }
    }
    return launch_two_segment({.blocks = blocks_,
                               .threads = 0,
                               .cluster_blocks = splits_,
                               .overlaps_previous = true,
                               .stream = stream.cuda_stream},
                              problem().dtype, params);
  }

 private:
  // The map ends with the window, so later keys arrive as zeros and are never read.
  Status map(const char* name, const attentile_input& tensor, bool transposed,
             ptx::TensorMap& result) const {
    const auto wide = [](int64_t value) { return static_cast<uint64_t>(value); };
    const int64_t stride = transposed ? tensor.strides.head : tensor.strides.token;
    ATTENTILE_TRY(check_layout(name, tensor.data, {tensor.strides.batch, stride, 0}));
    const uint64_t keys = wide(live_keys(problem()));
    const uint64_t channels = wide(problem().head_dim);
    return ptx::encode_tensor_map(
        {tensor.data,
         {transposed ? keys : channels, transposed ? channels : keys, wide(problem().batch), 1},
         {wide(2 * stride), wide(2 * tensor.strides.batch), 0},
         {kSegmentPanel, kSegmentPanel, 1, 1}},
        result);
  }

  int splits_;
  int64_t blocks_;
};

}  // namespace

Status plan_two_segment(const TwoSegmentProblem& problem, std::unique_ptr<TwoSegmentPlan>& plan) {
  ptx::DeviceInfo device{};
  ATTENTILE_TRY(admit_operator(problem, 0, device));
  const bool may_split = problem.batch * row_tiles(problem) < kTokenLimit / kLargestCluster;
  plan = std::make_unique<Plan>(problem,
                                may_split ? choose_splits(problem, device.multiprocessors) : 1);
  return {};
}

}  // namespace attentile::gpu::hopper
