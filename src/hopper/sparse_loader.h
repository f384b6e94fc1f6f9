// The sparse kernels' loader warps, each of which fills 16 rows of every tile. All that depends on
// a cache's format is here.
#pragma once

#include <cstdint>

#include "core/cache_formats.h"
#include "hopper/sparse_params.h"
#include "hopper/sparse_ring.h"
#include "hopper/sparse_walk.h"
#include "ptx/eviction.h"
#include "ptx/thread.h"
#include "tile/scaled_fp8.h"
#include "tile/shared.h"

namespace attentile::hopper {

// A warp's walk, and its rows of the ring.
template <class Element>
class SparseLoader {
 public:
  ATTENTILE_DEVICE SparseLoader(const SparseParams& params, SparseRing<Element>& ring,
                                SparseHandOver& hand_over, int warp)
      : params_(params), ring_(ring), hand_over_(hand_over), warp_(warp), walk_(params, warp / 2) {}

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
  ATTENTILE_DEVICE ListedKeys take_keys(uint32_t tiles_ahead) {
    const ListedKeys keys = walk_.take();
    if (warp_ == 0 && ptx::elect_one()) {
      TileNote& note = hand_over_.note(at_, tiles_ahead);
      note.live[0] = keys.live[0];
      note.live[1] = keys.live[1];
      hand_over_.note(at_).ends_work = keys.place != ListedKeys::Place::kInsideWork ? 1 : 0;
    }
    return keys;
  }

  const SparseParams& params_;
  SparseRing<Element>& ring_;
  SparseHandOver& hand_over_;
  int warp_;
  ListWalk walk_;
  SparseCursor at_;
};

// 16-bit keys go straight to shared memory, with eight lanes to each 128 bytes.
template <class Element>
class PlainLoader : SparseLoader<Element> {
 public:
  using SparseLoader<Element>::SparseLoader;

  ATTENTILE_DEVICE void run() {
    for (ListedKeys keys = this->take_keys(0); keys.exist(); this->at_.advance()) {
      ATTENTILE_UNROLL
      for (int four = 0; four < kFours; ++four) {
        sources_[four] = this->row_key(keys.lane_key, 4 * four + ptx::lane_index() / 8);
      }
      this->hand_over_.wait_empty(this->at_, 0);
      if (this->params_.has_rope) {
        copy<1>(kLatentChannels, [&](int row, int index) { return this->rope_chunk(row, index); });
      }
      copy_half(0);
      this->hand_over_.fill(this->at_, 0);
      this->hand_over_.wait_empty(this->at_, 1);
      copy_half(1);
      keys = this->take_keys(1);
      this->hand_over_.fill(this->at_, 1);
    }
  }

 private:
  static constexpr int kFours = kWarpKeys / 4;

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
                        sources_[four] != 0, this->params_.key_eviction);
      }
    }
  }

  ATTENTILE_DEVICE void copy_half(int half) const {
    copy<kHalfChannels / tile::kPanelColumns>(
        half * kHalfChannels,
        [&](int row, int index) { return this->latent_chunk(half, row, index); });
  }

  uintptr_t sources_[kFours];
};

// The 656-byte format's codes wait in registers, so shared memory is written once. A piece is 128
// channels, and so one scale, of eight rows; a lane has 16 codes of every 64. Each piece is
// requested kPiecesAhead before its turn.
template <int kPiecesAhead, int kVariant>
class QuantisedLoader : SparseLoader<Bf16> {
 public:
  using SparseLoader::SparseLoader;

  ATTENTILE_DEVICE void run() {
    prefetch();
    bool has_tile = find_sources(take_keys(0));
    ATTENTILE_UNROLL
    for (int piece = 0; piece < kPiecesAhead; ++piece) request(piece);
    for (; has_tile; at_.advance()) {
      ATTENTILE_UNROLL
      for (int piece = 0; piece < kPieces; ++piece) {
        const int later = (piece + kPiecesAhead) % kPieces;
        if (later == 3) prefetch();
        if (piece % kHalfPieces == 0) hand_over_.wait_empty(at_, piece / kHalfPieces);
        if (piece == 0) copy_rope();
        const float owed = widen(piece);
        if (later == 0) has_tile = find_sources(take_keys(1));
        request(later);
        settle(piece, owed);  // last, since ptxas lets loads sink as far as the next branch
        if ((piece + 1) % kHalfPieces == 0) hand_over_.fill(at_, piece / kHalfPieces);
      }
    }
  }

 private:
  static constexpr int kRows = kWarpKeys / 8;  // of a lane
  static constexpr int kPieces = kRows * SparseFormat::kScaleCount;
  static constexpr int kHalfPieces = kPieces / 2;

