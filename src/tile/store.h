// Writes an accumulator's rows to global memory, straight from registers. That takes no shared
// memory and no barrier, and lets each row have its own address.
#pragma once

#include <cstdint>

#include "ptx/global.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace attentile::tile {

// Lanes that differ in `lane_bit` trade: the lower one's `high` for the upper one's `low`.
ATTENTILE_DEVICE void trade(uint32_t& low, uint32_t& high, int lane_bit) {
  const bool upper = (ptx::lane_index() & lane_bit) != 0;
  const uint32_t received = ptx::shuffle_xor(upper ? low : high, lane_bit);
  low = upper ? received : low;
  high = upper ? high : received;
}

// Word w of lane l becomes word l of lane w.
ATTENTILE_DEVICE void transpose_quad(Chunk& chunk) {
  trade(chunk.words[0], chunk.words[1], 1);
  trade(chunk.words[2], chunk.words[3], 1);
  trade(chunk.words[0], chunk.words[2], 2);
  trade(chunk.words[1], chunk.words[3], 2);
}

// From 128 bytes of each quad's row, gives a pair of quads one whole line of memory in each chunk:
// the even quad's row in `first`, and the odd one's in `second`. Lane l has chunk l % 8 of each.
ATTENTILE_DEVICE void join_lines(Chunk& first, Chunk& second) {
  ATTENTILE_UNROLL
  for (int word = 0; word < 4; ++word) trade(first.words[word], second.words[word], 4);
}

// Stores the first `columns` (a multiple of 8, or 0) of one of the thread's rows, times `scale`.
template <class Element, int kColumns>
ATTENTILE_DEVICE void store_row(Element* destination, int columns, Accumulator<kColumns>& source,
                                int row, float scale) {
  Chunk* const first = reinterpret_cast<Chunk*>(destination) + lane_in_quad();
  const int reach = columns - 8 * lane_in_quad();
  ATTENTILE_UNROLL
  for (int group = 0; group < kColumns / 32; ++group) {
    Chunk chunk;
    ATTENTILE_UNROLL
    for (int word = 0; word < 4; ++word) {
      const int slot = 8 * group + 2 * word;
      chunk.words[word] =
          ptx::pack<Element>(source.at(row, slot) * scale, source.at(row, slot + 1) * scale);
    }
    transpose_quad(chunk);
    ptx::store_if(32 * group < reach, first + 4 * group, chunk.words);
  }
}

// The same as E4M3, which saturates.
template <int kColumns>
ATTENTILE_DEVICE void store_row(Fp8* destination, int columns, Accumulator<kColumns>& source,
                                int row, float scale) {
  float* const first = reinterpret_cast<float*>(destination) + 2 * lane_in_quad();
  const int reach = columns - 8 * lane_in_quad();
  ATTENTILE_UNROLL
  for (int group = 0; group < kColumns / 32; ++group) {
    Chunk pairs;
    ATTENTILE_UNROLL
    for (int word = 0; word < 4; ++word) {
      const int slot = 8 * group + 2 * word;
      pairs.words[word] =
          ptx::pack_fp8(source.at(row, slot) * scale, source.at(row, slot + 1) * scale);
    }
    transpose_quad(pairs);
    ptx::store_if(32 * group < reach, first + 8 * group,
                  ptx::float_of(pairs.words[0] | pairs.words[1] << 16U),
                  ptx::float_of(pairs.words[2] | pairs.words[3] << 16U));
  }
}

// The same without rounding.
template <int kColumns>
ATTENTILE_DEVICE void store_sums(float* destination, int columns, Accumulator<kColumns>& source,
                                 int row) {
  float* const first = destination + first_column();
  ATTENTILE_UNROLL
  for (int slot = 0; slot < source.kSlots; slot += 2) {
    ptx::store_if(slot_offset(slot) < columns, first + slot_offset(slot), source.at(row, slot),
                  source.at(row, slot + 1));
  }
}

}  // namespace attentile::tile
