// The sparse kernels' loaders for two segments of 512-wide keys.
#pragma once

#include <cstdint>

#include "core/cache_formats.h"
#include "gpu/sparse_params.h"
#include "hopper/sparse_loader.h"
#include "hopper/sparse_ring.h"
#include "hopper/sparse_segment_walk.h"
#include "ptx/gather.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/scaled_fp8.h"
#include "tile/shared.h"

namespace attentile::gpu::hopper {

template <class Config>
class PlainSegmentLoader : PlainRows<Config> {
 public:
  using PlainRows<Config>::PlainRows;

  ATTENTILE_DEVICE void run(SegmentWalk walk) {
    for (; walk.find_tile(); this->at_.advance()) {
      this->find_sources(walk.take(&this->hand_over_.note(this->at_)).lane_key);
      ATTENTILE_UNROLL
      for (int half = 0; half < 2; ++half) {
        this->hand_over_.wait_empty(this->at_, half);
        this->copy_half(half);
        this->hand_over_.fill(this->at_, half);
      }
    }
  }
};

// The 584-byte format. A panel of the ring is one group of codes, with one scale. Each block of a
// pair widens two panels of every half, and sends them to the other.
//
// A whole tile's codes are requested together, so that a step waits for memory only once. They wait
// in registers. Where those are too few, the first half's wait in their own place in the ring,
// which is free a step early.
template <class Config>
class V4Loader : LoaderRows<Config> {
 public:
  using LoaderRows<Config>::LoaderRows;

  ATTENTILE_DEVICE void run(SegmentWalk walk) {
    for (; walk.find_tile(); this->at_.advance()) {
      const SegmentKeys keys = walk.take(&this->hand_over_.note(this->at_));
      if (walk.has_upcoming()) prefetch(walk.upcoming());
      request(keys);
      this->hand_over_.wait_empty(this->at_, 0);
      if constexpr (!Config::kPaired) copy_first_half(keys.lane_key);
      if constexpr (kWidensInPlace) ptx::wait_for_copies();
      widen(0);
      if constexpr (Config::kPaired) copy_first_half(keys.lane_key);  // or the fence would wait
      fill(0);
      this->hand_over_.wait_empty(this->at_, 1);
      widen(1);
      fill(1);
    }
  }

 private:
  static constexpr int kRows = kWarpKeys / 8;  // of a lane
  static constexpr int kHalfPanels = kHalfChannels / tile::kPanelColumns;
  static constexpr int kOwnPanels = Config::kPaired ? kHalfPanels / 2 : kHalfPanels;
  static constexpr bool kWidensInPlace = Config::kHeads == tile::kWarpgroupRows && !Config::kPaired;
  static constexpr uint32_t kPanelBytes = kWarpKeys * tile::kPanelRowBytes;  // of a warp

  ATTENTILE_DEVICE static int first_panel() {
    return Config::kPaired ? ptx::rank_in_cluster() * kOwnPanels : 0;
  }

  // The first half ends with the rotated channels, which have no codes.
  ATTENTILE_DEVICE static bool has_codes(int half, int own_panel) {
    return half == 1 || own_panel < kOwnPanels - 1 || (Config::kPaired && first_panel() == 0);
  }

  // A key lies in five lines, and its scales in another.
  ATTENTILE_DEVICE void prefetch(const SegmentKeys& keys) const {
    const int side = ptx::lane_index() / kWarpKeys;
    const uintptr_t first = keys.lane_key + this->opaque(128 * side);
    const bool exists = keys.lane_key != 0;
    ptx::prefetch_line_if(exists, first);
    ptx::prefetch_line_if(exists, first + 256);
    ptx::prefetch_line_if(exists, keys.lane_key + (side == 0 ? 512 : keys.bytes_to_scales));
  }

  // A lane has 16 codes of every 64, and loads the scales of one half of row lane % 16.
  ATTENTILE_DEVICE void request(const SegmentKeys& keys) {
    const int lane = ptx::lane_index();
    const uint32_t own_scales = Config::first_channel(lane / kWarpKeys) / V4Format::kGroupChannels;
    scales_ =
        ptx::load_or(0U, keys.lane_key != 0, keys.lane_key + keys.bytes_to_scales + own_scales);
    const uint32_t own_codes =
        this->opaque(16 * tile::lane_in_quad() + first_panel() * tile::kPanelColumns);
    ATTENTILE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const uintptr_t key = this->row_key(keys.lane_key, 8 * row + lane / 4);
      ATTENTILE_UNROLL
      for (int i = kWidensInPlace ? kOwnPanels : 0; i < 2 * kOwnPanels; ++i) {
        const int half = i / kOwnPanels;
        const int panel = i % kOwnPanels;
        if (!Config::kPaired && !has_codes(half, panel)) continue;
        ptx::load_if(key != 0 && has_codes(half, panel), codes_[half][row][panel].words,
                     key + own_codes + Config::first_channel(half) + panel * tile::kPanelColumns);
      }
    }
  }

