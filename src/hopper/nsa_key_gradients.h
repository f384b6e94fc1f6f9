// d_k and d_v of NSA's selection attention. A block takes one span of 64 keys, and goes through
// the tokens that read it, or through a piece of them where they are many.
//
// Roles. Warpgroup 0 gathers those tokens' rows of Q and dO. The other two take the stages in turn,
// each with sums for all 64 keys, which they join at the end.
//
// Bound. Memory: each (token, block) reads a group's Q and dO. All blocks go from the last token
// back, so that some find them in L2.
#pragma once

#include <cstdint>

#include "hopper/nsa_consumers.h"
#include "hopper/nsa_params.h"
#include "ptx/async_copy.h"
#include "ptx/thread.h"
#include "tile/gather.h"
#include "tile/pipeline.h"
#include "tile/product.h"
#include "tile/store.h"

namespace attentile::hopper {

template <class Shape>
struct KeyGradientShared {
  template <int kRows, int kColumns>
  using Tile = tile::SharedTile<typename Shape::Element, kRows, kColumns>;
  static constexpr int kKeys = BlockSpans::kMostKeys;
  static constexpr int kColumns = Shape::kHeadDim > 128 ? 32 : 64;  // as registers allow
  static constexpr int kStages = Shape::kHeadDim == 128 ? 4 : 8;    // even, so each has one reader

  struct Ring {
    Tile<kColumns, Shape::kHeadDim> queries[kStages];
    Tile<kColumns, Shape::kValueDim> d_outs[kStages];
  };

  union {
    Ring ring;
    float passed[(Shape::kHeadDim + Shape::kValueDim) / 2][tile::kWarpgroupThreads];
  };
  Tile<kKeys, Shape::kHeadDim> keys;
  Tile<kKeys, Shape::kValueDim> values;
  SelectionStatistics statistics[kStages][kColumns];
  tile::Pipeline<kStages> pipeline;
};

// One span of a block of one key head.
struct OwnedSpan {
  OwnedSpan() = default;

  ATTENTILE_DEVICE OwnedSpan(const KeyGradientParams& params, int32_t owner, int32_t span)
      : k_head(owner / params.block_count), span(span), readers(params.readers[owner]) {
    const auto [batch, first_key] = params.blocks.tile(owner % params.block_count);
    sequence = params.sequences[batch];
    keys = params.spans.span({first_key, first_key + params.blocks.tile_tokens()}, span)
               .intersect({0, sequence.keys});
  }

  template <class Element>
  ATTENTILE_DEVICE Element* row_in(const attentile_output& gradient, int32_t key) const {
    return static_cast<Element*>(gradient.data) +
           offset_of(gradient.strides, sequence.k_slab, keys.begin + key, k_head);
  }

  int32_t k_head;
  int32_t span;
  Readers readers;
  Sequence sequence;
  Range keys;
};

// Pieces are the longest works, and so have the first blocks.
struct KeyGradientWork : OwnedSpan {
  int32_t piece;       // among all, or -1 if the work has all readers
  int32_t last_place;  // among the readers' tokens
  int32_t columns;

