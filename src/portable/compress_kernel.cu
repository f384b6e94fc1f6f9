// V4's compressor on the GPU, in one launch; see portable/compress_pool.h for the warps' roles. A
// cluster takes one tile. A prefill is bound by reading the tokens, each byte of them once, with
// three blocks to a multiprocessor and up to 32 KB under way in each. They pass L1 by, so that the
// bias stays there: at ratio 128, L2 would otherwise have to serve half as many bytes again.
//
// Only a sequence's first two entries can have members in the state, and both are in its first
// tile. So that tile also updates the state, each block the columns that it alone reads.
#include <cstdint>
#include <memory>
#include <string>

#include "core/compress.h"
#include "core/entry_cache.h"
#include "portable/compress_pool.h"
#include "portable/elementwise.h"
#include "portable/grid.h"
#include "portable/strip.h"
#include "ptx/driver.h"
#include "ptx/thread.h"

namespace attentile::gpu::portable {
namespace {

// Then a block has two entries of ratio 128, which share their loads of the bias through L1.
constexpr int kHeavySlices = 4;
constexpr int kResidentBlocks = 3;

struct Params {
  CompressMap map;
  PoolTiling tiling;
  EntryCache cache;
  attentile_dtype norm_dtype;
  attentile_dtype rotary_dtype;
  float norm_eps;
};

template <class Element>
ATTENTILE_DEVICE void write_entries(const Params& params, const PoolRole& role,
                                    const EntryTile& tile) {
  auto& exchange = ptx::shared_storage<PoolExchange>();
  const CompressMap& map = params.map;
  const CompressTensors& tensors = map.tensors();
  const int32_t entry = tile.entries.begin + role.entry;
  const bool has_entry = entry < tile.entries.end;
  const bool normalises = tensors.norm_weight != nullptr;
  Pool pool;
  SlotPlace place{};
  LoadedPairs gains;
  LoadedPairs angles;
  if (has_entry) {
    pool = pool_members<Element>(map, role, tile.tokens, entry, Reads::kOnce);
    if (normalises) gains.load(tensors.norm_weight, params.norm_dtype, quad_channel(role.strip));
    angles.load_angles(tensors.rotary_table, params.rotary_dtype, entry * map.pooling().ratio);
    place = map.place(tile.tokens, entry);
  }

  Quad quad = exchange.merge_slices(params.tiling, role, pool).means();
  if (normalises) {
    float squares[] = {dot(quad, quad)};
    exchange.add_strips(params.tiling, role, squares);
    const float factor = inverse_root_mean(squares[0], map.pooling().head_dim, params.norm_eps);
    const Quad gain = gains.values(params.norm_dtype);
    quad = quad_of([&](int i) { return quad.at[i] * factor * gain.at[i]; });
  }
  if (!has_entry || role.members.begin != 0) return;
  if (place.page < 0) return report(map, ATTENTILE_BAD_PAGE_TABLE);
  if (role.strip == params.tiling.strips - 1) {
    quad = turned(quad, angles.values(params.rotary_dtype));
  }
  store_strip(params.cache, place, role.strip, quad);
}

// A warp copies 128 columns of a few tokens at a time.
template <class Element>
ATTENTILE_DEVICE void update_state(const Params& params, const PoolRole& role,
                                   const NewTokens& tokens) {
  using Words = Chunk<uint32_t, sizeof(Element)>;
  const CompressMap& map = params.map;
  const Range kept = map.kept(tokens);
  const bool has_all_columns = params.tiling.slices == 1;
  const int strips =
      has_all_columns ? (map.pooling().overlaps() ? 2 : 1) * params.tiling.strips : 1;
  const int column = quad_channel(has_all_columns ? role.warp % strips : role.strip);
  ATTENTILE_NO_UNROLL
  for (int32_t first = kept.begin + role.warp / strips * kRoundMembers; first < kept.end;
       first += kPoolWarps / strips * kRoundMembers) {
    Words content[kRoundMembers];
    Words gate[kRoundMembers];
    ATTENTILE_UNROLL
    for (int i = 0; i < kRoundMembers; ++i) {
      const auto source = map.new_rows<Element>(tokens, lesser(first + i, kept.end - 1));
      ptx::load_early(source.content + column, content[i].at);
      ptx::load_early(source.gate + column, gate[i].at);
    }
    ATTENTILE_UNROLL
    for (int i = 0; i < kRoundMembers; ++i) {
      if (first + i >= kept.end) continue;
      const auto target = map.state_rows<Element>(tokens, first + i);
      store_chunk(target.content + column, 0, content[i]);
      store_chunk(target.gate + column, 0, gate[i]);
    }
  }
}

template <class Element>
ATTENTILE_KERNEL(kResidentBlocks* kPoolThreads)
void compress(const ATTENTILE_GRID_CONSTANT Params params) {
  const PoolRole role(params.tiling);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const EntryTile tile = params.map.tile(role.cluster);
  report(params.map, params.map.errors_seen_by(role.cluster, tile));
  if (!tile.entries.empty()) write_entries<Element>(params, role, tile);
  if (!tile.is_first) return;
  ptx::sync_block();
  update_state<Element>(params, role, tile.tokens);
}

class Plan final : public CompressPlan {
 public:
  using CompressPlan::CompressPlan;

  std::string describe() const override { return describe_plan(problem().backend, "compress"); }

  Status run(const CompressTensors& tensors, const Stream& stream) const override {
    const PoolTiling tiling(Pooling(problem()), kHeavySlices, problem().backend);
    const int64_t tiles = CompressMap::count_tiles(problem(), tiling.tile_entries());
    if (tiles == 0) return {};
    ATTENTILE_TRY(check_input_layouts(problem(), tensors));
    ATTENTILE_TRY(check_row_alignment("state", tensors.state, problem().dtype));
    if (problem().format == ATTENTILE_WRITE_V4_PLAIN) {
      ATTENTILE_TRY(check_row_alignment("cache", tensors.cache, problem().out_dtype));
    }
    const Params params{
        .map = {problem(), tensors, tiling.tile_entries()},
        .tiling = tiling,
        .cache = {tensors.cache, problem().format, problem().out_dtype, problem().page_size},
        .norm_dtype = problem().norm_dtype,
        .rotary_dtype = problem().rotary_dtype,
        .norm_eps = problem().norm_eps};
    const ptx::Launch launch{.blocks = tiles * tiling.cluster_blocks.value(),
                             .threads = kPoolThreads,
                             .shared_bytes = sizeof(PoolExchange),
                             .cluster_blocks = tiling.cluster_blocks.value(),
                             .overlaps_previous = true,
                             .stream = stream.cuda_stream};
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));
    if (problem().dtype == ATTENTILE_DTYPE_FP32) {
      return ptx::launch<compress<float>>(launch, params);
    }
    return problem().dtype == ATTENTILE_DTYPE_BF16 ? ptx::launch<compress<Bf16>>(launch, params)
                                                   : ptx::launch<compress<Fp16>>(launch, params);
  }
};

}  // namespace

Status plan_compress(const CompressProblem& problem, std::unique_ptr<CompressPlan>& plan) {
  ATTENTILE_TRY(Grid().fit(problem.backend, problem.device));
  plan = std::make_unique<Plan>(problem);
  return {};
}

}  // namespace attentile::gpu::portable
