// What both sparse kernels are built around: a ring of two and a half tiles of 16-bit keys.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/sparse_params.h"
#include "hopper/wide_cursor.h"
#include "ptx/async_copy.h"
#include "ptx/mbarrier.h"
#include "ptx/remote.h"
#include "tile/pipeline.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace attentile::gpu::hopper {

inline constexpr int kHalfChannels = kLatentChannels / 2;

// `Row::kShape` is a SparseShape.
template <class Row>
struct SparseConfig {
  using Element = std::conditional_t<Row::kShape.dtype == ATTENTILE_DTYPE_BF16, Bf16, Fp16>;
  static constexpr bool kQuantised = Row::kShape.format != ATTENTILE_KEYS_PLAIN;
  static constexpr int kHeads = Row::kShape.block_heads();
  static constexpr bool kPaired = Row::kShape.blocks() == 2;
  static constexpr bool kSegments = Row::kShape.has_segments;
  static constexpr bool kStreamsQueries = Row::kShape.streams_queries();
  using Params = std::conditional_t<kSegments, SegmentParams, SparseParams>;

  // The rotated channels come with a tile's first half, which has more time to land.
  ATTENTILE_HOST_DEVICE static constexpr int first_channel(int half) {
    return (kSegments ? 1 - half : half) * kHalfChannels;
  }
};

inline constexpr int kWarpgroupWarps = tile::kWarpgroupThreads / tile::kWarpThreads;
inline constexpr int kWarpKeys = kListBlock / kWarpgroupWarps;

// What the loaders tell the consumers of a tile, for one token. It comes with the second half, and
// is read before the first is released; with segments, before the next tile's first.
struct alignas(16) TileNote {
  // A work whose tokens are of several sequences is done once for each, since a weight of zero
  // would not keep one sequence's NaN from the others.
  static constexpr uint32_t kAndAgain = 2;
  static constexpr int32_t kOtherSequence = -2;

  uint32_t live[2];    // a bit for each key that counts; the others are zeros
  uint32_t ends_work;  // 0, 1 or kAndAgain
  int32_t position;    // only with segments: -1 if the token sees nothing, or kOtherSequence
};

// Notes are written a tile early, so that the loaders need not keep them. That takes one more
// place.
class SparseCursor : public WideCursor {
 public:
  static constexpr int kNotes = kExtras + 1;

  ATTENTILE_DEVICE uint32_t note(uint32_t tiles_ahead) const {
    return (tiles_ + tiles_ahead) % kNotes;
  }

  ATTENTILE_DEVICE void advance() {
    WideCursor::advance();
    ++tiles_;
  }

 private:
  uint32_t tiles_ = 0;
};

template <class Element>
struct SparseRing {
  using Half = tile::SharedTile<Element, kListBlock, kHalfChannels>;
  using Extra = tile::SharedTile<Element, kListBlock, kRopeChannels>;

  Half halves[WideCursor::kHalves];
  Extra extras[WideCursor::kExtras];  // the rotated channels, and then the weights
};

// Apart from the tiles, whose alignment would pad it to a KiB.
template <class Config>
class SparseHandOver {
 public:
  ATTENTILE_DEVICE void init(int releasing_warps) {
    pipeline_.init(releasing_warps, tile::kWarpgroupThreads + kWarpgroupWarps);
  }

  ATTENTILE_DEVICE TileNote& note(const SparseCursor& at, uint32_t tiles_ahead = 0, int token = 0) {
    return notes_[at.note(tiles_ahead)][token];
  }

  ATTENTILE_DEVICE void wait_empty(const WideCursor& at, int half) {
    pipeline_.wait_empty(at.half(half));
  }

  ATTENTILE_DEVICE void send_to_partner(const WideCursor& at, int half, const void* part,
                                        uint32_t bytes) {
    ptx::copy_to_remote(part, bytes, pipeline_.full(at.half(half)), ptx::rank_in_cluster() ^ 1);
  }

  // Arrives for each lane's copies, for the warp's other writes, and for what a partner sends it.
  ATTENTILE_DEVICE void fill(const WideCursor& at, int half, uint32_t partner_bytes = 0) {
    ptx::Mbarrier& full = pipeline_.full(at.half(half));
    ptx::arrive_after_copies(full);
    if (partner_bytes == 0) return ptx::mbarrier_arrive_as_warp(full);
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::mbarrier_arrive_expecting(full, partner_bytes);
  }

  // Afterwards products may read the half. A loader could not fence what has yet to land.
  ATTENTILE_DEVICE void wait_full(const WideCursor& at, int half) {
    pipeline_.wait_full(at.half(half));
    ptx::fence_async_proxy();
  }

  ATTENTILE_DEVICE void release(const WideCursor& at, int half) {
    if constexpr (Config::kPaired) {
      pipeline_.release_in_pair(at.half(half));
    } else {
      pipeline_.release(at.half(half));
    }
  }

 private:
  TileNote notes_[SparseCursor::kNotes][Config::kSegments ? kMostTileTokens : 1];
  tile::Pipeline<WideCursor::kHalves> pipeline_;
};

}  // namespace attentile::gpu::hopper
