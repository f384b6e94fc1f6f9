// Sparse attention for tiles of 64 heads: one block for each multiprocessor.
//
// Roles. Warpgroup 0 gathers 64 keys a step (sparse_loader.h). Warpgroup 1 turns them into weights.
// Warpgroups 2 and 3 multiply those by the values, for half of the channels each.
//
// Memory. Half of Q is in registers, which leaves room for a ring of two and a half tiles of keys.
// A tile's weights take the place of its rotated channels.
//
// Barriers. The output warps release a tile, since they finish with it last. Its weights are
// announced late, once most or all of the next tile's Q·Kᵀ has been issued, so that their product
// with the values keeps the tensor cores busy under that tile's softmax.
//
// Segments. With 512-wide keys in two segments, the rows may be the heads of several tokens.
//
// Pairs. Two blocks with neighbouring tiles of heads can share the widening of quantised keys.
// Their loaders are the bound, so weights are announced for each half of the values, and at once
// for the first.
//
// Bound. The tensor cores and the card's power.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/sparse_params.h"
#include "gpu/sparse_rotation.h"
#include "hopper/sparse_fp8_loader.h"
#include "hopper/sparse_queries.h"
#include "hopper/sparse_ring.h"
#include "hopper/sparse_v4_loader.h"
#include "ptx/global.h"
#include "ptx/remote.h"
#include "ptx/streaming.h"
#include "ptx/thread.h"
#include "tile/pipeline.h"
#include "tile/product.h"
#include "tile/softmax.h"
#include "tile/store.h"

namespace attentile::gpu::hopper {

template <class Config>
struct ManyHeadsShared {
  using Element = typename Config::Element;
  static constexpr int kTiles = WideCursor::kExtras;
  static constexpr int kAnnouncements = kTiles * (Config::kPaired ? 2 : 1);

  SparseRing<Element> ring;
  tile::SharedTile<Element, Config::kHeads, kHalfChannels> first_queries;
  union {
    tile::SharedTile<Element, Config::kHeads, kRopeChannels> rope_queries;
    struct {
      SlotBatch batch;
      float sinks[Config::kHeads];
    } segments;
  };
  float owed_factors[kTiles][Config::kHeads];   // to the output, before these weights
  float output_scales[kTiles][Config::kHeads];  // after them, if they are the work's last
  SparseHandOver<Config> hand_over;
  ptx::Mbarrier weighted[kAnnouncements];
  ptx::Mbarrier queries_landed;

  ATTENTILE_DEVICE auto& half(const WideCursor& at, int index) {
    return ring.halves[at.half(index).stage()];
  }
};

template <class Config>
ATTENTILE_DEVICE int32_t work_after(int32_t work, const TileNote& last) {
  const bool repeats = Config::kSegments && ptx::any_lane(last.ends_work == TileNote::kAndAgain);
  return repeats ? work : work + ptx::block_count();
}

template <class Config>
class ManyHeadsScorer {
 public:
  using Params = typename Config::Params;

  ATTENTILE_DEVICE ManyHeadsScorer(const Params& params, ManyHeadsShared<Config>& shared, int warp)
      : params_(params),
        shared_(shared),
        first_row_(tile::kWarpgroupRows / kWarpgroupWarps * warp) {}

  ATTENTILE_DEVICE void run() {
    Queries(params_, ptx::block_index()).template prefetch<Config::kHeads>();
    ptx::wait_for_previous_kernel();
    for (int32_t work = ptx::block_index(); work < params_.tiling.works;) {
      take_queries(Queries(params_, work));
      softmax_.clear();
      largest_[0] = largest_[1] = -kInfinity;
      for (bool follows_another = false; !weigh(work, follows_another); follows_another = true) {
        at_.advance();
      }
      finish_rows(params_.work(work));
      work = work_after<Config>(work, shared_.hand_over.note(at_));
      announce_weights();
      if constexpr (Config::kPaired) announce_weights();
      at_.advance();
    }
  }

