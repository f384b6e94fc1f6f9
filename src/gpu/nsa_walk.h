// The loader warp of NSA's selection kernels, and what it shares with the other warps. It takes a
// work, finds which blocks any of its tokens lists, and loads each once, in ascending order.
#pragma once

#include <cstdint>

#include "gpu/backward_support.h"
#include "gpu/decode_keys.h"
#include "gpu/nsa_params.h"
#include "gpu/work_queue.h"
#include "ptx/mbarrier.h"
#include "ptx/thread.h"
#include "tile/gather.h"
#include "tile/pipeline.h"
#include "tile/scan.h"
#include "tile/warp_product.h"

namespace attentile::gpu {

struct SelectionWork {
  Sequence sequence;
  Range tokens;  // may begin below 0; none: the schedule has ended
  int32_t head;
  int32_t k_head;
};

// A stage holds either a span of keys, or only the news of the next work.
struct alignas(16) SelectionStep {
  static constexpr uint32_t kOpensWork = 1U << 31U;
  static constexpr uint32_t kIsPlain = 1U << 30U;  // every row of those warps sees all 64 keys

  uint32_t warps;  // a bit for each that has a token which lists the block, and the flags above
  int32_t block;
  int32_t first_key;  // of the tile; a short span may start early, to end with its block
  Range keys;
  uint32_t lost[2];  // a bit for each key whose page is outside the pool
  SelectionWork work;
};

template <class Shape>
struct SelectionShared {
  using Element = typename Shape::Element;
  static constexpr int kKeys = BlockSpans::kMostKeys;
  static constexpr int kRingBytes = (Shape::kHopper ? 200 : 80) * 1024;
  static constexpr int kStages = kRingBytes / (2 * kKeys * (Shape::kHeadDim + Shape::kValueDim));
  static constexpr int kTableBlocks = 1024;
  static constexpr int kMostWarps = selection_warps(0, false);

  tile::SharedTile<Element, kKeys, Shape::kHeadDim> k[kStages];
  tile::SharedTile<Element, kKeys, Shape::kValueDim> v[kStages];
  uint32_t listing_warps[kTableBlocks];
  SelectionStep steps[kStages];
  SelectionWork works[kMostWarps];  // each warp's own copy
  RowStatistics statistics[kMostWarps][tile::kWarpRows / tile::kThreadRows][tile::kThreadRows];
  tile::Pipeline<kStages> pipeline;
};

template <class Shape>
ATTENTILE_DEVICE bool always_gathers(const SelectionParams& params) {
  return !Shape::kHopper || params.pages.entries != nullptr;
}

template <class Shape>
ATTENTILE_DEVICE int step_arrivals(const SelectionParams& params) {
  return always_gathers<Shape>(params) ? kLoaderArrivals : 2;
}

template <class Shape>
class SelectionWalk {
 public:
  using Shared = SelectionShared<Shape>;

  ATTENTILE_DEVICE SelectionWalk(const SelectionParams& params, Shared& shared)
      : params_(params), tiling_(params.schedule.tiling), shared_(shared) {}

  ATTENTILE_DEVICE void run() {
    clear_shared_memory();
    for (WorkQueue<false> queue(params_.schedule);; queue.claim_next()) {
      work_ = queue.current(Shared::kKeys);
      open_work();
      if (!work_.exists()) return;
      keys_end_ = tiling_.band.keys_of(work_.sequence, work_.tokens.end - 1).end;
      const int32_t blocks = params_.lists.block_size().ceil_quotient(keys_end_);
      for (int32_t first = 0; first < blocks; first += Shared::kTableBlocks) {
        const Range window{first, lesser(first + Shared::kTableBlocks, blocks)};
        mark(window);
        load_marked(window);
      }
    }
  }

 private:
  ATTENTILE_DEVICE bool gathers() const { return always_gathers<Shape>(params_); }

  // TMA never fills the rows past a short span.
  ATTENTILE_DEVICE void clear_shared_memory() {
    const int lane = ptx::lane_index();
    for (int at = lane; at < Shared::kTableBlocks; at += tile::kWarpThreads) {
      shared_.listing_warps[at] = 0;
    }
    for (int row = params_.spans.keys() + lane; !gathers() && row < Shared::kKeys;
         row += tile::kWarpThreads) {
      for (auto& keys : shared_.k) keys.zero_row(row);
      for (auto& values : shared_.v) values.zero_row(row);
    }
  }

  ATTENTILE_DEVICE void open_work() {
    shared_.pipeline.wait_empty(at_);
    if (ptx::elect_one()) {
      SelectionStep& step = shared_.steps[at_.stage()];
      step.warps = SelectionStep::kOpensWork;
      step.work = {work_.sequence, work_.tokens, work_.head, work_.k_head};
    }
    shared_.pipeline.fill_without_loads(at_, step_arrivals<Shape>(params_));
    at_.advance();
  }

