// Makes a MaskTiles in three steps: its cells, each tile's count, and the order of the tiles.
#include <cstdint>

#include "gpu/mask_tiles.h"
#include "ptx/driver.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/scan.h"

namespace attentile::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kLanes = tile::kWarpThreads;
constexpr int kWarps = kThreads / kLanes;

template <class Visit>
ATTENTILE_DEVICE void share_among_warps(int64_t count, Visit visit) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (int64_t index = int64_t{ptx::block_index()} * kWarps + tile::warp_index(); index < count;
       index += int64_t{ptx::block_count()} * kWarps) {
    visit(index);
  }
}

struct Sight {
  bool some;
  bool all;
};

// A warp's share of the cells: 32 across the keys, with one in each lane.
struct Strip {
  MaskPlane plane;
  Range queries;
  int32_t first_cell;

  // Lanes spread over the queries, and each has a bit for each cell.
  ATTENTILE_DEVICE Sight by_ranges(const MaskTilesParams& params) const {
    const Divisor& size = params.cell_keys;
    const int32_t keys = params.sequence.keys;
    uint32_t some = 0;
    uint32_t all = ~0U;
    for (int32_t query = queries.begin + ptx::lane_index(); query < queries.end; query += kLanes) {
      uint32_t covered = 0;
      for (int32_t index = 0; index < params.mask.range_count; ++index) {
        const Range range = params.mask.range(plane, query, index).intersect({0, keys});
        if (range.end <= range.begin) continue;
        const int32_t end = size.ceil_quotient(range.end);
        some |= bits_within({size.quotient(range.begin), end}, first_cell);
        covered |= bits_within(
            {size.ceil_quotient(range.begin), range.end == keys ? end : size.quotient(range.end)},
            first_cell);
      }
      all &= covered;
    }
    ATTENTILE_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      some |= ptx::shuffle_xor(some, distance);
      all &= ptx::shuffle_xor(all, distance);
    }
    return {(some >> ptx::lane_index() & 1U) != 0, (all >> ptx::lane_index() & 1U) != 0};
  }

  ATTENTILE_DEVICE Sight by_blocks(const CustomMask& mask, Range keys) const {
    const int32_t shift = mask.block_shift;
    Sight sight{false, true};
    for (int32_t down = queries.begin >> shift; down << shift < queries.end; ++down) {
      for (int32_t across = keys.begin >> shift; across << shift < keys.end; ++across) {
        const int32_t block = mask.block(plane, down, across);
        sight.some = sight.some || block == CustomMask::kFullBlock || mask.is_pattern(block);
        sight.all = sight.all && block == CustomMask::kFullBlock;
      }
    }
    return sight;
  }
};

struct StripGrid {
  int32_t down;
  int32_t across;

  ATTENTILE_HOST_DEVICE explicit StripGrid(const MaskTilesParams& params)
      : down(params.cell_queries.ceil_quotient(params.sequence.queries)),
        across(ceil_div(params.cell_keys.ceil_quotient(params.sequence.keys), kLanes)) {}

  ATTENTILE_HOST_DEVICE int64_t count(const MaskTiles& tiles) const {
    return int64_t{tiles.batch} * tiles.heads * down * across;
  }
};

ATTENTILE_KERNEL(kThreads) void survey_cells(const ATTENTILE_GRID_CONSTANT MaskTilesParams params) {
  const MaskTiles& tiles = params.tiles;
  const StripGrid grid(params);
  share_among_warps(grid.count(tiles), [&](int64_t index) {
    const int64_t plane = index / grid.across / grid.down;
    const auto down = static_cast<int32_t>(index / grid.across % grid.down);
    const auto tokens_of = [](int32_t cell, const Divisor& size, int32_t length) {
      return Range{cell * size.value(), lesser((cell + 1) * size.value(), length)};
    };
    const Strip strip{
        {static_cast<int32_t>(plane / tiles.heads), static_cast<int32_t>(plane % tiles.heads)},
        tokens_of(down, params.cell_queries, params.sequence.queries),
        static_cast<int32_t>(index % grid.across) * kLanes};
    const int32_t across = strip.first_cell + ptx::lane_index();
    const Range keys = tokens_of(across, params.cell_keys, params.sequence.keys);

    const Sight ranges = params.mask.range_count != 0 ? strip.by_ranges(params) : Sight{true, true};
    if (keys.empty()) return;
    const Sight blocks =
        params.mask.block_shift != 0 ? strip.by_blocks(params.mask, keys) : Sight{true, true};
    const Range band = params.band.keys_of_any(params.sequence, strip.queries);
    uint8_t cell = ranges.all && blocks.all ? MaskTiles::kFull : MaskTiles::kPartial;
    if (!ranges.some || !blocks.some || band.intersect(keys).empty()) cell = MaskTiles::kHidden;
    const int64_t row = plane * tiles.tiles + (params.rows_are_keys ? across : down);
    tiles.cells[row * tiles.blocks + (params.rows_are_keys ? down : across)] = cell;
  });
}

