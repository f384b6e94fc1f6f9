// Two-segment attention. A cluster takes 64 rows of a batch item, and each of its blocks a part of
// their keys, 256 a step. The head size and V's layout are run-time values.
//
// Roles. Two warpgroups each score half of a step's keys, and then sum half of V's channels
// (two_segment_consumer.h). Each has a ring of its own, which one warp of the first warpgroup fills
// (two_segment_loader.h). At the end the cluster merges its blocks' sums.
//
// Memory. Q takes 64 KiB, a step's weights 32, and each ring two stages of 32. A stage is 64 rows
// of 512 bytes, whether of K or of a transposed V. That is why a step is so long: a shorter one
// would ask the card's memory for V in scattered pieces of 128 or 256 bytes.
//
// Barriers. The consumers meet twice a step, to share the rows' highest logits and their weights.
//
// Bound. Memory, with one tile of rows for each batch item: the products take under a third of the
// time that their operands take to arrive. So each product is simply waited for.
#include <cstdint>

#include "hopper/tile_config.h"
#include "hopper/two_segment_consumer.h"
#include "hopper/two_segment_loader.h"
#include "hopper/two_segment_params.h"
#include "hopper/two_segment_shared.h"
#include "ptx/driver.h"
#include "ptx/math.h"
#include "ptx/remote.h"
#include "ptx/thread.h"
#include "tile/softmax.h"

namespace attentile::gpu::hopper {
namespace {

constexpr int kConsumerWarps = 8;
constexpr int kThreads = 3 * tile::kWarpgroupThreads;

// A warp joins the parts of one row, in the order of their keys. A lane has two channels of each
// panel.
template <class Element>
ATTENTILE_DEVICE void merge_row(const TwoSegmentParams& params, TwoSegmentShared<Element>& shared,
                                const TwoSegmentWork& work, int row) {
  constexpr int kConsumers = TwoSegmentShared<Element>::kConsumers;
  constexpr int kPanels = kMaxTwoSegmentDim / kSegmentPanel;
  const int lane = ptx::lane_index();
  float highest = -kInfinity;
  float sum = 0;
  float totals[2 * kPanels]{};
  ATTENTILE_NO_UNROLL
  for (int part = 0; part < params.splits.value(); ++part) {
    const auto read = [&](const uint32_t& word) {
      return ptx::float_of(params.splits.value() > 1 ? ptx::load_remote(word, part) : word);
    };
    const float part_highest = read(shared.row_highest[row]);
    const float part_sums[] = {read(shared.row_sums[0][row]), read(shared.row_sums[1][row])};
    float part_totals[2 * kPanels];
    ATTENTILE_UNROLL
    for (int i = 0; i < 2 * kPanels; ++i) {
      part_totals[i] = read(shared.total(i / 2 % kConsumers, i / 2 / kConsumers, row, lane, i % 2));
    }
    const float top = ptx::max(highest, part_highest);
    const float pivot = top == -kInfinity ? 0.0F : top;
    const float decay = tile::FastMath::exp(highest - pivot);
    const float weight = tile::FastMath::exp(part_highest - pivot);
    highest = top;
    sum = ptx::fma(part_sums[0] + part_sums[1], weight, sum * decay);
    ATTENTILE_UNROLL
    for (int i = 0; i < 2 * kPanels; ++i) {
      totals[i] = ptx::fma(part_totals[i], weight, totals[i] * decay);
    }
  }
  const int32_t index = work.rows.begin + row;
  const float scale =
      params.rows.finish<tile::FastMath>(work.batch, index, highest, sum, lane == 0);
  auto* pairs = reinterpret_cast<uint32_t*>(params.rows.output<Element>(work.batch, index)) + lane;
  ATTENTILE_UNROLL
  for (int i = 0; i < 2 * kPanels; i += 2) {
    if (i / 2 >= params.channel_panels) break;
    pairs[i / 2 * tile::kWarpThreads] =
        ptx::pack<Element>(totals[i] * scale, totals[i + 1] * scale);
  }
}

template <class Element>
ATTENTILE_KERNEL(kThreads)
void two_segment_attention(const ATTENTILE_GRID_CONSTANT TwoSegmentParams params) {
  using Shared = TwoSegmentShared<Element>;
  auto& shared = ptx::shared_storage<Shared>();
  const int warp = tile::warp_index();
  if (warp == 0 && ptx::elect_one()) shared.init_barriers();
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  // Without a cluster, its barrier becomes the block's, which both roles could not reach alike.
  const bool is_split = params.splits.value() > 1;
  if (warp < 4) {
    ptx::shrink_registers<40>();
    if (warp < Shared::kConsumers) TwoSegmentLoader<Element>(params, shared, warp).run();
    if (!is_split) return;
    ptx::sync_warp();
    ptx::share_with_cluster();
    ptx::share_with_cluster();
  } else {
    ptx::grow_registers<232>();
    TwoSegmentConsumer<Element>(params, shared, warp / 4 - 1).run();
    if (is_split) {
      ptx::share_with_cluster();
    } else {
      ptx::named_barrier_sync(1, kConsumerWarps * tile::kWarpThreads);
    }
    const TwoSegmentWork work = params.work(ptx::block_index());
    ATTENTILE_NO_UNROLL
    for (int row = params.splits.remainder(ptx::block_index()) * kConsumerWarps + warp - 4;
         row < work.rows.size(); row += params.splits.value() * kConsumerWarps) {
      merge_row(params, shared, work, row);
    }
    if (is_split) ptx::share_with_cluster();  // no block ends while another still reads its sums
  }
}

}  // namespace

Status launch_two_segment(ptx::Launch launch, attentile_dtype dtype,
                          const TwoSegmentParams& params) {
  static_assert(sizeof(TwoSegmentShared<Bf16>) <= kMostSharedBytes);
  launch.threads = kThreads;
  launch.shared_bytes = sizeof(TwoSegmentShared<Bf16>);
  return dtype == ATTENTILE_DTYPE_BF16 ? ptx::launch<two_segment_attention<Bf16>>(launch, params)
                                       : ptx::launch<two_segment_attention<Fp16>>(launch, params);
}

}  // namespace attentile::gpu::hopper
