// How a kernel follows a custom mask: its loaders find the blocks that a work sees, and its
// consumers mask the partial ones. A whole warp calls each function.
#pragma once

#include <cstdint>

#include "core/custom_mask.h"
#include "core/rows.h"
#include "gpu/block.h"
#include "gpu/mask_tiles.h"
#include "ptx/thread.h"
#include "tile/masking.h"
#include "tile/registers.h"
#include "tile/scan.h"

namespace attentile::gpu {

template <class Config>
ATTENTILE_DEVICE bool follows_custom_mask(const MaskTiles& tiles) {
  return Config::kCustom || (Config::kMayBeCustom && tiles.cells != nullptr);
}

// Rows of keys meet each block once for every head of their group, and may walk backwards.
template <int kColumns, bool kByKeys = false>
class SeenBlocks {
 public:
  // A work that sees nothing has one block, below column 0.
  ATTENTILE_DEVICE explicit SeenBlocks(int32_t first_column)
      : first_(first_column / kColumns), left_(first_column < 0 ? 1 : 0) {}

  // The work must have one left. The last block may pass the sequence's end.
  template <class AnyWork>
  ATTENTILE_DEVICE Block next(const MaskTiles& tiles, const AnyWork& work) {
    while (left_ == 0) {
      window_ += tile::kWarpThreads;
      const Cell own = cell_at(tiles, work, window_ - tile::kWarpThreads + ptx::lane_index());
      const uint8_t* cells = tiles.row(work.sequence.batch, work.head, own.member,
                                       tiles.tile_tokens.quotient(work.tokens.begin));
      const uint8_t cell =
          Range{0, tiles.blocks}.contains(own.block) ? cells[own.block] : MaskTiles::kHidden;
      left_ = ptx::ballot(cell != MaskTiles::kHidden);
      partial_ = ptx::ballot(cell == MaskTiles::kPartial);
    }
    const int lane = tile::lowest_bit(left_);
    left_ &= left_ - 1;
    const Cell found = cell_at(tiles, work, greater(window_ - tile::kWarpThreads + lane, 0));
    member_ = found.member;
    return {found.block * kColumns, (partial_ >> lane & 1U) != 0 ? kMasked : 0};
  }

  // A block that would pass the end, where memory may be dead, starts early instead.
  ATTENTILE_DEVICE Block next_inside(const MaskTiles& tiles, const Work& work) {
    const Block block = next(tiles, work);
    const int32_t latest = work.sequence.keys - kColumns;
    return block.first > latest ? Block{latest, kMasked} : block;
  }

  // Of the latest block.
  ATTENTILE_DEVICE int32_t member() const { return member_; }

 private:
  static constexpr uint32_t kMasked = Block::kPartial | Block::kCustom;

  struct Cell {
    int32_t block;
    int32_t member;
  };

  template <class AnyWork>
  ATTENTILE_DEVICE Cell cell_at(const MaskTiles& tiles, const AnyWork& work, int32_t step) const {
    if constexpr (kByKeys) {
      const int32_t passed = tiles.group.quotient(step);
      return {first_ + (work.backwards ? -passed : passed), tiles.group.remainder(step)};
    } else {
      return {first_ + step, 0};
    }
  }

  int32_t first_;
  int32_t window_ = 0;  // the steps that have been looked at
  int32_t member_ = 0;
  uint32_t left_;
  uint32_t partial_ = 0;
};

// A block that starts early leaves the columns before this to its neighbour.
template <int kColumns>
ATTENTILE_DEVICE int32_t first_own_column(int32_t first) {
  return round_up(first, kColumns);
}

// For rows of queries. Each lane of a quad reads 32 of the keys.
template <int kColumns>
ATTENTILE_DEVICE void keep_custom_keys(tile::ElementMask<kColumns>& mask, const CustomMask& custom,
                                       int32_t batch, const RowIndex (&rows)[tile::kThreadRows],
                                       int32_t first_key) {
  const int32_t own = first_key + 32 * tile::lane_in_quad();
  const uint32_t owned = bits_within({first_own_column<kColumns>(first_key), kTokenLimit}, own);
  ATTENTILE_UNROLL
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const uint32_t seen = owned & custom.bits({batch, rows[row].head}, rows[row].token, own);
    uint32_t slots = 0;
    ATTENTILE_UNROLL
    for (int word = 0; word < ceil_div(kColumns, 32); ++word) {
      const uint32_t columns = ptx::shuffle(seen, (ptx::lane_index() & ~3) + word);
      // The product gathers the two low bits of each byte in the top one.
      slots |= (columns >> tile::first_column() & 0x03030303U) * 0x01041040U >> 24U << 8 * word;
    }
    mask.keep_only(row, slots);
  }
}

// For rows of keys, of which the warp's 16 start at `first_key`. Each lane reads one query's bits.
// The mask may be for a part of its block, which starts `into_block` columns earlier.
template <int kColumns, int kBlockColumns = kColumns>
ATTENTILE_DEVICE void keep_custom_queries(tile::ElementMask<kColumns>& mask,
                                          const CustomMask& custom, MaskPlane plane,
                                          int32_t first_key, int32_t first_query,
                                          int into_block = 0) {
  const int32_t first_owned = first_own_column<kBlockColumns>(first_query - into_block);
  uint32_t slots[tile::kThreadRows] = {};
  ATTENTILE_NO_UNROLL
  for (int word = 0; word < ceil_div(kColumns, 32); ++word) {
    const int32_t query = first_query + lesser(32 * word + ptx::lane_index(), kColumns - 1);
    const uint32_t seen = query >= first_owned ? custom.bits(plane, query, first_key) : 0;
    uint32_t both = 0;  // a byte for each row
    ATTENTILE_UNROLL
    for (int slot = 0; slot < 8; ++slot) {
      const uint32_t keys = ptx::shuffle(seen, tile::first_column() + tile::slot_offset(slot));
      both |= (keys >> ptx::lane_index() / 4 & 0x101U) << slot;
    }
    slots[0] |= (both & 0xFFU) << 8 * word;
    slots[1] |= both >> 8U << 8 * word;
  }
  mask.keep_only(0, slots[0]);
  mask.keep_only(1, slots[1]);
}

}  // namespace attentile::gpu