  // Neighbouring rows have opposite parities in the swizzle, so a store meets no bank twice.
  ATTENTILE_DEVICE tile::Chunk& own_chunk(int half, int row, int panel, int index) const {
    const int lane = ptx::lane_index();
    tile::Chunk* const first = this->latent_chunk(half, lane / 4, lane % 4 * 2 + index);
    return first[row * this->kEightRows + (first_panel() + panel) * this->kPanel];
  }

  ATTENTILE_DEVICE void widen(int half) const {
    ATTENTILE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const int holder = half * kWarpKeys + 8 * row + ptx::lane_index() / 4;
      tile::ExponentWidener widener(ptx::shuffle(scales_, holder) >> 8 * first_panel());
      ATTENTILE_UNROLL
      for (int panel = 0; panel < kOwnPanels; ++panel) {
        if (!has_codes(half, panel)) continue;
        const tile::Chunk waiting =
            kWidensInPlace && half == 0 ? own_chunk(0, row, panel, 0) : codes_[half][row][panel];
        const uint32_t* codes = waiting.words;
        own_chunk(half, row, panel, 0) = widener.widen(panel, codes[0], codes[1]);
        own_chunk(half, row, panel, 1) = widener.widen(panel, codes[2], codes[3]);
      }
      if (!ptx::any_lane(widener.owes_factors())) continue;
      ATTENTILE_NO_UNROLL
      for (int word = 0; word < 8 * kOwnPanels && has_codes(half, word / 8); ++word) {
        uint32_t& pair = own_chunk(half, row, word / 8, word / 4 % 2).words[word % 4];
        pair = widener.settle(word / 8, pair);
      }
    }
    if constexpr (Config::kPaired) send(half);
  }

  ATTENTILE_DEVICE void send(int half) const {
    ptx::fence_async_proxy();
    ptx::sync_warp();
    if (!ptx::elect_one()) return;
    const tile::Chunk* const first = this->latent_chunk(half, 0, 0) + first_panel() * this->kPanel;
    this->hand_over_.send_to_partner(this->at_, half, first, kPanelBytes);
    if (!has_codes(half, 1)) return;
    this->hand_over_.send_to_partner(this->at_, half, first + this->kPanel, kPanelBytes);
  }

  // Its rotated channels, and any codes that wait in place.
  ATTENTILE_DEVICE void copy_first_half(uintptr_t lane_key) const {
    const int lane = ptx::lane_index();
    const uint32_t own_bytes = this->opaque(16 * (lane % 4));
    ATTENTILE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const uintptr_t key = this->row_key(lane_key, 8 * row + lane / 4);
      const uintptr_t codes = key + own_bytes + Config::first_channel(0);
      ATTENTILE_UNROLL
      for (int panel = 0; kWidensInPlace && has_codes(0, panel); ++panel) {
        ptx::copy_async(&own_chunk(0, row, panel, 0), codes + panel * tile::kPanelColumns,
                        key != 0);
      }
      ATTENTILE_UNROLL
      for (int side = 0; side < 2; ++side) {
        ptx::copy_async(this->latent_chunk(0, lane / 4, side * 4 + lane % 4) +
                            row * this->kEightRows + (kHalfPanels - 1) * this->kPanel,
                        key + own_bytes + V4Format::kRopeAt + side * 64, key != 0);
      }
    }
  }

  ATTENTILE_DEVICE void fill(int half) const {
    const int partner_panels = half == 0 && first_panel() == 0 ? 1 : 2;
    this->hand_over_.fill(this->at_, half, Config::kPaired ? partner_panels * kPanelBytes : 0);
  }

  tile::Chunk codes_[2][kRows][kOwnPanels];
  uint32_t scales_;
};

template <class Config>
ATTENTILE_DEVICE void load_segments(const SegmentParams& params,
                                    SparseRing<typename Config::Element>& ring,
                                    SparseHandOver<Config>& hand_over, SlotBatch& batch, int warp) {
  SegmentWalk::prefetch_lists(params, ptx::block_index(), warp);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if constexpr (Config::kQuantised) {
    V4Loader<Config>(ring, hand_over, warp).run({params, batch, warp});
  } else {
    PlainSegmentLoader<Config>(ring, hand_over, warp).run({params, batch, warp});
  }
}

}  // namespace attentile::gpu::hopper
