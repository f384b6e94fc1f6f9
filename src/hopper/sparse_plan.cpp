// Chooses a sparse kernel and how many parts to cut each list into.
#include <cinttypes>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/checks.h"
#include "hopper/plan_parts.h"
#include "hopper/sparse_params.h"
#include "ptx/driver.h"

namespace attentile::hopper {
namespace {

struct SparseChoice {
  const SparseKernel* kernel;
  int64_t splits;
};

int64_t list_count(const SegmentedProblem& problem) { return problem.batch * problem.tokens; }

int64_t block_count(const SegmentedProblem& problem) {
  return greater<int64_t>(ceil_div<int64_t>(problem.keys.entries, kListBlock), 1);
}

int64_t head_tiles(const SegmentedProblem& problem, const SparseChoice& choice) {
  const SparseShape& shape = choice.kernel->shape;
  return ceil_div<int64_t>(problem.heads, shape.heads) * shape.blocks();
}

int64_t work_count(const SegmentedProblem& problem, const SparseChoice& choice) {
  return list_count(problem) * choice.splits * head_tiles(problem, choice);
}

int64_t part_rows(const SegmentedProblem& problem, const SparseChoice& choice) {
  return choice.splits > 1 ? list_count(problem) * choice.splits * problem.heads : 0;
}

// Fitted to an H200.
double estimate_microseconds(const SegmentedProblem& problem, const SparseChoice& choice,
                             int multiprocessors) {
  const double heads = choice.kernel->shape.block_heads();
  const double step = (1.3 + heads / 100) * (choice.kernel->shape.blocks() == 2 ? 0.8 : 1);
  const double ends = 1 + heads / 32;  // of a work: its queries, and its output
  const double merge = 2 + static_cast<double>(part_rows(problem, choice)) / 800;
  const auto rounds = ceil_div<int64_t>(work_count(problem, choice), multiprocessors);
  const int64_t steps = ceil_div(block_count(problem), choice.splits);
  return static_cast<double>(rounds) * (static_cast<double>(steps) * step + ends) +
         (choice.splits > 1 ? merge : 0);
}

bool serves(const SparseKernel& kernel, const SegmentedProblem& problem) {
  const char* pinned = std::getenv("ATTENTILE_HOPPER_KERNEL");
  if (problem.v4 || problem.extra_keys.entries > 0) return false;
  return kernel.shape.dtype == problem.dtype && kernel.shape.format == problem.key_format &&
         (pinned == nullptr || std::string_view(kernel.name).ends_with(pinned));
}

// With num_splits, it judges as for a full card, so that the number of tokens changes nothing.
std::optional<SparseChoice> choose(SegmentedProblem problem, int multiprocessors) {
  const bool is_fixed = problem.num_splits > 0;
  if (is_fixed) problem.batch = problem.tokens = 1;
  const int64_t most_splits =
      lesser<int64_t>(block_count(problem), is_fixed ? problem.num_splits : kMaxSplits);
  std::optional<SparseChoice> best;
  double least = 0;
  for (const SparseKernel* kernel : sparse_kernels()) {
    if (!serves(*kernel, problem) || kernel->shape.blocks() > multiprocessors) continue;
    for (SparseChoice choice{kernel, is_fixed ? most_splits : 1}; choice.splits <= most_splits;
         ++choice.splits) {
      const double time = estimate_microseconds(problem, choice, is_fixed ? 1 : multiprocessors);
      if (!best || time < least) {
        best = choice;
        least = time;
      }
      // Beyond a few rounds, more parts even out nothing.
      if (work_count(problem, choice) > int64_t{4} * multiprocessors) break;
    }
  }
  return best;
}

class Plan final : public SparsePlan {
 public:
  Plan(const SegmentedProblem& problem, const SparseChoice& choice, int multiprocessors)
      : SparsePlan(problem),
        kernel_(*choice.kernel),
        tiling_{.tokens = Divisor(greater(narrow(problem.tokens), 1)),
                .splits = Divisor(narrow(choice.splits)),
                .head_tiles = Divisor(greater(narrow(head_tiles(problem, choice)), 1)),
                .tile_heads = kernel_.shape.block_heads(),
                .heads = narrow(problem.heads),
                .works = narrow(work_count(problem, choice))},
        blocks_(lesser(tiling_.works, multiprocessors - multiprocessors % kernel_.shape.blocks())),
        sums_offset_(workspace_.add(part_rows(problem, choice) * sizeof(KeySums))),
        values_offset_(
            workspace_.add(part_rows(problem, choice) * sizeof(float) * kLatentChannels)) {}

  size_t workspace_bytes() const override { return workspace_.bytes(); }

  std::string describe() const override {
    return std::string("backend=") + kBackendName + " kernel=" + kernel_.name +
           " splits=" + std::to_string(tiling_.splits.value()) +
           " blocks=" + std::to_string(blocks_);
  }

  Status run(const SegmentedTensors& tensors, void* workspace,
             const Stream& stream) const override {
    if (tiling_.works == 0) return {};
    ATTENTILE_TRY(check_layout("q", tensors.q));
    ATTENTILE_TRY(check_layout("cache", tensors.keys.cache, 1));
    ATTENTILE_TRY(check_layout("out", tensors.out));
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));
    const SparseParams params{.tiling = tiling_,
                              .q = tensors.q,
                              .keys = {problem().keys, tensors.keys},
                              .results = {problem(), tensors},
                              .part_sums = part_of<KeySums>(workspace, sums_offset_),
                              .part_values = part_of<float>(workspace, values_offset_),
                              .scale = SoftmaxScale::of(problem().scale),
                              .has_rope = problem().head_dim > kLatentChannels};
    // An early launch would wait on the very multiprocessors that a margin keeps free.
    ptx::Launch launch{.blocks = blocks_,
                       .threads = 0,
                       .overlaps_previous = problem().sm_margin == 0,
                       .stream = stream.cuda_stream};
    ATTENTILE_TRY(kernel_.launch(launch, params));
    if (!tiling_.is_split()) return {};
    launch.blocks = list_count(problem()) * problem().heads;
    return launch_sparse_merge(launch, problem().dtype, params);
  }

 private:
  const SparseKernel& kernel_;
  SparseTiling tiling_;
  int32_t blocks_;
  WorkspaceLayout workspace_;
  size_t sums_offset_;
  size_t values_offset_;
};

}  // namespace

Status plan_sparse_attention(const SegmentedProblem& problem, std::unique_ptr<SparsePlan>& plan) {
  AttentionProblem dense{};
  dense.device = problem.device;
  dense.sm_margin = problem.sm_margin;
  dense.dtype = problem.dtype;
  ptx::DeviceInfo device{};
  ATTENTILE_TRY(admit_problem(dense, device));
  const std::optional<SparseChoice> choice = choose(problem, device.multiprocessors);
  if (!choice) {
    const bool pinned = std::getenv("ATTENTILE_HOPPER_KERNEL") != nullptr;
    return unsupported("no sparse kernel in this build%s serves %s with this cache",
                       pinned ? " that ATTENTILE_HOPPER_KERNEL names" : "",
                       dtype_name(problem.dtype));
  }
  if (const int64_t works = work_count(problem, *choice); works >= kTokenLimit) {
    return unsupported("the problem has %" PRId64 " tiles; one call takes under 2^30", works);
  }
  plan = std::make_unique<Plan>(problem, *choice, device.multiprocessors);
  return {};
}

}  // namespace attentile::hopper
