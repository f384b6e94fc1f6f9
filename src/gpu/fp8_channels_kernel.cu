// Finds each channel's ChannelScale. The first kernel reads K and V once, and is bound by memory.
// The second joins its tallies in a fixed order, so that results repeat.
#include <cstdint>

#include "core/quantisation.h"
#include "gpu/fp8_quantise.h"
#include "gpu/fp8_tiles.h"
#include "ptx/driver.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::gpu {
namespace {

constexpr int kJoinWarps = 16;

constexpr int kTalliedChannels = 4;  // by each thread

template <class Element, int kWidth>
struct TallyShared {
  static constexpr int kMostKeys = kWidth > 128 ? 64 : 128;
  static constexpr int kLanes = kWidth / kTalliedChannels;  // that share a key
  static constexpr int kSlices = kQuantiseThreads / kLanes;

  union {
    struct {
      StagedRow<Element, kWidth> k[kMostKeys];
      StagedRow<Element, kWidth> v[kMostKeys];
    } rows;
    ChannelSums sums[kTalliedChannels][kSlices][kLanes];
  };
  int32_t live_keys[kSlices];
  KeyTerms keys;
};

// As ChannelSums::add, with the GPU's own minimum and maximum.
ATTENTILE_DEVICE void add_key(ChannelSums& sums, float k, float v) {
  const ChannelSums key = ChannelSums::of(k, v);
  sums = {sums.k + key.k, sums.v + v, sums.v_squares + key.v_squares, -ptx::max(-sums.v_lowest, -v),
          ptx::max(sums.v_highest, v)};
}

template <class Element, int kWidth>
ATTENTILE_DEVICE void tally_tile(const QuantiseParams& params, const Work& work, ImageTile tile) {
  using Shared = TallyShared<Element, kWidth>;
  auto& shared = ptx::shared_storage<Shared>();
  const Sequence sequence = transposed(work.sequence);
  const int keys = params.images.shape.keys;
  const TileStart start{sequence.k_slab, tile.tokens.begin, work.head};
  shared.keys.fill(params.score, sequence, tile.tokens.begin);
  stage_keys(shared.rows.k, keys, params.k, params.head_dim, start, shared.keys.terms);
  stage_keys(shared.rows.v, keys, params.v, params.value_dim, start, shared.keys.terms);
  wait_for_rows();

  const uint32_t thread = fresh_thread_index();
  const int lane = thread % Shared::kLanes;
  const int slice = thread / Shared::kLanes;
  ChannelSums sums[kTalliedChannels];
  int32_t live_keys = 0;
  for (int key = slice; key < keys; key += Shared::kSlices) {
    const auto k = shared.rows.k[key].template read<kTalliedChannels>(lane * kTalliedChannels);
    const auto v = shared.rows.v[key].template read<kTalliedChannels>(lane * kTalliedChannels);
    if (!shared.keys.is_live(key)) continue;
    ++live_keys;
    ATTENTILE_UNROLL
    for (int i = 0; i < kTalliedChannels; ++i) add_key(sums[i], k[i], v[i]);
  }
  ptx::sync_block();
  ATTENTILE_UNROLL
  for (int i = 0; i < kTalliedChannels; ++i) shared.sums[i][slice][lane] = sums[i];
  if (lane == 0) shared.live_keys[slice] = live_keys;
  ptx::sync_block();

  if (slice >= kTalliedChannels) return;
  ChannelTally tally;
  ATTENTILE_UNROLL
  for (int other = 0; other < Shared::kSlices; ++other) {
    tally.add({shared.sums[slice][other][lane], shared.live_keys[other]});
  }
  params.tallies[tile.slot * kWidth + lane * kTalliedChannels + slice] = tally;
}

// The bound leaves room for four blocks on a multiprocessor.
template <class Element, int kWidth>
ATTENTILE_KERNEL(4 * kQuantiseThreads)
void tally_channels(const ATTENTILE_GRID_CONSTANT QuantiseParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for_each_tile(
      params.keys, params.images.key_slots, ptx::block_index(),
      [&](const Work& work, ImageTile tile) { tally_tile<Element, kWidth>(params, work, tile); });
}

using JoinShared = ChannelTally[kJoinWarps][tile::kWarpThreads];

// A lane has a channel, and the warps share the sequence's blocks of keys.
ATTENTILE_DEVICE void join_channel(const QuantiseParams& params, int32_t batch, int32_t head,
                                   int channel) {
  auto& shared = ptx::shared_storage<JoinShared>();
  const Images& images = params.images;
  const Extent keys = params.key_lengths.extent(batch);
  const int64_t first_slot = images.key_slots.first(head, batch, keys.slab);
  const int32_t blocks = images.key_slots.tokens.ceil_quotient(keys.length);
  const int warp = tile::warp_index();
  ChannelTally tally;
  for (int32_t block = warp; block < blocks; block += kJoinWarps) {
    tally.add(params.tallies[(first_slot + block) * images.shape.width + channel]);
  }
  shared[warp][ptx::lane_index()] = tally;
  ptx::sync_block();
  if (warp == 0) {
    for (int other = 1; other < kJoinWarps; ++other) tally.add(shared[other][ptx::lane_index()]);
    const ChannelScale scale = tally.sums.scale(tally.live_keys, params.smooth_v);
    const ChannelScales scales = images.channels_of(batch, head);
    scales.k_means[channel] = scale.k_mean;
    scales.v_centres[tile::slot_order(channel)] = scale.v_centre;
    scales.v_steps[tile::slot_order(channel)] = scale.v_step;
  }
  ptx::sync_block();
}

constexpr int64_t warps_of_channels(const QuantiseParams& params) {
  return int64_t{params.batch} * params.images.k_heads * params.images.shape.width /
         tile::kWarpThreads;
}

ATTENTILE_KERNEL(kJoinWarps* tile::kWarpThreads)
void join_channels(const ATTENTILE_GRID_CONSTANT QuantiseParams params) {
  ptx::allow_next_kernel();  // all kernels before the tallies have ended
  ptx::wait_for_previous_kernel();
  const int width = params.images.shape.width;
  for (int64_t i = ptx::block_index(); i < warps_of_channels(params); i += ptx::block_count()) {
    const int64_t channel = i * tile::kWarpThreads + ptx::lane_index();
    const int64_t head = channel / width;
    join_channel(params, head / params.images.k_heads, head % params.images.k_heads,
                 channel % width);
  }
}

}  // namespace

Status launch_channel_scales(ptx::Launch launch, const QuantiseParams& params) {
  launch.blocks = params.keys.blocks;
  launch.threads = kQuantiseThreads;
  const auto tally = [&](auto element, auto width) {
    launch.shared_bytes = sizeof(TallyShared<decltype(element), decltype(width)::value>);
    return ptx::launch<tally_channels<decltype(element), decltype(width)::value>>(launch, params);
  };
  const int width = params.images.shape.width;
  ATTENTILE_TRY(params.dtype == ATTENTILE_DTYPE_BF16 ? with_width<Bf16>(width, tally)
                                                     : with_width<Fp16>(width, tally));
  launch.blocks = lesser<int64_t>(warps_of_channels(params), INT32_MAX);
  launch.threads = kJoinWarps * tile::kWarpThreads;
  launch.shared_bytes = sizeof(JoinShared);
  return ptx::launch<join_channels>(launch, params);
}

}  // namespace attentile::gpu
