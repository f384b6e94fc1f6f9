// Reads rows from global memory into registers, 16 bytes to a lane. Each row has its own address.
#pragma once

#include <cstdint>

#include "ptx/gather.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/shared.h"
#include "tile/store.h"

namespace attentile::tile {

// One of the thread's rows, on its way. It has zeros after `columns` (a multiple of 8, or 0).
template <int kColumns>
class LoadedRow {
 public:
  ATTENTILE_DEVICE LoadedRow(const void* source, int columns) {
    const uintptr_t first = reinterpret_cast<uintptr_t>(source) + sizeof(Chunk) * lane_in_quad();
    const int reach = columns - 8 * lane_in_quad();
    ATTENTILE_UNROLL
    for (int group = 0; group < kColumns / 32; ++group) {
      ptx::load_if(32 * group < reach, chunks_[group].words, first + 64 * group);
    }
  }

  template <class Element>
  ATTENTILE_DEVICE void place(Operand<Element, kColumns>& target, int row) {
    for_each_pair([&](int pair, uint32_t word) {
      target.words[pair / 2][pair % 2 * 2 + row] = word;
      ptx::pin(target.words[pair / 2][pair % 2 * 2 + row]);
    });
  }

  template <class Element>
  ATTENTILE_DEVICE void add_to(Accumulator<kColumns>& sums, int row, float factor) {
    for_each_pair([&](int pair, uint32_t word) {
      ATTENTILE_UNROLL
      for (int half = 0; half < 2; ++half) {
        float& sum = sums.at(row, 2 * pair + half);
        sum =
            ptx::fma(ptx::to_float(Element{static_cast<uint16_t>(word >> 16 * half)}), factor, sum);
      }
    });
  }

 private:
  // Calls visit(pair, word) for slots 2 pair and the next.
  template <class Visit>
  ATTENTILE_DEVICE void for_each_pair(Visit visit) {
    ATTENTILE_UNROLL
    for (int group = 0; group < kColumns / 32; ++group) {
      transpose_quad(chunks_[group]);
      ATTENTILE_UNROLL
      for (int word = 0; word < 4; ++word) visit(4 * group + word, chunks_[group].words[word]);
    }
  }

  Chunk chunks_[kColumns / 32];
};

}  // namespace attentile::tile
