// The backward pass of V4's compressor on the GPU, in two launches and without atomics.
//
// In the first, a fixed number of clusters take the tiles in turn, with the roles of
// portable/compress_pool.h. They pool each entry again, and then go over its members once more,
// which L1 or L2 still hold, to write their gradients. Each thread sums its share of the
// parameters' gradients, and leaves it in the workspace. The second launch adds those parts in a
// fixed order, and clears the gradients of what no entry pools.
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/compress.h"
#include "portable/compress_pool.h"
#include "portable/elementwise.h"
#include "portable/grid.h"
#include "portable/strip.h"
#include "ptx/driver.h"
#include "ptx/thread.h"

namespace attentile::gpu::portable {
namespace {

constexpr int kHeavySlices = kPoolWarps;
constexpr int kMostSliceMembers = kHeavyRatio / kHeavySlices;
constexpr int kResidentBlocks = 2;
constexpr int kFinishWarps = 32;

struct Params {
  CompressMap map;
  CompressGradients gradients;
  PoolTiling tiling;
  // [parts, members + 1, head_dim]: each member's bias, and then the gains. A cluster has a part
  // for each entry of a tile.
  float* sums;
  int32_t parts;
  int32_t clusters;
  int32_t tiles;
  int32_t tile_entries;
  int32_t tokens;
  int32_t sum_blocks;  // of the second launch, whose others clear
  attentile_dtype dtype;
  attentile_dtype out_dtype;
  attentile_dtype norm_dtype;
  attentile_dtype rotary_dtype;
  float norm_eps;

