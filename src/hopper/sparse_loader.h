// The sparse kernels' loader warps, each of which fills 16 rows of every tile. All that depends on
// a cache's format is here, in sparse_fp8_loader.h and in sparse_v4_loader.h.
#pragma once

#include <cstdint>

#include "gpu/sparse_params.h"
#include "hopper/sparse_ring.h"
#include "hopper/sparse_walk.h"
#include "ptx/gather.h"
#include "ptx/thread.h"
#include "tile/shared.h"

namespace attentile::gpu::hopper {

// A warp's rows of the ring.
template <class Config>
class LoaderRows {
 public:
  using Ring = SparseRing<typename Config::Element>;

  ATTENTILE_DEVICE LoaderRows(Ring& ring, SparseHandOver<Config>& hand_over, int warp)
      : ring_(ring), hand_over_(hand_over), warp_(warp) {}

 protected:
  // In chunks. Row r + 8 of a tile has the swizzle of row r, and each panel that of the first.
  static constexpr int kEightRows = 8 * 8;
  static constexpr int kPanel = 8 * kListBlock;

  // Hides an offset's low bits. The compiler would else fold each constant into them, at the cost
  // of two additions for every access.
  ATTENTILE_DEVICE static uint32_t opaque(uint32_t offset) {
    ptx::pin(offset);
    return offset;
  }

  ATTENTILE_DEVICE uintptr_t row_key(uintptr_t lane_key, int row) const {
    return ptx::shuffle(lane_key, (warp_ & 1) * kWarpKeys + row);
  }

  // `row` and `index` are under 8.
  ATTENTILE_DEVICE tile::Chunk* latent_chunk(int half, int row, int index) const {
    return ring_.halves[at_.half(half).stage()].chunk(row, index) + 8 * kWarpKeys * warp_;
  }
  ATTENTILE_DEVICE tile::Chunk* rope_chunk(int row, int index) const {
    return ring_.extras[at_.extra()].chunk(row, index) + 8 * kWarpKeys * warp_;
  }

  // Takes the keys of the tile that many ahead. This tile's note is complete after the next's.
  ATTENTILE_DEVICE ListedKeys take_keys(ListWalk& walk, uint32_t tiles_ahead) {
    const ListedKeys keys = walk.take();
    if (warp_ == 0 && ptx::elect_one()) {
      TileNote& note = hand_over_.note(at_, tiles_ahead);
      note.live[0] = keys.live[0];
      note.live[1] = keys.live[1];
      hand_over_.note(at_).ends_work = keys.place != ListedKeys::Place::kInsideWork ? 1 : 0;
    }
    return keys;
  }

  Ring& ring_;
  SparseHandOver<Config>& hand_over_;
  int warp_;
  SparseCursor at_;
};

// 16-bit keys go straight to shared memory, with eight lanes to each 128 bytes.
template <class Config>
class PlainRows : protected LoaderRows<Config> {
 public:
  using LoaderRows<Config>::LoaderRows;

 protected:
  ATTENTILE_DEVICE void find_sources(uintptr_t lane_key) {
    ATTENTILE_UNROLL
    for (int four = 0; four < kFours; ++four) {
      sources_[four] = this->row_key(lane_key, 4 * four + ptx::lane_index() / 8);
    }
  }

  template <int kPanels, class ChunkOf>
  ATTENTILE_DEVICE void copy(int first_channel, ChunkOf chunk_of) const {
    const int lane = ptx::lane_index();
    const uint32_t own_bytes = this->opaque(16 * (lane % 8));
    ATTENTILE_UNROLL
    for (int four = 0; four < kFours; ++four) {
      tile::Chunk* const target =
          chunk_of(four % 2 * 4 + lane / 8, lane % 8) + four / 2 * this->kEightRows;
      const uintptr_t source = sources_[four] + own_bytes + 2 * first_channel;
      ATTENTILE_UNROLL
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::copy_async(target + panel * this->kPanel, source + panel * tile::kPanelRowBytes,
                        sources_[four] != 0);
      }
    }
  }

  ATTENTILE_DEVICE void copy_half(int half) const {
    copy<kHalfChannels / tile::kPanelColumns>(Config::first_channel(half), [&](int row, int index) {
      return this->latent_chunk(half, row, index);
    });
  }

 private:
  static constexpr int kFours = kWarpKeys / 4;

  uintptr_t sources_[kFours];
};

template <class Config>
class PlainLoader : PlainRows<Config> {
 public:
  using PlainRows<Config>::PlainRows;

  ATTENTILE_DEVICE void run(ListWalk walk, bool has_rope) {
    for (ListedKeys keys = this->take_keys(walk, 0); keys.exist(); this->at_.advance()) {
      this->find_sources(keys.lane_key);
      this->hand_over_.wait_empty(this->at_, 0);
      if (has_rope) {
        this->template copy<1>(kLatentChannels,
                               [&](int row, int index) { return this->rope_chunk(row, index); });
      }
      this->copy_half(0);
      this->hand_over_.fill(this->at_, 0);
      this->hand_over_.wait_empty(this->at_, 1);
      this->copy_half(1);
      keys = this->take_keys(walk, 1);
      this->hand_over_.fill(this->at_, 1);
    }
  }
};

}  // namespace attentile::gpu::hopper
