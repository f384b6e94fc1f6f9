// A custom mask, cut up for one kernel: which blocks of columns each of its tiles of rows sees, and
// the order of the tiles. Here both count from a sequence's start, to meet the mask's own edges.
#pragma once

#include <cstdint>

#include "core/band.h"
#include "core/custom_mask.h"
#include "core/schedule.h"
#include "core/status.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

struct alignas(16) CountedTile {
  int32_t tile;
  int32_t first_block;
  int32_t last_block;
  int32_t blocks;  // that it sees, over all of a work's heads
};

struct MaskTiles {
  static constexpr uint8_t kHidden = 0;
  static constexpr uint8_t kFull = 1;
  static constexpr uint8_t kPartial = 2;

  uint8_t* cells;       // [batch, heads, tiles, blocks]; null without a custom mask
  CountedTile* ranked;  // [batch, units, tiles], roughly longest first
  int32_t batch;        // these three are 1 where the mask is shared
  int32_t heads;
  int32_t units;
  Divisor group;  // the heads that a work takes one after another
  int32_t tiles;
  int32_t blocks;
  Divisor tile_tokens;

  // `member` counts within the unit's group.
  ATTENTILE_HOST_DEVICE uint8_t* row(int32_t sequence, int32_t unit, int32_t member,
                                     int32_t tile) const {
    const int64_t plane = int64_t{lesser(sequence, batch - 1)} * heads +
                          lesser(unit * group.value() + member, heads - 1);
    return cells + (plane * tiles + tile) * blocks;
  }

  // Turns the schedule's work of some rank into the mask's work of that rank. Its blocks are then
  // those that SeenBlocks finds.
  ATTENTILE_HOST_DEVICE Work assign(Work work, const Tiling& tiling, int32_t columns) const {
    if (!work.exists()) return work;
    const int32_t from_end = tile_tokens.quotient(work.sequence.queries - work.tokens.end);
    const int64_t plane =
        int64_t{lesser(work.sequence.batch, batch - 1)} * units + lesser(work.head, units - 1);
    const int32_t rank = tiling.rows_are_keys ? tiles - 1 - from_end : from_end;
    const CountedTile own = ranked[plane * tiles + rank];
    work.tokens.begin = own.tile * tile_tokens.value();
    work.tokens.end = lesser(work.tokens.begin + tile_tokens.value(), work.sequence.queries);
    work.common_keys = tiling.band.keys_of_all(work.sequence, work.tokens);
    // As for Tiling::paired: under a mask like the causal one, this keeps a unit's works in step.
    work.backwards = tiling.rows_are_keys && 2 * rank < tiles;
    const int32_t start = work.backwards ? own.last_block : own.first_block;
    work.blocks = own.blocks == 0 ? KeyBlocks{-columns, 1} : KeyBlocks{start * columns, own.blocks};
    return work;
  }
};

struct MaskTilesParams {
  MaskTiles tiles;
  CountedTile* counted;  // like `ranked`, but in the tiles' own order
  CustomMask mask;
  Band band;
  Sequence sequence;
  Divisor cell_queries;
  Divisor cell_keys;
  bool rows_are_keys;
};

// Takes `launch.blocks` as the multiprocessors.
Status launch_mask_tiles(ptx::Launch launch, const MaskTilesParams& params);

}  // namespace attentile::gpu
