// The products of sparse attention's backward pass. A work is 64 heads of one token: it writes
// their d_q, and each entry's term of its key's gradient, 64 entries a step.
//
// Roles. Warpgroup 0 gathers. Warpgroup 1 makes the weights from Q·Kᵀ, while warpgroup 2 makes
// dO·Vᵀ and then the scores' gradients. Each of the two then takes half of the channels, of d_q and
// of the terms.
//
// Memory. Q and dO leave room for one tile of keys. The terms' products do not read it, so they
// come last, and the next tile lands under them. d_q takes 128 registers a thread, so the terms are
// made in slices.
//
// Barriers. Three named ones pass the weights and the scores' gradients between the two consumers.
//
// Bound. The tensor cores, and memory: a step writes as many bytes as it gathers. The terms
// stream through L2, so as to leave the keys there.
#pragma once

#include <cstdint>

#include "gpu/sparse_backward_params.h"
#include "ptx/async_copy.h"
#include "ptx/gather.h"
#include "ptx/math.h"
#include "ptx/streaming.h"
#include "ptx/thread.h"
#include "tile/pipeline.h"
#include "tile/product.h"
#include "tile/store.h"

namespace attentile::gpu::hopper {

inline constexpr int kTermHeads = term_heads(true);
inline constexpr int kTermEntries = 64;  // of a step

template <class Element, int kWidth>
struct TermsShared {
  static constexpr int kWarpRows = 16;

  tile::SharedTile<Element, kTermHeads, kWidth> queries;
  tile::SharedTile<Element, kTermHeads, kLatentChannels> d_outs;
  tile::SharedTile<Element, kTermEntries, kWidth> keys;
  tile::SharedTile<Element, kTermHeads, kTermEntries> weights;
  tile::SharedTile<Element, kTermHeads, kTermEntries> d_scores;
  // These two come with the keys. An entry without a slot has a key of zeros and the row -1.
  int32_t term_rows[kTermEntries];
  uint32_t live[kTermEntries / kWarpRows];  // a bit for each entry that has one
  tile::Pipeline<1> rows_pipeline;          // for Q and dO
  tile::Pipeline<1> keys_pipeline;
};

struct TermsWork {
  ATTENTILE_DEVICE TermsWork(const SparseBackwardParams& params, int32_t index)
      : in_round(params.head_tiles.quotient(index)),
        head_tile(params.head_tiles.remainder(index)),
        token(params.token(in_round)),
        length(ptx::shuffle(static_cast<int32_t>(params.lists.lengths[in_round]), 0)) {}

  ATTENTILE_DEVICE int32_t head(int row) const { return head_tile * kTermHeads + row; }