 private:
  using Element = typename Config::Element;
  using Queries = SparseQueries<Params>;
  using Scores = tile::Accumulator<kListBlock>;
  // A loader of quantised keys needs those registers more.
  static constexpr bool kRopeInRegisters = !Config::kSegments && !Config::kQuantised;
  static constexpr bool kRopeInShared = !Config::kSegments && Config::kQuantised;

  ATTENTILE_DEVICE static void sync() { ptx::named_barrier_sync(1, tile::kWarpgroupThreads); }

  ATTENTILE_DEVICE int own_row(int row) const {
    return first_row_ + ptx::lane_index() / 4 + 8 * row;
  }

  ATTENTILE_DEVICE void take_queries(const Queries& queries) {
    if (Config::kStreamsQueries && first_row_ == 0 && ptx::elect_one()) {
      queries.stream(shared_.first_queries, shared_.queries_landed);
    }
    queries.request(second_queries_, Config::first_channel(1));
    if constexpr (kRopeInRegisters) {
      rope_queries_ = {};
      if (params_.has_rope) queries.request(rope_queries_, kLatentChannels);
    } else if constexpr (kRopeInShared) {
      queries.request(shared_.rope_queries, kLatentChannels);
    }
    if constexpr (!Config::kStreamsQueries)
      queries.request(shared_.first_queries, Config::first_channel(0));
    if constexpr (Config::kSegments) take_sinks(queries.work());
    Queries::arrange(second_queries_);
    if constexpr (kRopeInRegisters) Queries::arrange(rope_queries_);
    if constexpr (Config::kStreamsQueries) {
      ptx::mbarrier_wait(shared_.queries_landed, queries_at_.parity());
      queries_at_.advance();
    } else {
      ptx::wait_for_copies();
      sync();
    }
  }

  // Works are short here, so their ends must not wait for a load.
  ATTENTILE_DEVICE void take_sinks(const SparseWork& work) {
    const int own = first_row_ + ptx::lane_index() % 16;
    const TileRow row = params_.row(work, own);
    if (row.exists && ptx::lane_index() < 16) {
      shared_.segments.sinks[own] = params_.results.sink(row.head);
    }
  }

  ATTENTILE_DEVICE void announce_weights() {
    ptx::mbarrier_arrive_as_warp(shared_.weighted[weighted_at_.stage()]);
    weighted_at_.advance();
  }

  // The slower product, with Q in shared memory, comes first: the second half is the last to land.
  ATTENTILE_DEVICE void start_scores(Scores& scores, bool owes_weights) {
    static_assert(!Config::kPaired || Config::kQuantised, "only those have fenced their weights");
    if (Config::kPaired && owes_weights) announce_weights();
    shared_.hand_over.wait_full(at_, 0);
    ptx::wgmma_fence();
    tile::start_a_bt(scores, shared_.first_queries.operand(), shared_.half(at_, 0).operand());
    const auto rope = shared_.ring.extras[at_.extra()].operand();
    if constexpr (kRopeInShared) {
      tile::start_a_bt(scores, shared_.rope_queries.operand(), rope, true);
    } else if (has_rope(params_)) {
      ptx::wgmma_fence();
      tile::start_a_bt(scores, rope_queries_, rope, true);
    }
    shared_.hand_over.wait_full(at_, 1);
    tile::start_a_bt_in_two(scores, second_queries_, shared_.half(at_, 1), [&] {
      if (!Config::kQuantised && owes_weights) announce_weights();
    });
    if (Config::kQuantised && owes_weights) announce_weights();
  }

  ATTENTILE_DEVICE static void hide_dead_keys(Scores& scores,
                                              const TileNote (&notes)[tile::kThreadRows]) {
    const int first = tile::first_column();
    const uint32_t live[][2] = {{notes[0].live[0] >> first, notes[0].live[1] >> first},
                                {notes[1].live[0] >> first, notes[1].live[1] >> first}};
    scores.for_each([&](float& score, int row, int slot) {
      const int key = tile::slot_offset(slot);
      if ((live[row][key / 32] >> key % 32 & 1U) == 0) score = -kInfinity;
    });
  }