  // Has no keys if there is nothing to do.
  ATTENTILE_DEVICE static KeyGradientWork of_block(const KeyGradientParams& params) {
    const int32_t index = ptx::block_index() / params.spans.count();
    const bool is_piece = index < params.most_pieces;
    if (is_piece && static_cast<uint32_t>(index) >= params.claimed[1]) return {};
    const OwnedSpan span(params, is_piece ? params.piece_owners[index] : index - params.most_pieces,
                         ptx::block_index() % params.spans.count());
    const Readers& readers = span.readers;
    if (!is_piece && readers.pieces > 1) return {};
    const uint32_t share = ceil_div(readers.count, greater(readers.pieces, 1U));
    const uint32_t begin =
        lesser(is_piece ? (index - readers.first_piece) * share : 0, readers.count);
    const uint32_t end = lesser(begin + share, readers.count);
    return {span, is_piece ? index : -1, static_cast<int32_t>(readers.first + end) - 1,
            static_cast<int32_t>(end - begin) * params.group.value()};
  }
};

// Each warp fills a quarter of every stage. Columns past the work's are zeros.
template <class Shape>
ATTENTILE_DEVICE void gather_readers(const KeyGradientParams& params, const KeyGradientWork& work,
                                     KeyGradientShared<Shape>& shared, int warp) {
  using Shared = KeyGradientShared<Shape>;
  constexpr int kWarpColumns = Shared::kColumns / 4;
  const int own = warp * kWarpColumns + ptx::lane_index() % kWarpColumns;
  const auto token_of = [&](int32_t column) {
    const int64_t place = work.last_place - params.group.quotient(column);
    return ptx::load_or(
        kTokenLimit, column < work.columns,
        reinterpret_cast<uintptr_t>(params.reader_tokens) + sizeof(int32_t) * place);
  };
  const int32_t slab = work.sequence.q_slab;
  int32_t next = token_of(own);
  tile::Cursor<Shared::kStages> at;
  ATTENTILE_NO_UNROLL
  for (int32_t first = 0; first < work.columns; first += Shared::kColumns, at.advance()) {
    // After bad offsets, a reader may be another sequence's.
    const bool exists = next < work.sequence.queries;
    const int32_t token = exists ? next : 0;
    const int32_t head = work.k_head * params.group.value() + params.group.remainder(first + own);
    next = token_of(first + Shared::kColumns + own);
    const auto copy = [&](auto& target, const NsaRows& source) {
      tile::gather_rows<kWarpColumns>(target, warp * kWarpColumns,
                                      exists ? source.row(slab, token, head) : nullptr,
                                      2 * source.columns);
    };
    shared.pipeline.wait_empty(at);
    copy(shared.ring.queries[at.stage()], params.q);
    copy(shared.ring.d_outs[at.stage()], params.d_out);
    if (ptx::lane_index() < kWarpColumns) {
      ptx::copy_async(&shared.statistics[at.stage()][own],
                      reinterpret_cast<uintptr_t>(&params.statistics_of(slab, token, head)),
                      exists);
    }
    ptx::arrive_after_copies(shared.pipeline.full(at));
  }
  ptx::wait_for_copies();
}

template <class Shape>
class KeyGradientConsumer {
 public:
  using Shared = KeyGradientShared<Shape>;