  int32_t in_round;
  int32_t head_tile;
  TokenPlace token;
  int32_t length;
};

// Each warp fills 16 rows of every tile. It finds and prefetches them before it waits for room.
template <class Element, int kWidth>
class TermsLoader {
 public:
  ATTENTILE_DEVICE TermsLoader(const SparseBackwardParams& params,
                               TermsShared<Element, kWidth>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  ATTENTILE_DEVICE void run() {
    for (int32_t index = ptx::block_index(); index < params_.works(); index += ptx::block_count()) {
      const TermsWork work(params_, index);
      if (work.length == 0) continue;
      prefetch(head_row(work, params_.call.q), kWidth);
      prefetch(head_row(work, params_.call.d_out), kTail);
      prefetch(head_row(work, params_.d_out_tail), kRopeChannels);
      ATTENTILE_NO_UNROLL
      for (int32_t first = 0; first < work.length; first += kTermEntries) {
        load_keys(work, first);
        if (first == 0) load_rows(work);
      }
    }
  }

 private:
  static constexpr int kWarpRows = TermsShared<Element, kWidth>::kWarpRows;
  static constexpr int kTail = OutputRotation::kFirstChannel;

  ATTENTILE_DEVICE int own_row() const { return warp_ * kWarpRows + ptx::lane_index() % kWarpRows; }

  // The address of the lane's own row, or 0 if it has none.
  ATTENTILE_DEVICE uintptr_t head_row(const TermsWork& work, const attentile_input& tensor) const {
    const int32_t head = work.head(own_row());
    const bool exists = head < params_.call.shape.heads;
    const auto address =
        reinterpret_cast<uintptr_t>(work.token.in<Element>(tensor, exists ? head : 0));
    return exists ? address : 0;
  }

  ATTENTILE_DEVICE static void prefetch(uintptr_t own_address, int columns) {
    ptx::prefetch_if(own_address != 0 && ptx::lane_index() < kWarpRows, own_address,
                     columns * sizeof(Element));
  }

  // Eight lanes copy each 128 bytes.
  template <int kColumns>
  ATTENTILE_DEVICE void copy(tile::SharedTile<Element, 64, kColumns>& target,
                             uintptr_t own_address) const {
    const int lane = ptx::lane_index();
    ATTENTILE_NO_UNROLL
    for (int row = lane / 8; row < kWarpRows; row += 4) {
      const uintptr_t source = ptx::shuffle(own_address, row);
      tile::Chunk* const first = target.chunk(warp_ * kWarpRows + row, lane % 8);
      const uintptr_t own = source + lane % 8 * sizeof(tile::Chunk);
      ATTENTILE_UNROLL
      for (int panel = 0; panel < target.kPanels; ++panel) {
        ptx::copy_async(first + panel * 64 * 8, own + panel * tile::kPanelRowBytes, source != 0);
      }
    }
  }

  // The fence is here, since a consumer's would first wait for its stores of terms.
  ATTENTILE_DEVICE static void fill(tile::Pipeline<1>& pipeline, tile::Cursor<1>& at) {
    ptx::wait_for_copies();
    ptx::fence_async_proxy();
    pipeline.fill_without_loads(at);
    at.advance();
  }

  ATTENTILE_DEVICE void load_rows(const TermsWork& work) {
    shared_.rows_pipeline.wait_empty(rows_at_);
    copy(shared_.queries, head_row(work, params_.call.q));
    copy(shared_.d_outs.template columns<kTail>(0), head_row(work, params_.call.d_out));
    copy(shared_.d_outs.template columns<kRopeChannels>(kTail), head_row(work, params_.d_out_tail));
    fill(shared_.rows_pipeline, rows_at_);
  }

  ATTENTILE_DEVICE void load_keys(const TermsWork& work, int32_t first) {
    const InvertedLists& lists = params_.lists;
    const int32_t entry = work.in_round * params_.call.shape.entries + first + own_row();
    const int32_t slot = first + own_row() < work.length ? lists.slots[entry] : TokenSlots::kNone;
    const bool is_live = slot != TokenSlots::kNone;
    const uintptr_t key = is_live ? params_.call.keys.address(slot) : 0;
    const int32_t term_row = is_live ? params_.term_row(entry, work.head_tile) : -1;
    const uint32_t live = ptx::ballot(is_live) & ((1U << kWarpRows) - 1);
    prefetch(key, kWidth);

    shared_.keys_pipeline.wait_empty(keys_at_);
    copy(shared_.keys, key);
    if (ptx::lane_index() < kWarpRows) shared_.term_rows[own_row()] = term_row;
    if (ptx::lane_index() == 0) shared_.live[warp_] = live;
    fill(shared_.keys_pipeline, keys_at_);
  }

  const SparseBackwardParams& params_;
  TermsShared<Element, kWidth>& shared_;
  int warp_;
  tile::Cursor<1> rows_at_;
  tile::Cursor<1> keys_at_;
};

// The rotary channels are shared out too: the first consumer has their terms, the second their d_q.
template <class Element, int kWidth, bool kIsFirst>
class TermsConsumer {
 public:
  ATTENTILE_DEVICE TermsConsumer(const SparseBackwardParams& params,
                                 TermsShared<Element, kWidth>& shared, int warp)
      : params_(params), shared_(shared), first_row_(warp * shared.kWarpRows) {}

  ATTENTILE_DEVICE void run() {
    for (int32_t index = ptx::block_index(); index < params_.works(); index += ptx::block_count()) {
      const TermsWork work(params_, index);
      d_q_.clear();
      if constexpr (kHasRopeDq) rope_d_q_.clear();
      if (work.length > 0) {
        read_statistics(work);
        shared_.rows_pipeline.wait_full(rows_at_);
        ATTENTILE_NO_UNROLL
        for (int32_t left = work.length; left > 0; left -= kTermEntries) step();
        shared_.rows_pipeline.release(rows_at_);
        rows_at_.advance();
      }
      store_d_q(index);
    }
  }

 private:
  using Scores = tile::Accumulator<kTermEntries>;
  using Rounded = tile::Operand<Element, kTermEntries>;
  using TermRows = int32_t[tile::kThreadRows][2];  // of the even and the odd quad of a pair

  static constexpr int kHalf = kLatentChannels / 2;
  static constexpr int kFirstChannel = kIsFirst ? 0 : kHalf;
  static constexpr bool kHasRope = kWidth > kLatentChannels;
  static constexpr bool kHasRopeDq = kHasRope && !kIsFirst;
  static constexpr int kSlice = kHasRopeDq ? 64 : 128;
  static constexpr int kBoth = 2 * tile::kWarpgroupThreads;
  enum Barrier : int { kWeightsAreFree = 1, kWeightsAreReady, kBothAreReady };

