// What one block of threads does towards d_k and d_v of NSA's selection attention.
#pragma once

#include <cstdint>

#include "gpu/nsa_params.h"
#include "gpu/weights.h"
#include "ptx/gather.h"
#include "ptx/thread.h"
#include "tile/gather.h"
#include "tile/softmax.h"
#include "tile/store.h"

namespace attentile::gpu {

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

  // The token of a column. It starts the read, and does not wait for it.
  ATTENTILE_DEVICE int32_t reader(const KeyGradientParams& params, int32_t column) const {
    const int64_t place = last_place - params.group.quotient(column);
    return ptx::load_or(
        kTokenLimit, column < columns,
        reinterpret_cast<uintptr_t>(params.reader_tokens) + sizeof(int32_t) * place);
  }

  // A warp starts its share of the columns from `first`, each lane with its reader(). Those past
  // the work's are zeros.
  template <int kShare, class Queries, class DOuts>
  ATTENTILE_DEVICE void gather_readers(const KeyGradientParams& params, int32_t first, int warp,
                                       int32_t token, Queries& queries, DOuts& d_outs,
                                       SelectionStatistics* statistics) const {
    const int own = warp * kShare + ptx::lane_index() % kShare;
    // After bad offsets, a reader may be another sequence's.
    const bool exists = token < sequence.queries;
    if (!exists) token = 0;
    const int32_t head = k_head * params.group.value() + params.group.remainder(first + own);
    const auto copy = [&](auto& target, const RowInput& source) {
      tile::gather_rows<kShare>(target, warp * kShare,
                                exists ? source.row(sequence.q_slab, token, head) : nullptr,
                                2 * source.columns);
    };
    copy(queries, params.q);
    copy(d_outs, params.d_out);
    if (ptx::lane_index() >= kShare) return;
    ptx::copy_async(
        &statistics[own],
        reinterpret_cast<uintptr_t>(&params.statistics_of(sequence.q_slab, token, head)), exists);
  }

  // Four warps write one gradient of the span, or of its piece.
  template <class Element, int kWidth>
  ATTENTILE_DEVICE void store(const KeyGradientParams& params, tile::Accumulator<kWidth>& sums,
                              const attentile_output& gradient, int first_column,
                              int channels) const {
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int key = tile::thread_row(row);
      const int used = key < keys.size() ? channels : 0;
      if (piece >= 0) {
        tile::store_sums(params.sums_of(piece, span, key) + first_column, used, sums, row);
      } else {
        tile::store_row(this->template row_in<Element>(gradient, key), used, sums, row, 1);
      }
    }
  }
};

// Turns Sᵀ into Pᵀ, and dPᵀ into dSᵀ less the scale. `own_key` is the thread's first row.
template <int kColumns>
ATTENTILE_DEVICE void differentiate_readers(tile::Accumulator<kColumns>& weights,
                                            tile::Accumulator<kColumns>& d_scores,
                                            const SelectionStatistics* statistics, int32_t own_key,
                                            float scale) {
  const SelectionStatistics* columns = statistics + tile::first_column();
  ATTENTILE_UNROLL
  for (int slot = 0; slot < weights.kSlots; ++slot) {
    const SelectionStatistics column = columns[tile::slot_offset(slot)];
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      float& weight = weights.at(row, slot);
      weight = own_key + 8 * row < column.keys_end
                   ? weight_of(tile::rounded_product(weight, scale), column.lse)
                   : 0.0F;
      d_scores.at(row, slot) = weight * (d_scores.at(row, slot) - column.delta);
    }
  }
}

}  // namespace attentile::gpu