  ATTENTILE_DEVICE KeyGradientConsumer(const KeyGradientParams& params, Shared& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  // The work is found again for the end, which spares the loop its registers.
  ATTENTILE_DEVICE void run(const KeyGradientWork& work) {
    load_keys(work);
    d_k_.clear();
    d_v_.clear();
    const int32_t own_key = work.keys.begin + tile::thread_row(0);
    if (is_second()) at_.advance();
    ATTENTILE_NO_UNROLL
    for (int32_t left = ptx::shuffle(work.columns, 0) - (is_second() ? kColumns : 0); left > 0;
         left -= 2 * kColumns) {
      step(own_key);
      at_.advance();
      at_.advance();
    }
    sync_both();
    if (is_second()) {
      finish(d_k_, 0, d_v_, Shape::kHeadDim / 2, params_.d_v, params_.k.columns, params_.v.columns,
             1);
    } else {
      finish(d_v_, Shape::kHeadDim / 2, d_k_, 0, params_.d_k, 0, params_.k.columns, params_.scale);
    }
  }

 private:
  using Element = typename Shape::Element;
  static constexpr int kColumns = Shared::kColumns;

  ATTENTILE_DEVICE bool is_second() const { return warp_ >= 4; }
  ATTENTILE_DEVICE static void sync_both() {
    ptx::named_barrier_sync(1, 2 * tile::kWarpgroupThreads);
  }

  ATTENTILE_DEVICE void load_keys(const KeyGradientWork& work) {
    const int32_t key = work.keys.begin + 8 * warp_ + ptx::lane_index() % 8;
    const auto copy = [&](auto& target, const NsaRows& source) {
      tile::gather_rows<8>(
          target, 8 * warp_,
          key < work.keys.end ? source.row(work.sequence.k_slab, key, work.k_head) : nullptr,
          2 * source.columns);
    };
    copy(shared_.keys, params_.k);
    copy(shared_.values, params_.v);
    ptx::wait_for_copies();
    ptx::fence_async_proxy();
    sync_both();
  }

  ATTENTILE_DEVICE void step(int32_t own_key) {
    shared_.pipeline.wait_full(at_);
    ptx::fence_async_proxy();
    const auto queries = shared_.ring.queries[0].operand().in_stage(at_.stage());
    const auto d_outs = shared_.ring.d_outs[0].operand().in_stage(at_.stage());
    tile::Accumulator<kColumns> weights;
    tile::Accumulator<kColumns> d_scores;
    ptx::wgmma_fence();
    tile::start_a_bt(weights, shared_.keys.operand(), queries);
    tile::start_a_bt(d_scores, shared_.values.operand(), d_outs);
    tile::finish<0>(weights);
    d_scores.pin();

    const SelectionStatistics* columns = shared_.statistics[at_.stage()] + tile::first_column();
    ATTENTILE_UNROLL
    for (int slot = 0; slot < weights.kSlots; ++slot) {
      const SelectionStatistics column = columns[tile::slot_offset(slot)];
      ATTENTILE_UNROLL
      for (int row = 0; row < tile::kThreadRows; ++row) {
        float& weight = weights.at(row, slot);
        weight = own_key + 8 * row < column.keys_end
                     ? selection_weight(weight, params_.scale, column.lse)
                     : 0.0F;
        d_scores.at(row, slot) = weight * (d_scores.at(row, slot) - column.delta);
      }
    }
    tile::Operand<Element, kColumns> rounded_weights;
    tile::Operand<Element, kColumns> rounded_d_scores;
    rounded_weights.round_from(weights);
    rounded_d_scores.round_from(d_scores);
    ptx::wgmma_fence();
    tile::start_a_b(d_v_, rounded_weights, d_outs, true);
    tile::start_a_b(d_k_, rounded_d_scores, queries, true);
    tile::finish<0>(d_k_);
    d_v_.pin();
    shared_.pipeline.release(at_);
  }

  // Hands one gradient's sums to the other consumer, and completes and writes the other gradient.
  template <int kGiven, int kKept>
  ATTENTILE_DEVICE void finish(tile::Accumulator<kGiven>& given, int given_at,
                               tile::Accumulator<kKept>& kept, int kept_at,
                               const attentile_output& gradient, int first_column, int columns,
                               float scale) {
    const int thread = ptx::thread_index() % tile::kWarpgroupThreads;
    ATTENTILE_UNROLL
    for (int i = 0; i < kGiven / 2; ++i) shared_.passed[given_at + i][thread] = given.sums[i];
    sync_both();
    ATTENTILE_UNROLL
    for (int i = 0; i < kKept / 2; ++i) {
      kept.sums[i] = (kept.sums[i] + shared_.passed[kept_at + i][thread]) * scale;
    }
    const KeyGradientWork work = KeyGradientWork::of_block(params_);
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int key = tile::thread_row(row);
      const int used = key < work.keys.size() ? columns : 0;
      if (work.piece >= 0) {
        tile::store_sums(params_.sums_of(work.piece, work.span, key) + first_column, used, kept,
                         row);
      } else {
        tile::store_row(work.row_in<Element>(gradient, key), used, kept, row, 1);
      }
    }
  }

  const KeyGradientParams& params_;
  Shared& shared_;
  int warp_;
  tile::Cursor<Shared::kStages> at_;
  tile::Accumulator<Shape::kHeadDim> d_k_;
  tile::Accumulator<Shape::kValueDim> d_v_;
};

}  // namespace attentile::hopper
