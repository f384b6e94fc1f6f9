// The sparse kernels' loaders for the 656-byte format, and the choice among the loaders of one
// list.
#pragma once

#include <cstdint>

#include "core/cache_formats.h"
#include "gpu/sparse_params.h"
#include "hopper/sparse_loader.h"
#include "hopper/sparse_ring.h"
#include "ptx/gather.h"
#include "ptx/thread.h"
#include "tile/scaled_fp8.h"
#include "tile/shared.h"

namespace attentile::gpu::hopper {

// Codes wait in registers, so shared memory is written once. A group is 128 channels, and so one
// scale, of the warp's rows.
//
// A wait for one of a warp's loads is a wait for all, since ptxas counts them together. So groups
// are requested together, and just after a half is filled.
template <class Config>
class WideningLoader : protected LoaderRows<Config> {
 public:
  using LoaderRows<Config>::LoaderRows;

 protected:
  static constexpr int kRows = kWarpKeys / 8;  // of a lane

  // A lane has 16 codes of every 64.
  struct Group {
    tile::Chunk codes[kRows][2];
    float scales[kRows];
  };

  // Too few loads fit the registers to cover the latency of memory. A key lies in six lines.
  template <int kLanesToRow>
  ATTENTILE_DEVICE void prefetch(const ListWalk& walk, int first_row) const {
    const int lane = ptx::lane_index();
    const uintptr_t key = this->row_key(walk.upcoming_key(), first_row + lane / kLanesToRow);
    const uintptr_t first = key + this->opaque(lane % kLanesToRow * 128);
    ATTENTILE_UNROLL
    for (int line = 0; line < 6; line += kLanesToRow) {
      ptx::prefetch_line_if(key != 0 && line + lane % kLanesToRow < 6, first + 128 * line);
    }
  }

  ATTENTILE_DEVICE bool find_sources(const ListedKeys& keys) {
    ATTENTILE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      sources_[i] = this->row_key(keys.lane_key, 8 * i + ptx::lane_index() / 4);
    }
    return keys.exist();
  }

  ATTENTILE_DEVICE void copy_rope() const {
    const int lane = ptx::lane_index();
    const uint32_t own_bytes = this->opaque(16 * (lane % 4));
    ATTENTILE_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      ptx::copy_async(this->rope_chunk(lane / 4, i % 2 * 4 + lane % 4) + i / 2 * this->kEightRows,
                      sources_[i / 2] + own_bytes + SparseFormat::kRopeAt + i % 2 * 64,
                      sources_[i / 2] != 0);
    }
  }

  // Each half has two groups, and `side` is 0 or 1.
  ATTENTILE_DEVICE void request(Group& group, int half, int side) const {
    const uint32_t own_codes = this->opaque(16 * tile::lane_in_quad() + side * kScaleGroupChannels);
    ATTENTILE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const uintptr_t key = sources_[row];
      const uintptr_t codes = key + own_codes + half * kHalfChannels;
      const uintptr_t scale = key + 4 * side + SparseFormat::kScalesAt + 8 * half;
      group.scales[row] = ptx::load_or(0.0F, key != 0, scale);
      ptx::load_if(key != 0, group.codes[row][0].words, codes);
      ptx::load_if(key != 0, group.codes[row][1].words, codes + tile::kPanelColumns);
    }
  }

  // Neighbouring rows have opposite parities in the swizzle, so a store meets no bank twice.
  ATTENTILE_DEVICE void store(const Group& group, int half, int side) const {
    const int lane = ptx::lane_index();
    ATTENTILE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      tile::ScaledWidener widener(group.scales[row]);
      tile::Chunk chunks[4];
      ATTENTILE_UNROLL
      for (int chunk = 0; chunk < 4; ++chunk) {
        const uint32_t* codes = group.codes[row][chunk / 2].words + chunk % 2 * 2;
        chunks[chunk] = widener.widen(codes[0], codes[1]);
      }
      if (const float owed = widener.owed_factor(); ptx::any_lane(owed != 1)) {
        ATTENTILE_UNROLL
        for (tile::Chunk& chunk : chunks) tile::multiply(chunk, owed);
      }
      ATTENTILE_UNROLL
      for (int chunk = 0; chunk < 4; ++chunk) {
        tile::Chunk* const first = this->latent_chunk(half, lane / 4, lane % 4 * 2 + chunk % 2);
        first[row * this->kEightRows + (2 * side + chunk / 2) * this->kPanel] = chunks[chunk];
      }
    }
  }

 private:
  uintptr_t sources_[kRows];
};

