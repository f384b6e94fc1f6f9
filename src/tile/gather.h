// Fills rows of a shared tile from anywhere in global memory, which TMA can do only for long runs.
// A whole warp calls each function, for kCount rows from `first_row`, a multiple of 8.
#pragma once

#include <cstdint>

#include "ptx/async_copy.h"
#include "ptx/thread.h"
#include "tile/fp8.h"
#include "tile/shared.h"

namespace attentile::tile {

// Whether the lane has a part in the eight chunks from `first`, in a row of kChunks.
template <int kChunks>
ATTENTILE_DEVICE bool moves_chunk(int lane, int first) {
  return first + 8 <= kChunks || first + lane % 8 < kChunks;
}

// With kWhole, every row exists and fills the tile's width.
template <int kCount, int kSpread, bool kWhole, class Element, int kRows, int kColumns,
          class... Policy>
ATTENTILE_DEVICE void copy_rows(SharedTile<Element, kRows, kColumns>& tile, int first_row,
                                const void* own_row, int bytes, Policy... policy) {
  constexpr int kChunks = kColumns / 8 / kSpread;
  constexpr int kBatch =
      kWhole && kCount % 16 == 0 ? 4 : 2;  // fours of rows whose shuffles overlap
  const int lane = ptx::lane_index();
  ATTENTILE_NO_UNROLL
  for (int first = 0; first < kCount; first += 4 * kBatch) {
    uintptr_t sources[kBatch];
    ATTENTILE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      sources[i] = ptx::shuffle(reinterpret_cast<uintptr_t>(own_row), first + 4 * i + lane / 8);
    }
    if (!moves_chunk<kChunks>(lane, 0)) continue;
    ATTENTILE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      const int reach = (sources[i] != 0 ? bytes : 0) - 16 * (lane % 8);
      Chunk* const target = tile.chunk(i % 2 * 4 + lane / 8, kSpread * (lane % 8)) +
                            8 * (first_row + first + i / 2 * 8);
      ATTENTILE_UNROLL
      for (int chunk = 0; chunk < kChunks; chunk += 8) {
        if (!moves_chunk<kChunks>(lane, chunk)) continue;
        ptx::copy_async(target + kSpread * chunk * kRows, sources[i] + 16 * (lane % 8) + 16 * chunk,
                        kWhole || 16 * chunk < reach, policy...);
      }
    }
  }
}

// Eight lanes move 128 bytes of a row. With kSpread 2, each chunk is followed by a free one.
//
// Lane r gives the address of row r, or null for zeros. Zeros also follow a row's first `bytes`.
// A ptx::CachePolicy may come last.
template <int kCount, int kSpread = 1, class Element, int kRows, int kColumns, class... Policy>
ATTENTILE_DEVICE void gather_rows(SharedTile<Element, kRows, kColumns>& tile, int first_row,
                                  const void* own_row, int bytes, Policy... policy) {
  const bool lacks_row = own_row == nullptr && (kCount == 32 || ptx::lane_index() < kCount);
  if (ptx::any_lane(lacks_row || bytes < 2 * kColumns / kSpread)) {
    copy_rows<kCount, kSpread, false>(tile, first_row, own_row, bytes, policy...);
  } else {
    copy_rows<kCount, kSpread, true>(tile, first_row, own_row, bytes, policy...);
  }
}

// gather_rows for a whole tile in two steps, of which the second has little but the copies.
template <class Element, int kRows, int kColumns>
class PreparedGather {
 public:
  ATTENTILE_DEVICE explicit PreparedGather(const void* own_row) {
    ATTENTILE_UNROLL
    for (int four = 0; four < kRows / 4; ++four) {
      rows_[four] =
          ptx::shuffle(reinterpret_cast<uintptr_t>(own_row), 4 * four + ptx::lane_index() / 8);
    }
  }

  ATTENTILE_DEVICE void start(SharedTile<Element, kRows, kColumns>& tile, int bytes) const {
    const int lane = ptx::lane_index();
    ATTENTILE_UNROLL
    for (int four = 0; four < kRows / 4; ++four) {
      Chunk* const target = tile.chunk(four % 2 * 4 + lane / 8, lane % 8) + 64 * (four / 2);
      ATTENTILE_UNROLL
      for (int chunk = 0; chunk < kColumns / 8; chunk += 8) {
        const int byte = 16 * (chunk + lane % 8);
        ptx::copy_async(target + chunk * kRows, rows_[four] + byte,
                        rows_[four] != 0 && byte < bytes);
      }
    }
  }

 private:
  uintptr_t rows_[kRows / 4];
};

// Widens E4M3 rows in place, once gather_rows<.., 2> has landed them. A thread takes the chunks
// that it would have copied, so a warp that widens its own rows needs only ptx::wait_for_copies
// first.
template <int kCount, class Element, int kRows, int kColumns>
ATTENTILE_DEVICE void widen_rows(SharedTile<Element, kRows, kColumns>& tile, int first_row) {
  constexpr int kChunks = kColumns / 16;
  const int lane = ptx::lane_index();
  if (!moves_chunk<kChunks>(lane, 0)) return;
  ATTENTILE_NO_UNROLL
  for (int row = first_row + lane / 8; row < first_row + kCount; row += 4) {
    Chunk* const even = tile.chunk(row, 2 * (lane % 8));
    Chunk* const odd = tile.chunk(row, 2 * (lane % 8) + 1);
    ATTENTILE_UNROLL
    for (int chunk = 0; chunk < kChunks; chunk += 8) {
      if (!moves_chunk<kChunks>(lane, chunk)) continue;
      const Chunk narrow = even[2 * chunk * kRows];
      const auto widened = [&](int word) {
        Chunk wide;
        widen<Element, Pairing::kAdjacent>(narrow.words[word], wide.words[0], wide.words[1]);
        widen<Element, Pairing::kAdjacent>(narrow.words[word + 1], wide.words[2], wide.words[3]);
        return wide;
      };
      even[2 * chunk * kRows] = widened(0);
      odd[2 * chunk * kRows] = widened(2);
    }
  }
}

}  // namespace attentile::tile