  ATTENTILE_DEVICE void mark(Range window) {
    constexpr int kInFlight = 6;
    const Divisor& count = params_.lists.count();
    const int32_t heads = tiling_.rows.heads.value();
    const int32_t end = work_.tokens.size() * count.value();
    ptx::sync_warp();
    for (int32_t first = greater(-work_.tokens.begin, 0) * count.value() + ptx::lane_index();
         first < end; first += kInFlight * tile::kWarpThreads) {
      // A lane past the end repeats the last entry, so that no load needs a branch.
      const auto entry = [&](int i) { return lesser(first + i * tile::kWarpThreads, end - 1); };
      int32_t blocks[kInFlight];
      ATTENTILE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int32_t token = work_.tokens.begin + count.quotient(entry(i));
        blocks[i] = params_.lists.block(work_.sequence.q_slab, token, work_.k_head,
                                        count.remainder(entry(i)),
                                        tiling_.band.keys_of(work_.sequence, token).end);
      }
      ATTENTILE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (!window.contains(blocks[i])) continue;
        const int32_t row = count.quotient(entry(i)) * heads;
        ptx::atomic_or(&shared_.listing_warps[blocks[i] - window.begin],
                       ptx::low_bits(ceil_div(row + heads, tile::kWarpRows)) &
                           ~ptx::low_bits(row / tile::kWarpRows));
      }
    }
    ptx::sync_warp();
  }

  // Leaves the table clear.
  ATTENTILE_DEVICE void load_marked(Range window) {
    for (int32_t first = window.begin; first < window.end; first += tile::kWarpThreads) {
      uint32_t& marked = shared_.listing_warps[first - window.begin + ptx::lane_index()];
      const uint32_t own = marked;
      marked = 0;
      for (uint32_t left = ptx::ballot(own != 0); left != 0; left &= left - 1) {
        const int lane = tile::lowest_bit(left);
        const uint32_t warps = ptx::shuffle(own, lane);
        const Range keys = params_.lists.keys_of(first + lane).intersect({0, keys_end_});
        ATTENTILE_NO_UNROLL
        for (int32_t span = 0; span * params_.spans.keys() < keys.size(); ++span) {
          if constexpr (Shape::kHopper) {
            load(first + lane, params_.spans.span(keys, span), warps);
          } else {
            gather(first + lane, params_.spans.span(keys, span), warps);
          }
          at_.advance();
        }
      }
    }
  }

  ATTENTILE_DEVICE void describe(int32_t block, int32_t first_key, Range keys, uint32_t warps,
                                 uint32_t low_lost, uint32_t high_lost) {
    const bool is_plain = keys.size() == Shared::kKeys && work_.common_keys.covers(keys) &&
                          tiling_.rows.heads.value() % tile::kWarpRows == 0 &&
                          (low_lost | high_lost) == 0;
    SelectionStep& step = shared_.steps[at_.stage()];
    step.warps = warps | (is_plain ? SelectionStep::kIsPlain : 0);
    step.block = block;
    step.first_key = first_key;
    step.keys = keys;
    step.lost[0] = low_lost;
    step.lost[1] = high_lost;
  }

  ATTENTILE_DEVICE void load(int32_t block, Range keys, uint32_t warps) {
    // Keys outside the block may be dead, so a short span starts early if there is room for that.
    const Range live = params_.lists.keys_of(block).intersect({0, work_.sequence.keys});
    const int32_t rows = params_.spans.keys();
    const int32_t first = lesser(keys.begin, live.end - rows);
    if (gathers() || greater(first, 0) < live.begin) return gather(block, keys, warps);
    shared_.pipeline.wait_empty(at_);
    if (!ptx::elect_one()) return;
    describe(block, first, keys, warps, 0, 0);
    ptx::Mbarrier& full = shared_.pipeline.full(at_);
    shared_.k[at_.stage()].load(params_.k_map, work_.k_head, first, work_.sequence.k_slab, full,
                                ptx::Eviction::kNormal, rows);
    shared_.v[at_.stage()].load(params_.v_map, work_.k_head, first, work_.sequence.k_slab, full,
                                ptx::Eviction::kNormal, rows);
  }

  ATTENTILE_DEVICE void gather(int32_t block, Range keys, uint32_t warps) {
    const auto key_of = [&](int half) {
      return keys.begin + half * tile::kWarpThreads + ptx::lane_index();
    };
    const auto locate = [&](int half) {
      return params_.pages.locate(work_.sequence.k_slab, lesser(key_of(half), keys.end - 1));
    };
    const KeyPlace places[] = {locate(0), locate(1)};
    uint32_t lost[2];
    shared_.pipeline.wait_empty(at_);
    ATTENTILE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const KeyPlace place = places[half];
      const bool is_live = key_of(half) < keys.end && params_.pages.holds(place);
      lost[half] = ptx::ballot(key_of(half) < keys.end && !is_live);
      const auto copy = [&](auto& target, const RowInput& source) {
        tile::gather_rows<tile::kWarpThreads>(
            target, half * tile::kWarpThreads,
            is_live ? source.row(place.slab, place.token, work_.k_head) : nullptr,
            2 * source.columns);
      };
      copy(shared_.k[at_.stage()], params_.k);
      copy(shared_.v[at_.stage()], params_.v);
    }
    if (ptx::elect_one()) {
      describe(block, keys.begin, keys, warps, lost[0], lost[1]);
      if ((lost[0] | lost[1]) != 0 && params_.error_flag != nullptr) {
        ptx::atomic_or(params_.error_flag, ATTENTILE_BAD_PAGE_TABLE);
      }
    }
    if (gathers()) return hand_over_copies(shared_.pipeline.full(at_));
    ptx::wait_for_copies();
    ptx::fence_async_proxy();
    shared_.pipeline.fill_without_loads(at_, step_arrivals<Shape>(params_));
  }

  const SelectionParams& params_;
  const Tiling& tiling_;
  Shared& shared_;
  tile::Cursor<Shared::kStages> at_;
  Work work_;
  int32_t keys_end_;  // for the work's last token
};

}  // namespace attentile::gpu