// Requests each half kHalvesAhead before its turn.
template <class Config, int kHalvesAhead>
class LoneLoader : WideningLoader<Config> {
 public:
  using WideningLoader<Config>::WideningLoader;

  ATTENTILE_DEVICE void run(ListWalk walk) {
    bool has_tile = this->find_sources(this->take_keys(walk, 0));
    ATTENTILE_UNROLL
    for (int half = 0; half < kHalvesAhead; ++half) request_half(half);
    for (; has_tile; this->at_.advance()) {
      this->template prefetch<2>(walk, 0);
      this->hand_over_.wait_empty(this->at_, 0);
      this->copy_rope();
      fill(0);
      const ListedKeys next = this->take_keys(walk, 1);
      if constexpr (kHalvesAhead == 1) request_half(1);
      has_tile = this->find_sources(next);
      if constexpr (kHalvesAhead == 2) request_half(0);
      this->hand_over_.wait_empty(this->at_, 1);
      fill(1);
      request_half(kHalvesAhead - 1);
    }
  }

 private:
  ATTENTILE_DEVICE void request_half(int half) {
    this->request(waiting_[half][0], half, 0);
    this->request(waiting_[half][1], half, 1);
  }

  ATTENTILE_DEVICE void fill(int half) const {
    this->store(waiting_[half][0], half, 0);
    this->store(waiting_[half][1], half, 1);
    this->hand_over_.fill(this->at_, half);
  }

  typename WideningLoader<Config>::Group waiting_[2][2];
};

// Each block of a pair widens one group of every half, and sends it to the other. A fence waits for
// the warp's loads, so those start after it.
template <class Config>
class PairedLoader : WideningLoader<Config> {
 public:
  using WideningLoader<Config>::WideningLoader;

  ATTENTILE_DEVICE void run(ListWalk walk) {
    for (bool has_tile = request_tile(this->take_keys(walk, 0)); has_tile; this->at_.advance()) {
      this->template prefetch<4>(walk, 8 * ptx::rank_in_cluster());
      share(0);
      this->copy_rope();
      this->hand_over_.fill(this->at_, 0, 2 * kPanelBytes);
      share(1);
      const ListedKeys next = this->take_keys(walk, 1);
      this->hand_over_.fill(this->at_, 1, 2 * kPanelBytes);
      has_tile = request_tile(next);
    }
  }

 private:
  static constexpr uint32_t kPanelBytes = kWarpKeys * tile::kPanelRowBytes;  // of a warp

  ATTENTILE_DEVICE bool request_tile(const ListedKeys& keys) {
    const bool exists = this->find_sources(keys);
    this->request(waiting_[0], 0, ptx::rank_in_cluster());
    this->request(waiting_[1], 1, ptx::rank_in_cluster());
    return exists;
  }

  ATTENTILE_DEVICE void share(int half) const {
    const int side = ptx::rank_in_cluster();
    this->hand_over_.wait_empty(this->at_, half);
    this->store(waiting_[half], half, side);
    ptx::fence_async_proxy();
    ptx::sync_warp();
    if (!ptx::elect_one()) return;
    const tile::Chunk* const first = this->latent_chunk(half, 0, 0) + 2 * side * this->kPanel;
    this->hand_over_.send_to_partner(this->at_, half, first, kPanelBytes);
    this->hand_over_.send_to_partner(this->at_, half, first + this->kPanel, kPanelBytes);
  }

  typename WideningLoader<Config>::Group waiting_[2];
};

template <class Config, int kHalvesAhead>
ATTENTILE_DEVICE void load_listed_keys(const SparseParams& params,
                                       SparseRing<typename Config::Element>& ring,
                                       SparseHandOver<Config>& hand_over, int warp) {
  ListWalk::prefetch_first_list(params);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if constexpr (Config::kPaired) {
    static_assert(Config::kQuantised);
    PairedLoader<Config>(ring, hand_over, warp).run({params, warp / 2});
  } else if constexpr (Config::kQuantised) {
    LoneLoader<Config, kHalvesAhead>(ring, hand_over, warp).run({params, warp / 2});
  } else {
    PlainLoader<Config>(ring, hand_over, warp).run({params, warp / 2}, params.has_rope);
  }
}

}  // namespace attentile::gpu::hopper
