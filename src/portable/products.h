// A warp's products by mma.sync, for one or several tiles of 16 rows. Several share each load of
// the right operand, and it is those loads that bound a product. All rows count from multiples
// of 8.
#pragma once

#include <cstdint>

#include "ptx/matrix.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/shared.h"
#include "tile/warp_product.h"

namespace attentile::gpu::portable {

using tile::kThreadRows;
using tile::kWarpRows;
using tile::kWarpThreads;

// The thread's rows among its warp's 16.
ATTENTILE_DEVICE int row_in_warp(int row) { return ptx::lane_index() / 4 + 8 * row; }

// A left operand: 16 rows by the 16 columns of `step`.
template <class Tile>
ATTENTILE_DEVICE void load_left(uint32_t (&words)[4], Tile& source, int first_row, int step) {
  const int lane = ptx::lane_index();
  ptx::load_matrices(words, source.chunk(lane % 16, 2 * step + lane / 16) + 8 * first_row);
}

// The transpose of that square.
template <class Tile>
ATTENTILE_DEVICE void load_left_transposed(uint32_t (&words)[4], Tile& source, int first_row,
                                           int step) {
  const int lane = ptx::lane_index();
  ptx::load_matrices_transposed(
      words, source.chunk(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2) + 8 * first_row);
}

template <class Element, int kColumns, class Tile>
ATTENTILE_DEVICE void load_operand(tile::Operand<Element, kColumns>& operand, Tile& source,
                                   int first_row, int first_step = 0) {
  ATTENTILE_UNROLL
  for (int step = 0; step < operand.kSteps; ++step) {
    load_left(operand.words[step], source, first_row, first_step + step);
  }
}

template <class Element, int kColumns, class Tile>
ATTENTILE_DEVICE void store_operand(const tile::Operand<Element, kColumns>& operand, Tile& target,
                                    int first_row, int first_step = 0) {
  const int lane = ptx::lane_index();
  ATTENTILE_UNROLL
  for (int i = 0; i < 4 * operand.kSteps; ++i) {
    tile::Chunk* chunk =
        target.chunk(lane / 4, 2 * first_step + i / 2) + 8 * (first_row + i % 2 * 8);
    chunk->words[lane % 4] = operand.words[i / 4][i % 4];
  }
}

// results[t] += left[t] · bᵀ, over the 16 columns of b's `step`.
template <class Element, int kTiles, int kColumns, class Tile>
ATTENTILE_DEVICE void add_step_a_bt(tile::Accumulator<kColumns> (&results)[kTiles],
                                    const uint32_t (&left)[kTiles][4], Tile& b, int b_row, int step,
                                    int lane) {
  const tile::Chunk* own = b.chunk(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2) + 8 * b_row;
  ATTENTILE_UNROLL
  for (int sixteenth = 0; sixteenth < kColumns / 16; ++sixteenth) {
    uint32_t words[4];
    ptx::load_matrices(words, own + 8 * 16 * sixteenth);
    ATTENTILE_UNROLL
    for (int t = 0; t < kTiles; ++t) {
      tile::add_product<Element>(results[t], 2 * sixteenth, left[t], words[0], words[1]);
      tile::add_product<Element>(results[t], 2 * sixteenth + 1, left[t], words[2], words[3]);
    }
  }
}

// results[t] += a's rows from a_row + 16 t, times the transpose of b's rows from b_row.
template <class Element, int kTiles, int kColumns, int kRows, int kDepth, class Tile>
ATTENTILE_DEVICE void add_a_bt(tile::Accumulator<kColumns> (&results)[kTiles],
                               tile::SharedTile<Element, kRows, kDepth>& a, int a_row, Tile& b,
                               int b_row) {
  const int lane = ptx::lane_index();
  ATTENTILE_UNROLL
  for (int step = 0; step < kDepth / 16; ++step) {
    uint32_t left[kTiles][4];
    ATTENTILE_UNROLL
    for (int t = 0; t < kTiles; ++t) {
      ptx::load_matrices(left[t], a.chunk(lane % 16, 2 * step + lane / 16) + 8 * (a_row + 16 * t));
    }
    add_step_a_bt<Element>(results, left, b, b_row, step, lane);
  }
}

// results[t] += a[t] · b, for b's rows from b_row and its columns from 16 first_step.
template <class Element, int kTiles, int kColumns, int kDepth, class Tile>
ATTENTILE_DEVICE void add_a_b(tile::Accumulator<kColumns> (&results)[kTiles],
                              const tile::Operand<Element, kDepth> (&a)[kTiles], Tile& b,
                              int b_row = 0, int first_step = 0) {
  const int lane = ptx::lane_index();
  ATTENTILE_UNROLL
  for (int step = 0; step < kDepth / 16; ++step) {
    ATTENTILE_UNROLL
    for (int sixteenth = 0; sixteenth < kColumns / 16; ++sixteenth) {
      uint32_t words[4];
      const tile::Chunk* own = b.chunk(lane % 16, 2 * (first_step + sixteenth) + lane / 16);
      ptx::load_matrices_transposed(words, own + 8 * (b_row + 16 * step));
      ATTENTILE_UNROLL
      for (int t = 0; t < kTiles; ++t) {
        tile::add_product<Element>(results[t], 2 * sixteenth, a[t].words[step], words[0], words[1]);
        tile::add_product<Element>(results[t], 2 * sixteenth + 1, a[t].words[step], words[2],
                                   words[3]);
      }
    }
  }
}

// The same from a column that is a multiple of kColumns.
template <int kTiles, int kColumns, class Left, class Tile>
ATTENTILE_DEVICE void add_a_b_from(tile::Accumulator<kColumns> (&results)[kTiles], const Left& a,
                                   Tile& b, int b_row, int first_column) {
  constexpr int kWhole = round_up(kColumns, tile::kPanelColumns);
  add_a_b(results, a, b.template columns<kWhole>(first_column), b_row,
          kWhole == kColumns ? 0 : first_column % tile::kPanelColumns / 16);
}

// For the functions above, which take arrays of tiles.
template <class Tile>
ATTENTILE_DEVICE Tile (&alone(Tile& tile))[1] {
  return reinterpret_cast<Tile(&)[1]>(tile);
}

}  // namespace attentile::gpu::portable