ATTENTILE_HOST_DEVICE int64_t all_tiles(const MaskTiles& tiles) {
  return int64_t{tiles.batch} * tiles.units * tiles.tiles;
}

ATTENTILE_KERNEL(kThreads) void count_blocks(const ATTENTILE_GRID_CONSTANT MaskTilesParams params) {
  const MaskTiles& tiles = params.tiles;
  share_among_warps(all_tiles(tiles), [&](int64_t index) {
    const int64_t plane = index / tiles.tiles;
    CountedTile own{static_cast<int32_t>(index % tiles.tiles), tiles.blocks, 0, 0};
    const int32_t members = lesser(tiles.group.value(), tiles.heads);
    for (int32_t member = 0; member < members; ++member) {
      const uint8_t* cells = tiles.row(static_cast<int32_t>(plane / tiles.units),
                                       static_cast<int32_t>(plane % tiles.units), member, own.tile);
      for (int32_t block = ptx::lane_index(); block < tiles.blocks; block += kLanes) {
        const bool is_seen = cells[block] != MaskTiles::kHidden;
        own.blocks += is_seen ? 1 : 0;
        own.first_block = lesser(own.first_block, is_seen ? block : tiles.blocks);
        own.last_block = greater(own.last_block, is_seen ? block : 0);
      }
    }
    ATTENTILE_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      own.blocks += ptx::shuffle_xor(own.blocks, distance);
      own.first_block = lesser(own.first_block, ptx::shuffle_xor(own.first_block, distance));
      own.last_block = greater(own.last_block, ptx::shuffle_xor(own.last_block, distance));
    }
    own.blocks *= tiles.group.value() / members;
    if (ptx::lane_index() == 0) params.counted[index] = own;
  });
}

// Tiles are sorted into eight classes for each power of two. So those of a like length stay near
// their neighbours, whose columns they share in L2.
struct Classes {
  static constexpr int kCount = 8 * 32;
  uint32_t tallies[kCount];

  ATTENTILE_DEVICE uint32_t claim(const CountedTile& tile) {
    const auto height = [](float blocks) { return ptx::bits_of(blocks) >> 20U; };
    const uint32_t rank = kCount - 1 - (height(static_cast<float>(tile.blocks + 1)) - height(1));
    return ptx::atomic_add(&tallies[rank], 1U);
  }
};

// A block for each unit.
ATTENTILE_KERNEL(kThreads) void rank_tiles(const ATTENTILE_GRID_CONSTANT MaskTilesParams params) {
  static_assert(Classes::kCount == kThreads);
  auto& classes = ptx::shared_storage<Classes>();
  const int32_t count = params.tiles.tiles;
  const int64_t first = int64_t{ptx::block_index()} * count;
  const int thread = ptx::thread_index();
  classes.tallies[thread] = 0;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  ptx::sync_block();
  for (int32_t at = thread; at < count; at += kThreads) classes.claim(params.counted[first + at]);
  ptx::sync_block();
  if (tile::warp_index() == 0) {
    uint32_t before = 0;
    for (int at = thread; at < Classes::kCount; at += kLanes) {
      const uint32_t through = before + tile::running_sum(classes.tallies[at]);
      classes.tallies[at] = through - classes.tallies[at];
      before = ptx::shuffle(through, kLanes - 1);
    }
  }
  ptx::sync_block();
  for (int32_t at = thread; at < count; at += kThreads) {
    const CountedTile own = params.counted[first + at];
    params.tiles.ranked[first + classes.claim(own)] = own;
  }
}

}  // namespace

Status launch_mask_tiles(ptx::Launch launch, const MaskTilesParams& params) {
  constexpr int kBlocksPerMultiprocessor = 8;
  const int64_t most_blocks = kBlocksPerMultiprocessor * launch.blocks;
  const auto blocks_for = [&](int64_t warps) {
    return lesser(most_blocks, ceil_div<int64_t>(warps, kWarps));
  };
  launch.threads = kThreads;
  launch.blocks = blocks_for(StripGrid(params).count(params.tiles));
  ATTENTILE_TRY(ptx::launch<survey_cells>(launch, params));
  launch.blocks = blocks_for(all_tiles(params.tiles));
  ATTENTILE_TRY(ptx::launch<count_blocks>(launch, params));
  launch.blocks = int64_t{params.tiles.batch} * params.tiles.units;
  launch.shared_bytes = sizeof(Classes);
  return ptx::launch<rank_tiles>(launch, params);
}

}  // namespace attentile::gpu