  struct Piece {
    tile::Chunk codes[2];
    float scale;
  };

  // Too few loads fit the registers to cover the latency of memory.
  ATTENTILE_DEVICE void prefetch() const {
    if ((kPiecesAhead == 3 ? 2 - kVariant : params_.tune_prefetch) == 1) {  // TUNE
      const uintptr_t key = row_key(walk_.upcoming_key(), ptx::lane_index() / 2);
      const uintptr_t first = key + opaque(ptx::lane_index() % 2 * 384);
      ATTENTILE_UNROLL
      for (int line = 0; line < 3; ++line) ptx::prefetch_line_if(key != 0, first + 128 * line);
    }
    if ((kPiecesAhead == 3 ? 2 - kVariant : params_.tune_prefetch) != 2) return;  // TUNE
    const uintptr_t key = walk_.upcoming_key();
    const bool is_own = ptx::lane_index() / kWarpKeys == (warp_ & 1);
    ptx::prefetch_if(is_own && key != 0, key, SparseFormat::kTokenBytes, params_.key_eviction);
  }

  ATTENTILE_DEVICE bool find_sources(const ListedKeys& keys) {
    ATTENTILE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      sources_[i] = row_key(keys.lane_key, 8 * i + ptx::lane_index() / 4);
    }
    return keys.exist();
  }

  ATTENTILE_DEVICE void copy_rope() const {
    const int lane = ptx::lane_index();
    const uint32_t own_bytes = opaque(16 * (lane % 4));
    ATTENTILE_UNROLL
    for (int i = 0; i < 2 * kRows; ++i) {
      ptx::copy_async(rope_chunk(lane / 4, i % 2 * 4 + lane % 4) + i / 2 * kEightRows,
                      sources_[i / 2] + own_bytes + SparseFormat::kRopeAt + i % 2 * 64,
                      sources_[i / 2] != 0, params_.key_eviction);
    }
  }

  ATTENTILE_DEVICE void request(int piece) {
    const uintptr_t key = sources_[piece % kRows];
    const int group = piece / kRows;
    const uintptr_t codes = key + opaque(16 * tile::lane_in_quad()) + group * kScaleGroupChannels;
    Piece& target = waiting_[piece];
    target.scale = ptx::load_or(0.0F, key != 0, key + SparseFormat::kScalesAt + 4 * group,
                                params_.key_eviction);
    ptx::load_if(key != 0, target.codes[0].words, codes, params_.key_eviction);
    ptx::load_if(key != 0, target.codes[1].words, codes + tile::kPanelColumns,
                 params_.key_eviction);
  }

  // A lane's four chunks of a piece. Neighbouring rows have opposite parities in the swizzle, so a
  // store meets no bank twice.
  ATTENTILE_DEVICE tile::Chunk& target(int lane, int piece, int chunk) const {
    const int panel = piece % kHalfPieces / kRows * 2 + chunk / 2;
    tile::Chunk* const first = latent_chunk(piece / kHalfPieces, lane / 4, lane % 4 * 2 + chunk % 2);
    return first[piece % kRows * kEightRows + panel * kPanel];
  }

  // Gives the factor that the lane's chunks are still owed.
  ATTENTILE_DEVICE float widen(int piece) const {
    const int lane = ptx::lane_index();
    tile::ScaledWidener widener(waiting_[piece].scale);
    ATTENTILE_UNROLL
    for (int chunk = 0; chunk < 4; ++chunk) {
      const uint32_t* codes = waiting_[piece].codes[chunk / 2].words + chunk % 2 * 2;
      target(lane, piece, chunk) = widener.widen(codes[0], codes[1]);
    }
    return widener.owed_factor();
  }

  ATTENTILE_DEVICE void settle(int piece, float owed) const {
    if (!ptx::any_lane(owed != 1)) return;
    ATTENTILE_NO_UNROLL
    for (int chunk = 0; chunk < 4; ++chunk) {
      tile::multiply(target(ptx::lane_index(), piece, chunk), owed);
    }
  }

  uintptr_t sources_[kRows];
  Piece waiting_[kPieces];
};

template <class Config, int kPiecesAhead>
ATTENTILE_DEVICE void load_listed_keys(const SparseParams& params,
                                       SparseRing<typename Config::Element>& ring,
                                       SparseHandOver& hand_over, int warp) {
  ListWalk::prefetch_first_list(params);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if constexpr (Config::kQuantised) {
    QuantisedLoader<kPiecesAhead, Config::kVariant>(params, ring, hand_over, warp).run();
  } else {
    PlainLoader<typename Config::Element>(params, ring, hand_over, warp).run();
  }
}

}  // namespace attentile::hopper