  template <int kCount, class Tile>
  ATTENTILE_DEVICE static auto columns(Tile& whole, int first) {
    return whole.template columns<kCount>(first).operand();
  }

  // The first consumer needs only the LSE, and the second only delta.
  ATTENTILE_DEVICE void read_statistics(const TermsWork& work) {
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int32_t head = work.head(tile::thread_row(row));
      const int64_t at = offset_of(params_.rows.strides, work.token.batch, work.token.token, head);
      const uintptr_t address =
          reinterpret_cast<uintptr_t>(params_.rows.statistics) + at * sizeof(RowStatistics) +
          (kIsFirst ? offsetof(RowStatistics, lse) : offsetof(RowStatistics, delta));
      statistics_[row] =
          ptx::load_or(kIsFirst ? kInfinity : 0.0F, head < params_.call.shape.heads, address);
    }
  }

  ATTENTILE_DEVICE void step() {
    if constexpr (!kIsFirst) ptx::named_barrier_arrive(kWeightsAreFree, kBoth);
    shared_.keys_pipeline.wait_full(keys_at_);
    if constexpr (kIsFirst) {
      write_weights();
    } else {
      write_d_scores();
    }
    TermRows term_rows;
    ATTENTILE_UNROLL
    for (int i = 0; i < 2 * tile::kThreadRows; ++i) {
      term_rows[i / 2][i % 2] = shared_.term_rows[(tile::thread_row(i / 2) & ~1) + i % 2];
    }
    ptx::named_barrier_sync(kBothAreReady, kBoth);

    add_to_d_q();
    shared_.keys_pipeline.release(keys_at_);
    keys_at_.advance();
    // Unrolled, two slices would overlap, and spill.
    ATTENTILE_NO_UNROLL
    for (int first = kFirstChannel; first < kFirstChannel + kHalf; first += kSlice) {
      write_slice<kSlice, true>(first, term_rows);
    }
    if constexpr (kHasRope && kIsFirst) {
      write_slice<kRopeChannels, false>(kLatentChannels, term_rows);
    }
  }

  ATTENTILE_DEVICE void write_weights() {
    Scores scores;
    ptx::wgmma_fence();
    tile::start_a_bt(scores, shared_.queries.operand(), shared_.keys.operand());
    const uint32_t live[] = {(shared_.live[0] | shared_.live[1] << 16U) >> tile::first_column(),
                             (shared_.live[2] | shared_.live[3] << 16U) >> tile::first_column()};
    tile::finish<0>(scores);
    scores.for_each([&](float& score, int row, int slot) {
      const int key = tile::slot_offset(slot);
      const float exponent = ptx::fma(score, params_.call.shape.scale, -statistics_[row]);
      score = (live[key / 32] >> key % 32 & 1U) != 0 ? ptx::exp2_saturated(exponent * kLog2E) : 0;
    });
    Rounded weights;
    weights.round_from(scores);
    ptx::named_barrier_sync(kWeightsAreFree, kBoth);
    weights.store(shared_.weights, first_row_);
    ptx::fence_async_proxy();
    ptx::named_barrier_arrive(kWeightsAreReady, kBoth);
  }

  ATTENTILE_DEVICE void write_d_scores() {
    Scores gradients;
    ptx::wgmma_fence();
    tile::start_a_bt(gradients, shared_.d_outs.operand(),
                     columns<kLatentChannels>(shared_.keys, 0));
    tile::finish<0>(gradients);
    gradients.for_each([&](float& d_weight, int row, int) {
      d_weight = (d_weight - statistics_[row]) * params_.call.shape.scale;
    });
    gradients.pin();
    ptx::named_barrier_sync(kWeightsAreReady, kBoth);
    Rounded rounded;
    rounded.load(shared_.weights, first_row_);
    ATTENTILE_UNROLL
    for (int i = 0; i < kTermEntries / 2; ++i) {
      const uint32_t pair = rounded.words[i / 8][i / 2 % 4];
      gradients.sums[i] *= ptx::to_float(Element{static_cast<uint16_t>(pair >> (16 * (i % 2)))});
    }
    rounded.round_from(gradients);
    rounded.store(shared_.d_scores, first_row_);
    ptx::fence_async_proxy();
  }

