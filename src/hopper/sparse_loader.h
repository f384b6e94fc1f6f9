// The sparse kernels' loader warps, each of which fills 16 rows of every tile. All that depends on
// a cache's format is here.
#pragma once

#include <cstdint>

#include "core/cache_formats.h"
#include "hopper/sparse_params.h"
#include "hopper/sparse_ring.h"
#include "hopper/sparse_walk.h"
#include "ptx/gather.h"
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
                        sources_[four] != 0);
      }
    }
  }

  ATTENTILE_DEVICE void copy_half(int half) const {
    copy<kHalfChannels / tile::kPanelColumns>(half * kHalfChannels, [&](int row, int index) {
      return this->latent_chunk(half, row, index);
    });
  }

  uintptr_t sources_[kFours];
};

// The 656-byte format's codes wait in registers, so shared memory is written once. A piece is 128
// channels, and so one scale, of eight rows; a lane has 16 codes of every 64.
//
// A wait for one of a warp's loads is a wait for all, since ptxas counts them together. So the
// pieces are requested a half at a time, kHalvesAhead before their turn, and just after a half is
// filled.
template <int kHalvesAhead>
class QuantisedLoader : SparseLoader<Bf16> {
 public:
  using SparseLoader::SparseLoader;

  ATTENTILE_DEVICE void run() {
    bool has_tile = find_sources(take_keys(0));
    ATTENTILE_UNROLL
    for (int half = 0; half < kHalvesAhead; ++half) request(half);
    for (; has_tile; at_.advance()) {
      prefetch();
      hand_over_.wait_empty(at_, 0);
      copy_rope();
      fill(0);
      const ListedKeys next = take_keys(1);
      if constexpr (kHalvesAhead == 1) request(1);
      has_tile = find_sources(next);
      if constexpr (kHalvesAhead == 2) request(0);
      hand_over_.wait_empty(at_, 1);
      fill(1);
      request(kHalvesAhead - 1);
    }
  }

 private:
  static constexpr int kRows = kWarpKeys / 8;  // of a lane
  static constexpr int kHalfPieces = kRows * SparseFormat::kScaleCount / 2;

  struct Piece {
    tile::Chunk codes[2];
    float scale;
  };

  // Too few loads fit the registers to cover the latency of memory.
  ATTENTILE_DEVICE void prefetch() const {
    const uintptr_t key = row_key(walk_.upcoming_key(), ptx::lane_index() / 2);
    const uintptr_t first = key + opaque(ptx::lane_index() % 2 * 384);
    ATTENTILE_UNROLL
    for (int line = 0; line < 3; ++line) ptx::prefetch_line_if(key != 0, first + 128 * line);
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
                      sources_[i / 2] != 0);
    }
  }

  ATTENTILE_DEVICE void request(int half) {
    ATTENTILE_UNROLL
    for (int piece = 0; piece < kHalfPieces; ++piece) {
      const uintptr_t key = sources_[piece % kRows];
      const int group = (half * kHalfPieces + piece) / kRows;
      const uintptr_t codes = key + opaque(16 * tile::lane_in_quad()) + group * kScaleGroupChannels;
      Piece& target = waiting_[half][piece];
      target.scale = ptx::load_or(0.0F, key != 0, key + SparseFormat::kScalesAt + 4 * group);
      ptx::load_if(key != 0, target.codes[0].words, codes);
      ptx::load_if(key != 0, target.codes[1].words, codes + tile::kPanelColumns);
    }
  }

  // A lane's four chunks of a piece. Neighbouring rows have opposite parities in the swizzle, so a
  // store meets no bank twice.
  ATTENTILE_DEVICE tile::Chunk& target(int lane, int half, int piece, int chunk) const {
    const int panel = piece / kRows * 2 + chunk / 2;
    tile::Chunk* const first = latent_chunk(half, lane / 4, lane % 4 * 2 + chunk % 2);
    return first[piece % kRows * kEightRows + panel * kPanel];
  }

  // A store keeps its registers until the products let it through, so a piece's stores go together.
  // The branch before them keeps ptxas from spreading them out.
  ATTENTILE_DEVICE void fill(int half) {
    const int lane = ptx::lane_index();
    ATTENTILE_UNROLL
    for (int piece = 0; piece < kHalfPieces; ++piece) {
      const Piece& source = waiting_[half][piece];
      tile::ScaledWidener widener(source.scale);
      tile::Chunk chunks[4];
      ATTENTILE_UNROLL
      for (int chunk = 0; chunk < 4; ++chunk) {
        const uint32_t* codes = source.codes[chunk / 2].words + chunk % 2 * 2;
        chunks[chunk] = widener.widen(codes[0], codes[1]);
      }
      if (const float owed = widener.owed_factor(); ptx::any_lane(owed != 1)) {
        ATTENTILE_UNROLL
        for (tile::Chunk& chunk : chunks) tile::multiply(chunk, owed);
      }
      ATTENTILE_UNROLL
      for (int chunk = 0; chunk < 4; ++chunk) target(lane, half, piece, chunk) = chunks[chunk];
    }
    hand_over_.fill(at_, half);
  }

  uintptr_t sources_[kRows];
  Piece waiting_[2][kHalfPieces];
};

template <class Config, int kHalvesAhead>
ATTENTILE_DEVICE void load_listed_keys(const SparseParams& params,
                                       SparseRing<typename Config::Element>& ring,
                                       SparseHandOver& hand_over, int warp) {
  ListWalk::prefetch_first_list(params);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if constexpr (Config::kQuantised) {
    QuantisedLoader<kHalvesAhead>(params, ring, hand_over, warp).run();
  } else {
    PlainLoader<typename Config::Element>(params, ring, hand_over, warp).run();
  }
}

}  // namespace attentile::hopper