  ATTENTILE_DEVICE TileNote note(int row) const {
    int token = 0;
    if constexpr (Config::kSegments) token = params_.tile_token(own_row(row));
    return shared_.hand_over.note(at_, 0, token);
  }

  // Returns whether the tile is the work's last.
  ATTENTILE_DEVICE bool weigh(int32_t work, bool follows_another) {
    Scores scores;
    start_scores(scores, follows_another);
    const TileNote notes[] = {note(0), note(1)};
    const bool ends_work = ptx::any_lane(notes[0].ends_work != 0);
    const bool has_dead_keys = ptx::any_lane(
        (notes[0].live[0] & notes[0].live[1] & notes[1].live[0] & notes[1].live[1]) != ~0U);
    if (const int32_t next = work + ptx::block_count(); ends_work && next < params_.tiling.works) {
      Queries(params_, next).template prefetch<Config::kHeads>();
    }
    tile::finish<0>(scores);

    if (has_dead_keys) hide_dead_keys(scores, notes);
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows && !Config::kSegments; ++row) {
      largest_[row] = ptx::max(largest_[row], tile::thread_max(scores, row));
    }
    softmax_.update(scores, params_.scale);
    softmax_.exponentiate(scores, params_.scale);
    tile::Operand<Element, kListBlock> weights;
    weights.round_from(scores);
    sync();  // no warp still reads the rotated channels, or the queries
    weights.store(shared_.ring.extras[at_.extra()], first_row_);
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      shared_.owed_factors[at_.extra()][own_row(row)] = softmax_.owed_factor(row);
    }
    // Otherwise the wait for the next tile has one.
    if (Config::kQuantised || ends_work) ptx::fence_async_proxy();
    return ends_work;
  }

  ATTENTILE_DEVICE void finish_rows(const SparseWork& work) {
    const float to_logit = params_.scale.to_logit;
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const KeySums sums{tile::rounded_product(softmax_.reference(row), to_logit),
                         softmax_.sum(row), tile::quad_max(largest_[row]) * to_logit};
      const TileRow own = params_.row(work, own_row(row));
      if (!own.exists || tile::lane_in_quad() != 0) continue;
      if (Config::kSegments && note(row).position == TileNote::kOtherSequence) continue;
      if (params_.tiling.is_split()) {
        params_.part_sums[params_.tiling.part_row(own.part, own.head)] = sums;
      } else {
        const float sink = Config::kSegments ? shared_.segments.sinks[own_row(row)]
                                             : params_.results.sink(own.head);
        shared_.output_scales[at_.extra()][own_row(row)] =
            params_.results.template finish<tile::FastMath>(own.token, own.head, sums, true, sink);
      }
    }
  }

  const Params& params_;
  ManyHeadsShared<Config>& shared_;
  int first_row_;
  SparseCursor at_;
  tile::Cursor<ManyHeadsShared<Config>::kAnnouncements> weighted_at_;
  tile::Cursor<1> queries_at_;
  tile::OnlineSoftmax softmax_;
  float largest_[tile::kThreadRows];  // no call with segments asks for it
  tile::Operand<Element, kRopeChannels> rope_queries_;
  tile::Operand<Element, kHalfChannels> second_queries_;
};

// Takes a quarter of the values' channels from each half, so that the first comes free early.
template <class Config>
class ManyHeadsOutput {
 public:
  using Params = typename Config::Params;

  ATTENTILE_DEVICE ManyHeadsOutput(const Params& params, ManyHeadsShared<Config>& shared,
                                   int warpgroup)
      : params_(params), shared_(shared), warpgroup_(warpgroup) {}