  ATTENTILE_DEVICE void add_to_d_q() {
    ptx::wgmma_fence();
    tile::start_a_b(d_q_, shared_.d_scores.operand(), columns<kHalf>(shared_.keys, kFirstChannel));
    if constexpr (kHasRopeDq) {
      tile::start_a_b(rope_d_q_, shared_.d_scores.operand(),
                      columns<kRopeChannels>(shared_.keys, kLatentChannels));
    }
    tile::finish<0>(d_q_);
    if constexpr (kHasRopeDq) rope_d_q_.pin();
  }

  // terms = d_scoresᵀ · Q + weightsᵀ · dO
  template <int kColumns, bool kIsValue>
  ATTENTILE_DEVICE void write_slice(int first, const TermRows& term_rows) {
    tile::Accumulator<kColumns> terms;
    const auto add = [&](auto left, auto right, bool accumulate) {
      ATTENTILE_UNROLL
      for (int step = 0; step < kTermHeads / 16; ++step) {
        ptx::wgmma_transposed<Element>(terms.sums, left.rows(step), right.rows(step),
                                       accumulate || step > 0);
      }
    };
    ptx::wgmma_fence();
    add(shared_.d_scores.operand(), columns<kColumns>(shared_.queries, first), false);
    if constexpr (kIsValue) {
      add(shared_.weights.operand(), columns<kColumns>(shared_.d_outs, first), true);
    }
    ptx::wgmma_commit();
    tile::finish<0>(terms);
    store_terms(terms, first, term_rows);
  }

  template <int kColumns>
  ATTENTILE_DEVICE void store_terms(tile::Accumulator<kColumns>& terms, int first,
                                    const TermRows& term_rows) {
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      ATTENTILE_UNROLL
      for (int line = 0; line < kColumns / 64; ++line) {
        tile::Chunk chunks[2];
        ATTENTILE_UNROLL
        for (int word = 0; word < 8; ++word) {
          const int slot = 16 * line + 2 * word;
          chunks[word / 4].words[word % 4] =
              ptx::pack<Element>(terms.at(row, slot), terms.at(row, slot + 1));
        }
        tile::join_lines(chunks[0], chunks[1]);
        ATTENTILE_UNROLL
        for (int side = 0; side < 2; ++side) {
          const int32_t term_row = term_rows[row][side];
          uint16_t* const target =
              params_.terms + int64_t{term_row} * kWidth + first + 8 * (ptx::lane_index() % 8);
          ptx::store_streaming_if(term_row >= 0, target + 64 * line, chunks[side].words);
        }
      }
    }
  }

  ATTENTILE_DEVICE void store_d_q(int32_t index) {
    const TermsWork work(params_, index);
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int32_t head = work.head(tile::thread_row(row));
      const bool exists = head < params_.call.shape.heads;
      auto* const d_q = work.token.in<Element>(params_.call.d_q, exists ? head : 0);
      tile::store_row(d_q + kFirstChannel, exists ? kHalf : 0, d_q_, row, 1);
      if constexpr (kHasRopeDq) {
        tile::store_row(d_q + kLatentChannels, exists ? kRopeChannels : 0, rope_d_q_, row, 1);
      }
    }
  }

  const SparseBackwardParams& params_;
  TermsShared<Element, kWidth>& shared_;
  int first_row_;
  tile::Cursor<1> rows_at_;
  tile::Cursor<1> keys_at_;
  float statistics_[tile::kThreadRows];
  tile::Accumulator<kHalf> d_q_;
  tile::Accumulator<kRopeChannels> rope_d_q_;
};

template <class Element, int kWidth>
ATTENTILE_KERNEL(3 * tile::kWarpgroupThreads)
void write_terms(const ATTENTILE_GRID_CONSTANT SparseBackwardParams params) {
  constexpr int kWarps = tile::kWarpgroupThreads / tile::kWarpThreads;
  auto& shared = ptx::shared_storage<TermsShared<Element, kWidth>>();
  const int warp = tile::warp_index();
  if (warp == 0 && ptx::elect_one()) {
    shared.rows_pipeline.init(2 * kWarps, kWarps);
    shared.keys_pipeline.init(2 * kWarps, kWarps);
    ptx::fence_mbarrier_init();
  }
  ptx::sync_block();
  ptx::wait_for_previous_kernel();

  if (warp < kWarps) {
    ptx::shrink_registers<40>();
    TermsLoader<Element, kWidth>(params, shared, warp).run();
  } else if (warp < 2 * kWarps) {
    ptx::grow_registers<232>();
    TermsConsumer<Element, kWidth, true>(params, shared, warp - kWarps).run();
  } else {
    ptx::grow_registers<232>();
    TermsConsumer<Element, kWidth, false>(params, shared, warp - 2 * kWarps).run();
  }
}

}  // namespace attentile::gpu::hopper