  ATTENTILE_DEVICE int64_t sums_at(int32_t part, int row, int strip) const {
    const Pooling& pooling = map.pooling();
    return (int64_t{part} * (pooling.members() + 1) + row) * pooling.head_dim + quad_channel(strip);
  }
};

struct Shared {
  PoolExchange exchange;
  Quad d_bias[kMostSliceMembers][kPoolThreads];
};

ATTENTILE_DEVICE int32_t part_of(const Params& params, const PoolRole& role) {
  return role.cluster * params.tile_entries + role.entry;
}

// The thread's sum for one of its members. If those are many, it lies where it will end.
ATTENTILE_DEVICE Quad& d_bias_of(const Params& params, const PoolRole& role, int member) {
  if (role.members.size() > kMostSliceMembers) {
    return reinterpret_cast<Quad&>(
        params.sums[params.sums_at(part_of(params, role), member, role.strip)]);
  }
  return ptx::shared_storage<Shared>().d_bias[member - role.members.begin][ptx::thread_index()];
}

ATTENTILE_DEVICE void add_to(Quad& sum, const Quad& term) {
  sum = quad_of([&](int i) { return sum.at[i] + term.at[i]; });
}

// Takes a gradient from after the norm to before it.
ATTENTILE_DEVICE Quad undo_norm(const Params& params, const PoolRole& role, const Quad& means,
                                const Quad& gains, const Quad& gradient, bool has_entry,
                                Quad& d_gains) {
  const int head_dim = params.map.pooling().head_dim;
  const Quad scaled = quad_of([&](int i) { return gradient.at[i] * gains.at[i]; });
  float sums[] = {dot(means, means), dot(scaled, means)};
  ptx::shared_storage<Shared>().exchange.add_strips(params.tiling, role, sums);
  if (!has_entry) return {};
  const float factor = inverse_root_mean(sums[0], head_dim, params.norm_eps);
  const Quad normalised = quad_of([&](int i) { return means.at[i] * factor; });
  add_to(d_gains, quad_of([&](int i) { return gradient.at[i] * normalised.at[i]; }));
  const float along = sums[1] * factor / static_cast<float>(head_dim);
  return quad_of([&](int i) { return factor * (scaled.at[i] - along * normalised.at[i]); });
}

template <class Element>
ATTENTILE_DEVICE void write_members(const Params& params, const PoolRole& role,
                                    const NewTokens& tokens, int32_t entry, const Pool& pool,
                                    const Quad& d_means) {
  const Pooling& pooling = params.map.pooling();
  const Quad means = pool.means();
  const Quad inverses = pool.inverse_sums();
  const Quad shares = quad_of([&](int i) { return d_means.at[i] * inverses.at[i]; });
  ATTENTILE_NO_UNROLL
  for (int first = greater(role.members.begin, pooling.first_member(entry));
       first < role.members.end; first += kRoundMembers) {
    const Round<Element> round(params.map, tokens, entry, first, role.strip, Reads::kOnce);
    const int column = pooling.column(first) + quad_channel(role.strip);
    ATTENTILE_UNROLL
    for (int member = 0; member < kRoundMembers; ++member) {
      const Quad d_content = quad_of([&](int i) {
        return weight_under(pool.largest.at[i], round.logit(member, i)) * shares.at[i];
      });
      const Quad d_gate = quad_of(
          [&](int i) { return d_content.at[i] * (round.content(member, i) - means.at[i]); });
      const int32_t position = pooling.position(entry, first) + member;
      const auto store = [&](const attentile_output& tensor, const Quad& quad) {
        store_quad<Element>(tensor.data,
                            offset_of(tensor.strides, tokens.slab, position, 0) + column, quad);
      };
      store(params.gradients.d_content, d_content);
      store(params.gradients.d_gate, d_gate);
      add_to(d_bias_of(params, role, first + member), d_gate);
    }
  }
}

template <class Element>
ATTENTILE_DEVICE void differentiate_tile(const Params& params, const PoolRole& role,
                                         const EntryTile& tile, const Quad& gains, Quad& d_gains) {
  const CompressMap& map = params.map;
  const int32_t entry = tile.entries.begin + role.entry;
  const bool has_entry = entry < tile.entries.end;
  Pool pool;
  LoadedPairs given;
  LoadedPairs angles;
  if (has_entry) {
    const auto& [data, strides] = params.gradients.d_entries;
    const SlotPlace place = map.place(tile.tokens, entry);
    given.load(data, params.out_dtype,
               offset_of(strides, place.page, place.token, 0) + quad_channel(role.strip));
    angles.load_angles(map.tensors().rotary_table, params.rotary_dtype,
                       entry * map.pooling().ratio);
    pool = pool_members<Element>(map, role, tile.tokens, entry, Reads::kAgain);
  }
  ptx::sync_block();
  pool = ptx::shared_storage<Shared>().exchange.merge_slices(params.tiling, role, pool);
  Quad gradient = given.values(params.out_dtype);
  if (role.strip == params.tiling.strips - 1) {
    gradient = turned(gradient, angles.values(params.rotary_dtype), -1);
  }
  if (map.tensors().norm_weight != nullptr) {
    gradient = undo_norm(params, role, pool.means(), gains, gradient, has_entry, d_gains);
  }
  if (has_entry) write_members<Element>(params, role, tile.tokens, entry, pool, gradient);
}

template <class Element>
ATTENTILE_KERNEL(kResidentBlocks* kPoolThreads)
void compress_backward(const ATTENTILE_GRID_CONSTANT Params params) {
  const CompressMap& map = params.map;
  const PoolRole role(params.tiling);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (int member = role.members.begin; member < role.members.end; ++member)
    d_bias_of(params, role, member) = {};

  LoadedPairs loaded_gains;
  if (map.tensors().norm_weight != nullptr) {
    loaded_gains.load(map.tensors().norm_weight, params.norm_dtype, quad_channel(role.strip));
  }
  const Quad gains = loaded_gains.values(params.norm_dtype);
  Quad d_gains{};
  for (int32_t index = role.cluster; index < params.tiles; index += params.clusters) {
    const EntryTile tile = map.tile(index);
    report(map, map.errors_seen_by(index, tile));
    if (!tile.entries.empty()) differentiate_tile<Element>(params, role, tile, gains, d_gains);
  }

  const int32_t part = part_of(params, role);
  for (int member = role.members.begin; member < role.members.end; ++member) {
    store_chunk(params.sums, params.sums_at(part, member, role.strip),
                d_bias_of(params, role, member));
  }
  if (role.members.begin != 0) return;
  store_chunk(params.sums, params.sums_at(part, map.pooling().members(), role.strip), d_gains);
}

struct WarpSums {
  Quad at[kFinishWarps][kWarpLanes];
};

// A block takes one strip of one row.
ATTENTILE_DEVICE void add_parts(const Params& params, int warp) {
  auto& warp_sums = ptx::shared_storage<WarpSums>();
  const Pooling& pooling = params.map.pooling();
  const int row = ptx::block_index() / params.tiling.strips;
  const int strip = ptx::block_index() % params.tiling.strips;
  Quad sum{};
  for (int32_t part = warp; part < params.parts; part += kFinishWarps) {
    add_to(sum, load_chunk<float, kQuadChannels>(params.sums, params.sums_at(part, row, strip)));
  }
  warp_sums.at[warp][lane_in_warp()] = sum;
  ptx::sync_block();
  if (warp != 0) return;
  for (int other = 1; other < kFinishWarps; ++other) {
    add_to(sum, warp_sums.at[other][lane_in_warp()]);
  }
  float* total = row < pooling.members()
                     ? params.gradients.d_position_bias + pooling.bias_offset(row)
                     : params.gradients.d_norm_weight;
  store_chunk(total, quad_channel(strip), sum);
}

// A warp takes one token.
ATTENTILE_DEVICE void clear_unpooled(const Params& params, int32_t index) {
  const auto [slab, token, columns] = params.map.unpooled(index);
  const int bytes = element_bytes(params.dtype);
  const auto clear = [&, slab = slab, token = token](const attentile_output& tensor, int at) {
    char* row = static_cast<char*>(tensor.data) + offset_of(tensor.strides, slab, token, 0) * bytes;
    store_chunk(row + at, 0, Quad{});
  };
  for (int at = lane_in_warp() * kAccessBytes; at < columns * bytes;
       at += kWarpLanes * kAccessBytes) {
    clear(params.gradients.d_content, at);
    clear(params.gradients.d_gate, at);
  }
}

ATTENTILE_KERNEL(kFinishWarps* kWarpLanes)
void finish_compress_backward(const ATTENTILE_GRID_CONSTANT Params params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int warp = ptx::thread_index() / kWarpLanes;
  if (ptx::block_index() < params.sum_blocks) return add_parts(params, warp);
  const int32_t index = (ptx::block_index() - params.sum_blocks) * kFinishWarps + warp;
  if (index < params.tokens) clear_unpooled(params, index);
}

Status check_layouts(const CompressProblem& problem, const CompressGradients& gradients) {
  const attentile_dtype dtype = problem.dtype;
  ATTENTILE_TRY(check_row_alignment("d_entries", gradients.d_entries, problem.out_dtype));
  ATTENTILE_TRY(check_row_alignment("d_content", gradients.d_content, dtype));
  ATTENTILE_TRY(check_row_alignment("d_gate", gradients.d_gate, dtype));
  ATTENTILE_TRY(check_row_alignment("d_position_bias",
                                    attentile_input{gradients.d_position_bias, {}}, dtype));
  return check_row_alignment("d_norm_weight", attentile_input{gradients.d_norm_weight, {}}, dtype);
}

class Plan final : public CompressBackwardPlan {
 public:
  Plan(const CompressProblem& problem, const Grid& grid)
      : CompressBackwardPlan(problem),
        pooling_(problem),
        tiling_(pooling_, kHeavySlices, problem.backend),
        tiles_(CompressMap::count_tiles(problem, tiling_.tile_entries())) {
    const int32_t blocks =
        narrow(grid.resident_threads() / kMultiprocessorThreads) * kResidentBlocks;
    // So that the parts' sums stay modest where a block takes several heavy entries.
    const int32_t parts_each =
        tiling_.slice_members > kMostSliceMembers ? 2 * tiling_.tile_entries() : 1;
    clusters_ = lesser(tiles_, greater(tiling_.cluster_blocks.quotient(blocks) / parts_each, 1));
  }