  ATTENTILE_DEVICE void run() {
    ptx::wait_for_previous_kernel();
    for (int32_t work = ptx::block_index(); work < params_.tiling.works;
         work = work_after<Config>(work, last_note(0))) {
      output_.clear();
      for (bool is_first = true; !add_tile(is_first); is_first = false) release_tile();
      const float* scales = shared_.output_scales[at_.extra()];
      const float upper = scales[tile::thread_row(0)];
      const float lower = scales[tile::thread_row(1)];
      release_tile();
      if constexpr (Config::kSegments) {
        // The half without rotated channels goes first, which frees registers for the angles.
        const SparseWork own = params_.work(work);
        store<1>(own, 0, upper);
        store<1>(own, 1, lower);
        if (warpgroup_ == 1) turn_back();
        store<0>(own, 0, upper);
        store<0>(own, 1, lower);
      } else {
        store<0, 1>(params_.work(work), 0, upper);
        store<0, 1>(params_.work(work), 1, lower);
      }
    }
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kQuarter = kHalfChannels / 2;

  ATTENTILE_DEVICE auto& quarter(int half) {
    return output_.template columns<kQuarter>(half * kQuarter);
  }

  // Of the tile that was just released.
  ATTENTILE_DEVICE const TileNote& last_note(int row) const {
    int token = 0;
    if constexpr (Config::kSegments) token = params_.tile_token(tile::thread_row(row));
    return shared_.hand_over.note(at_, SparseCursor::kNotes - 1, token);
  }

  ATTENTILE_DEVICE void release_tile() {
    shared_.hand_over.release(at_, 1);
    at_.advance();
  }

  ATTENTILE_DEVICE void wait_for_weights() {
    ptx::mbarrier_wait(shared_.weighted[weighted_at_.stage()], weighted_at_.parity());
    weighted_at_.advance();
  }

  // Returns whether the tile is the work's last.
  ATTENTILE_DEVICE bool add_tile(bool is_first) {
    wait_for_weights();
    const bool ends_work = ptx::any_lane(shared_.hand_over.note(at_).ends_work != 0);
    const float* owed = shared_.owed_factors[at_.extra()];
    const float factors[] = {owed[tile::thread_row(0)], owed[tile::thread_row(1)]};
    if (!is_first && ptx::any_lane(factors[0] != 1 || factors[1] != 1)) {
      output_.for_each([&](float& value, int row, int) { value *= factors[row]; });
    }
    output_.pin();
    const auto weights = shared_.ring.extras[at_.extra()].operand();
    const auto start = [&](int half) {
      auto& values = shared_.half(at_, half).template columns<kQuarter>(warpgroup_ * kQuarter);
      tile::start_a_b(quarter(half), weights, values.operand());
    };
    ptx::wgmma_fence();
    start(0);
    if constexpr (!Config::kPaired) start(1);
    tile::finish<Config::kPaired ? 0 : 1>(quarter(0));
    shared_.hand_over.release(at_, 0);
    if constexpr (Config::kPaired) {
      wait_for_weights();
      ptx::wgmma_fence();
      start(1);
    }
    tile::finish<0>(quarter(1));
    return ends_work;
  }

  ATTENTILE_DEVICE void store_quarter(Element* target, bool exists, int half, int row,
                                      float scale) {
    auto& source = quarter(half);
    tile::Chunk* const first = reinterpret_cast<tile::Chunk*>(target) + tile::lane_in_quad();
    ATTENTILE_UNROLL
    for (int group = 0; group < kQuarter / 32; ++group) {
      tile::Chunk chunk;
      ATTENTILE_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int slot = 8 * group + 2 * word;
        chunk.words[word] =
            ptx::pack<Element>(source.at(row, slot) * scale, source.at(row, slot + 1) * scale);
      }
      tile::transpose_quad(chunk);
      ptx::store_streaming_if(exists, first + 4 * group, chunk.words);
    }
  }

