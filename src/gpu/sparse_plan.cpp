// Chooses a sparse kernel and how many parts to cut each list into.
#include <bit>
#include <cinttypes>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "core/checks.h"
#include "gpu/plan_parts.h"
#include "gpu/planners.h"
#include "gpu/sparse_params.h"
#include "ptx/driver.h"

namespace attentile::gpu {
namespace {

constexpr int kTileRows = 64;  // of the kernel whose rows can be several tokens'
// The walk counts four entries of the second segment for each of the first.
constexpr int64_t kMostFirstKeys = 1 << 27;

struct SparseChoice {
  const SparseKernel* kernel;
  int64_t tile_tokens;
  int64_t splits;
};

bool has_segments(const SegmentedProblem& problem) { return problem.v4 || has_v4_keys(problem); }

// Tokens share a tile only if they have no lists. Their bits then depend on the tile's first.
int64_t tile_tokens(const SegmentedProblem& problem, const SparseKernel& kernel) {
  if (problem.is_listed(1) || problem.num_splits > 0 || kernel.shape.heads != kTileRows) return 1;
  const auto token_rows = static_cast<int64_t>(std::bit_ceil<uint64_t>(problem.heads));
  return clamped<int64_t>(kTileRows / token_rows, 1, kMostTileTokens);
}

int64_t list_count(const SegmentedProblem& problem) { return problem.batch * problem.tokens; }

int64_t block_count(const SegmentedProblem& problem, const SparseChoice& choice) {
  const auto blocks = ceil_div<int64_t>(problem.keys.entries + choice.tile_tokens - 1, kListBlock);
  return greater<int64_t>(blocks + ceil_div<int64_t>(problem.extra_keys.entries, kListBlock), 1);
}

int64_t token_tiles(const SegmentedProblem& problem, const SparseChoice& choice) {
  return ceil_div(problem.tokens, choice.tile_tokens);
}

// A work is done once for each sequence that it has tokens of.
double sequences_to_a_tile(const SegmentedProblem& problem, const SparseChoice& choice) {
  if (!problem.v4 || problem.v4->packed_q == 0 || problem.tokens == 0) return 1;
  const auto starts = static_cast<double>(lesser(problem.v4->batch, problem.tokens));
  return 1 +
         static_cast<double>(choice.tile_tokens - 1) * starts / static_cast<double>(problem.tokens);
}

int64_t head_tiles(const SegmentedProblem& problem, const SparseChoice& choice) {
  const SparseShape& shape = choice.kernel->shape;
  return ceil_div<int64_t>(problem.heads, shape.heads) * shape.blocks();
}

int64_t work_count(const SegmentedProblem& problem, const SparseChoice& choice) {
  return problem.batch * token_tiles(problem, choice) * choice.splits * head_tiles(problem, choice);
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
  const int64_t steps = ceil_div(block_count(problem, choice), choice.splits);
  return static_cast<double>(rounds) * sequences_to_a_tile(problem, choice) *
             (static_cast<double>(steps) * step + ends) +
         (choice.splits > 1 ? merge : 0);
}

bool serves(const SparseKernel& kernel, const SegmentedProblem& problem) {
  const char* pinned = std::getenv("ATTENTILE_GPU_KERNEL");
  const SparseShape& shape = kernel.shape;
  const bool takes_keys = shape.takes_any_keys || (shape.format == problem.key_format &&
                                                   shape.has_segments == has_segments(problem));
  return shape.dtype == problem.dtype && takes_keys &&
         (pinned == nullptr || std::string_view(kernel.name).ends_with(pinned));
}

// With num_splits, it judges as for a full card, so that the number of tokens changes nothing.
std::optional<SparseChoice> choose(SegmentedProblem problem, int multiprocessors) {
  const bool is_fixed = problem.num_splits > 0;
  if (is_fixed) problem.batch = problem.tokens = 1;
  std::optional<SparseChoice> best;
  double least = 0;
  for (const SparseKernel* kernel : kernels_of(problem.backend).sparse) {
    if (!serves(*kernel, problem) || kernel->shape.blocks() > multiprocessors) continue;
    SparseChoice choice{kernel, tile_tokens(problem, *kernel), 1};
    const int64_t most_splits =
        lesser<int64_t>(block_count(problem, choice), is_fixed ? problem.num_splits : kMaxSplits);
    for (choice.splits = is_fixed ? most_splits : 1; choice.splits <= most_splits;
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
        choice_(choice),
        kernel_(*choice.kernel),
        tiling_{.tokens = Divisor(greater(narrow(token_tiles(problem, choice)), 1)),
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
    return describe_backend(problem().backend) + " kernel=" + kernel_.name +
           " tile_tokens=" + std::to_string(choice_.tile_tokens) +
           " splits=" + std::to_string(tiling_.splits.value()) +
           " blocks=" + std::to_string(blocks_);
  }

  Status run(const SegmentedTensors& tensors, void* workspace,
             const Stream& stream) const override {
    if (tiling_.works == 0) return {};
    ATTENTILE_TRY(check_layout("q", tensors.q));
    const bool is_v4 = problem().v4.has_value();
    ATTENTILE_TRY(check_cache(is_v4 ? "kv" : "cache", tensors.keys.cache));
    ATTENTILE_TRY(check_cache(is_v4 ? "compressed" : "the extra cache", tensors.extra_keys.cache));
    ATTENTILE_TRY(check_layout("out", tensors.out));
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));
    SegmentParams params = make_params(tensors, workspace);
    if (kernel_.shape.streams_queries()) ATTENTILE_TRY(map_queries(tensors.q, params.q_map));
    // An early launch would wait on the very multiprocessors that a margin keeps free.
    ptx::Launch launch{.blocks = blocks_,
                       .threads = 0,
                       .overlaps_previous = problem().sm_margin == 0,
                       .stream = stream.cuda_stream};
    ATTENTILE_TRY(kernel_.launch(launch, params));
    if (!tiling_.is_split()) return {};
    launch.blocks = list_count(problem()) * problem().heads;
    params.tiling.tokens = Divisor(params.tokens);  // the merge knows no tiles
    return launch_sparse_merge(launch, problem().dtype, params);
  }

 private:
  Status check_cache(const char* name, const attentile_input& cache) const {
    if (problem().key_format == ATTENTILE_KEYS_584_BYTES && cache.strides.batch % 16 != 0) {
      return unsupported("%s has pages %" PRId64
                         " bytes apart; the %s back end takes multiples of 16 bytes, so pad them",
                         name, cache.strides.batch, backend_name(problem().backend));
    }
    return check_layout(name, cache, 1);
  }

  Status map_queries(const attentile_input& q, ptx::TensorMap& map) const {
    AttentionProblem dense{};
    dense.batch = problem().batch;
    dense.q_tokens = problem().tokens;
    dense.q_heads = problem().heads;
    return TensorMapper(dense, RowAxis::kQueries, kTileRows, 1, q.data)
        .map(q, kLatentChannels, map);
  }

  SegmentParams make_params(const SegmentedTensors& tensors, void* workspace) const {
    const auto token_rows = static_cast<uint32_t>(kTileRows / choice_.tile_tokens);
    return {{.q_map = {},
             .tiling = tiling_,
             .q = tensors.q,
             .keys = {problem().keys, tensors.keys},
             .results = {problem(), tensors},
             .part_sums = part_of<KeySums>(workspace, sums_offset_),
             .part_values = part_of<float>(workspace, values_offset_),
             .scale = SoftmaxScale::of(problem().scale),
             .has_rope = problem().head_dim > kLatentChannels},
            {problem(), tensors},
            {problem(), tensors},
            tensors.v4.error_flag,
            narrow(problem().tokens),
            narrow(choice_.tile_tokens),
            std::countr_zero(token_rows),
            problem().key_format};
  }

  SparseChoice choice_;
  const SparseKernel& kernel_;
  SparseTiling tiling_;
  int32_t blocks_;
  WorkspaceLayout workspace_;
  size_t sums_offset_;
  size_t values_offset_;
};

}  // namespace

Status plan_sparse_attention(const SegmentedProblem& problem, std::unique_ptr<SparsePlan>& plan) {
  ptx::DeviceInfo device{};
  ATTENTILE_TRY(admit_operator(problem, problem.sm_margin, device));
  const std::optional<SparseChoice> choice = choose(problem, device.multiprocessors);
  if (!choice) {
    const bool pinned = std::getenv("ATTENTILE_GPU_KERNEL") != nullptr;
    return unsupported("no sparse kernel in this build%s serves %s with this cache",
                       pinned ? " that ATTENTILE_GPU_KERNEL names" : "", dtype_name(problem.dtype));
  }
  if (const int64_t works = work_count(problem, *choice); works >= kTokenLimit) {
    return unsupported("the problem has %" PRId64 " tiles; one call takes under 2^30", works);
  }
  if (const int64_t keys = problem.keys.entries; has_segments(problem) && keys > kMostFirstKeys) {
    return unsupported("the window or first list has %" PRId64 " keys; this back end takes 2^27",
                       keys);
  }
  plan = std::make_unique<Plan>(problem, *choice, device.multiprocessors);
  return {};
}

}  // namespace attentile::gpu