  std::string describe() const override {
    return describe_plan(problem().backend, "compress_backward");
  }

  size_t workspace_bytes() const override {
    return sizeof(float) * parts() * (pooling_.members() + 1) * pooling_.head_dim;
  }

  Status run(const CompressTensors& tensors, const CompressGradients& gradients, void* workspace,
             const Stream& stream) const override {
    ATTENTILE_TRY(check_input_layouts(problem(), tensors));
    ATTENTILE_TRY(check_layouts(problem(), gradients));
    const int rows = pooling_.members() + (tensors.norm_weight != nullptr ? 1 : 0);
    const Params params{.map = {problem(), tensors, tiling_.tile_entries()},
                        .gradients = gradients,
                        .tiling = tiling_,
                        .sums = static_cast<float*>(workspace),
                        .parts = parts(),
                        .clusters = clusters_,
                        .tiles = tiles_,
                        .tile_entries = tiling_.tile_entries(),
                        .tokens = count_tokens(problem()),
                        .sum_blocks = rows * tiling_.strips,
                        .dtype = problem().dtype,
                        .out_dtype = problem().out_dtype,
                        .norm_dtype = problem().norm_dtype,
                        .rotary_dtype = problem().rotary_dtype,
                        .norm_eps = problem().norm_eps};
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));
    if (clusters_ > 0) ATTENTILE_TRY(launch_tiles(params, stream));
    return ptx::launch<finish_compress_backward>(
        {.blocks = params.sum_blocks + ceil_div(params.tokens, kFinishWarps),
         .threads = kFinishWarps * kWarpLanes,
         .shared_bytes = sizeof(WarpSums),
         .overlaps_previous = true,
         .stream = stream.cuda_stream},
        params);
  }

 private:
  int32_t parts() const { return clusters_ * tiling_.tile_entries(); }

  Status launch_tiles(const Params& params, const Stream& stream) const {
    const ptx::Launch launch{.blocks = int64_t{clusters_} * tiling_.cluster_blocks.value(),
                             .threads = kPoolThreads,
                             .shared_bytes = sizeof(Shared),
                             .cluster_blocks = tiling_.cluster_blocks.value(),
                             .overlaps_previous = true,
                             .stream = stream.cuda_stream};
    if (problem().dtype == ATTENTILE_DTYPE_FP32) {
      return ptx::launch<compress_backward<float>>(launch, params);
    }
    return problem().dtype == ATTENTILE_DTYPE_BF16
               ? ptx::launch<compress_backward<Bf16>>(launch, params)
               : ptx::launch<compress_backward<Fp16>>(launch, params);
  }

  Pooling pooling_;
  PoolTiling tiling_;
  int32_t tiles_;
  int32_t clusters_;
};

}  // namespace

Status plan_compress_backward(const CompressProblem& problem,
                              std::unique_ptr<CompressBackwardPlan>& plan) {
  Grid grid;
  ATTENTILE_TRY(grid.fit(problem.backend, problem.device));
  plan = std::make_unique<Plan>(problem, grid);
  return {};
}

}  // namespace attentile::gpu::portable
