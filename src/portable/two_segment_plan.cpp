// Splits the keys until the tiles of rows fill the card.
#include <cinttypes>
#include <cstdint>
#include <memory>
#include <string>

#include "gpu/plan_parts.h"
#include "portable/two_segment_params.h"
#include "ptx/driver.h"

namespace attentile::gpu::portable {
namespace {

int64_t row_tiles(const TwoSegmentProblem& problem) {
  return ceil_div<int64_t>(problem.tokens * problem.heads, kSegmentRows);
}

int64_t choose_splits(const TwoSegmentProblem& problem, int multiprocessors) {
  constexpr int64_t kLeastKeys = 128;
  const int64_t tiles = greater<int64_t>(problem.batch * row_tiles(problem), 1);
  return greater<int64_t>(lesser(multiprocessors / tiles, live_keys(problem) / kLeastKeys), 1);
}

class Plan final : public TwoSegmentPlan {
 public:
  Plan(const TwoSegmentProblem& problem, int64_t splits)
      : TwoSegmentPlan(problem),
        splits_(splits),
        blocks_(problem.batch * row_tiles(problem) * splits),
        sums_offset_(workspace_.add(part_rows() * sizeof(RowSums))),
        values_offset_(workspace_.add(part_rows() * problem.head_dim * sizeof(float))) {}

  size_t workspace_bytes() const override { return workspace_.bytes(); }

  std::string describe() const override {
    return describe_backend(problem().backend) +
           " kernel=two_segment splits=" + std::to_string(splits_) +
           " blocks=" + std::to_string(blocks_);
  }

  Status run(const TwoSegmentTensors& tensors, void* workspace,
             const Stream& stream) const override {
    if (blocks_ == 0) return {};
    ATTENTILE_TRY(check_layout("q", tensors.q));
    ATTENTILE_TRY(check_layout("out", tensors.out));
    ATTENTILE_TRY(check_keys("k", tensors.k));
    if (!is_transposed(tensors.v)) ATTENTILE_TRY(check_keys("v", tensors.v));
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));
    return launch_two_segment(
        {.blocks = blocks_, .threads = 0, .overlaps_previous = true, .stream = stream.cuda_stream},
        problem().dtype,
        {.rows = {problem(), tensors},
         .k = tensors.k,
         .v = tensors.v,
         .transposes_v = is_transposed(tensors.v),
         .batch = narrow(problem().batch),
         .head_dim = narrow(problem().head_dim),
         .splits = Divisor(narrow(splits_)),
         .row_tiles = Divisor(narrow(row_tiles(problem()))),
         .scale = problem().scale,
         .part_sums = part_of<RowSums>(workspace, sums_offset_),
         .part_values = part_of<float>(workspace, values_offset_)});
  }

 private:
  Status check_keys(const char* name, const attentile_input& tensor) const {
    if (live_keys(problem()) == 0) return {};
    return check_layout(name, tensor.data, {tensor.strides.batch, tensor.strides.token, 0});
  }

  int64_t part_rows() const {
    return splits_ > 1 ? problem().batch * problem().tokens * problem().heads * splits_ : 0;
  }

  int64_t splits_;
  int64_t blocks_;
  WorkspaceLayout workspace_;
  size_t sums_offset_;
  size_t values_offset_;
};

}  // namespace

Status plan_two_segment(const TwoSegmentProblem& problem, std::unique_ptr<TwoSegmentPlan>& plan) {
  ptx::DeviceInfo device{};
  ATTENTILE_TRY(admit_operator(problem, 0, device));
  plan = std::make_unique<Plan>(problem, choose_splits(problem, device.multiprocessors));
  return {};
}

}  // namespace attentile::gpu::portable