  // The rotation is linear, so each part of a split takes its own.
  ATTENTILE_DEVICE void turn_back() {
    constexpr int kPairs = OutputRotation::kPairs / 4;  // of a thread's row
    OutputRotation::Angle angles[tile::kThreadRows][kPairs];
    const int32_t positions[] = {last_note(0).position, last_note(1).position};
    if (!params_.rotation.turns(greater(positions[0], positions[1]))) return;
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      // A row that saw nothing is zero at any angle.
      const int32_t position = positions[row] >= 0 ? positions[row] : positions[1 - row];
      load_angles<Element>(params_.rotation, position, tile::lane_in_quad(), 4, angles[row]);
    }
    auto& rotated = quarter(0).template columns<kRopeChannels>(kQuarter - kRopeChannels);
    ATTENTILE_UNROLL
    for (int i = 0; i < tile::kThreadRows * kPairs; ++i) {
      const OutputRotation::Angle& angle = angles[i % 2][i / 2];
      float& even = rotated.at(i % 2, i / 2 * 2);
      float& odd = rotated.at(i % 2, i / 2 * 2 + 1);
      const float first = even;
      even = angle.even(first, odd);
      odd = angle.odd(odd, first);
    }
  }

  template <int... kHalves>
  ATTENTILE_DEVICE void store(const SparseWork& work, int row, float scale) {
    const int first_channel = warpgroup_ * kQuarter;
    const TileRow given = params_.row(work, tile::thread_row(row));
    const bool exists =
        given.exists && !(Config::kSegments && last_note(row).position == TileNote::kOtherSequence);
    const TileRow own = exists ? given : params_.row(work, 0);
    if (params_.tiling.is_split()) {
      float* const target = params_.part_values +
                            params_.tiling.part_row(own.part, own.head) * kLatentChannels +
                            first_channel;
      (tile::store_sums(target + Config::first_channel(kHalves), exists ? kQuarter : 0,
                        quarter(kHalves), row),
       ...);
    } else {
      Element* const target =
          params_.results.template output<Element>(own.token, own.head) + first_channel;
      (store_quarter(target + Config::first_channel(kHalves), exists, kHalves, row, scale), ...);
    }
  }

  const Params& params_;
  ManyHeadsShared<Config>& shared_;
  int warpgroup_;
  SparseCursor at_;
  tile::Cursor<ManyHeadsShared<Config>::kAnnouncements> weighted_at_;
  tile::Accumulator<kHalfChannels> output_;
};

template <class Config>
ATTENTILE_KERNEL(4 * tile::kWarpgroupThreads)
void sparse_many_heads(const ATTENTILE_GRID_CONSTANT typename Config::Params params) {
  constexpr bool kIsLight = !Config::kSegments && !Config::kQuantised;
  constexpr int kLoaderRegisters = kIsLight ? 40 : 64;
  constexpr int kOutputRegisters = 160;
  auto& shared = ptx::shared_storage<ManyHeadsShared<Config>>();
  const int warp = tile::warp_index();
  if (warp == 0 && ptx::elect_one()) {
    shared.hand_over.init((Config::kPaired ? 4 : 2) * kWarpgroupWarps);
    for (ptx::Mbarrier& barrier : shared.weighted) ptx::mbarrier_init(barrier, kWarpgroupWarps);
    ptx::mbarrier_init(shared.queries_landed, 1);
    ptx::fence_mbarrier_init();
  }
  if constexpr (Config::kPaired) {
    ptx::share_with_cluster();
  } else {
    ptx::sync_block();
  }

  if (warp < 4) {
    ptx::shrink_registers<kLoaderRegisters>();
    if constexpr (Config::kSegments) {
      load_segments<Config>(params, shared.ring, shared.hand_over, shared.segments.batch, warp);
    } else {
      load_listed_keys<Config, 1>(params, shared.ring, shared.hand_over, warp);
    }
  } else if (warp < 8) {
    if constexpr (kIsLight) ptx::grow_registers<152>();
    ManyHeadsScorer<Config>(params, shared, warp - 4).run();
  } else {
    ptx::grow_registers<kOutputRegisters>();
    ManyHeadsOutput<Config>(params, shared, warp / 4 - 2).run();
  }
  if constexpr (Config::kPaired) ptx::sync_cluster();  // the partner still releases tiles here
}

}  // namespace attentile::gpu::hopper
