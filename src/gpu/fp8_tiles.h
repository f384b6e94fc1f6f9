// How the quantising kernels walk the inputs: a block of threads takes a tile at a time, and first
// copies it to shared memory. So all of its loads are in flight at once, and nothing after them
// meets strides, padding or dead memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/fp8.h"
#include "core/quantisation.h"
#include "core/schedule.h"
#include "gpu/fp8_images.h"
#include "gpu/fp8_quantise.h"
#include "gpu/work_queue.h"
#include "portable/chunk.h"
#include "ptx/async_copy.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::gpu {

inline constexpr int kQuantiseThreads = 256;

// Calls visit(work, tile) for the share of the side's block `block`, and syncs after each.
template <class Visit>
ATTENTILE_DEVICE void for_each_tile(const SideTiles& side, const ImageSlots& slots, int32_t block,
                                    Visit visit) {
  WorkQueue<false> queue(side.schedule);
  for (int32_t index = block;; index += side.blocks) {
    queue.skip_to(index);
    const Work work = queue.current(1);
    if (work.tokens.empty()) return;
    visit(work, ImageTile(work, side.schedule.tiling, slots));
    ptx::sync_block();
  }
}

// Found anew for each tile, or the compiler would hold all that follows from it in registers.
ATTENTILE_DEVICE uint32_t fresh_thread_index() {
  return tile::warp_index() * tile::kWarpThreads + ptx::lane_index();
}

// Neighbouring channels, as words.
template <class Element, int kChannels>
struct Packed : portable::Chunk<uint32_t, kChannels * sizeof(Element) / 4> {
  ATTENTILE_DEVICE float operator[](int channel) const {
    return ptx::to_float(Element{static_cast<uint16_t>(this->at[channel / 2] >> channel % 2 * 16)});
  }
};

// The first row of a tile, in q, k or v.
struct TileStart {
  int32_t slab;
  int32_t token;
  int32_t head;
};

struct SourceRow {
  RowIndex index;  // counted from the tile's start
  bool live;
};

template <class Element, int kWidth>
struct alignas(16) StagedRow {
  Element channels[kWidth];

  template <int kChannels>
  ATTENTILE_DEVICE Packed<Element, kChannels> read(int first) const {
    return *reinterpret_cast<const Packed<Element, kChannels>*>(&channels[first]);
  }
};

// Starts to copy source_of(row) to each of `count` rows. Dead rows and channels
// beyond `columns` become zeros. The whole block calls this, and later wait_for_rows().
template <class Element, int kWidth, class SourceOf>
ATTENTILE_DEVICE void stage_rows(StagedRow<Element, kWidth>* rows, int count,
                                 const attentile_input& tensor, int columns, TileStart start,
                                 SourceOf source_of) {
  constexpr int kChannels = portable::kAccessBytes / sizeof(Element);
  constexpr int kLanes = lesser(kWidth / kChannels, 8);  // a line of the caches
  const uint32_t thread = fresh_thread_index();
  const int channel = thread % kLanes * kChannels;
  const uintptr_t first =
      reinterpret_cast<uintptr_t>(tensor.data) +
      (offset_of(tensor.strides, start.slab, start.token, start.head) + channel) * sizeof(Element);
  const Strides bytes{0, tensor.strides.token * int64_t{sizeof(Element)},
                      tensor.strides.head * int64_t{sizeof(Element)}};
  ATTENTILE_NO_UNROLL
  for (int row = thread / kLanes; row < count; row += kQuantiseThreads / kLanes) {
    const SourceRow source = source_of(row);
    const uintptr_t address = first + offset_of(bytes, 0, source.index.token, source.index.head);
    ATTENTILE_UNROLL
    for (int later = 0; later < kWidth; later += kLanes * kChannels) {
      ptx::copy_async(&rows[row].channels[channel + later], address + later * sizeof(Element),
                      source.live && channel + later < columns);
    }
  }
}

ATTENTILE_DEVICE void wait_for_rows() {
  ptx::wait_for_copies();
  ptx::sync_block();
}

// The key_term of each key of a span, or -inf beyond the sequence. The whole block fills it.
struct KeyTerms {
  float terms[kSpanTokens];

  ATTENTILE_DEVICE void fill(const Score& score, const Sequence& sequence, int32_t first_key) {
    if (const int i = ptx::thread_index(); i < kSpanTokens) {
      const int32_t key = first_key + i;
      terms[i] = key < sequence.keys ? key_term(score, sequence, key) : -kInfinity;
    }
    ptx::sync_block();
  }

  ATTENTILE_DEVICE bool is_live(int index) const { return terms[index] != -kInfinity; }
};

// Starts to copy `count` keys of k or v, from the one whose term `terms` begins with.
template <class Element, int kWidth>
ATTENTILE_DEVICE void stage_keys(StagedRow<Element, kWidth>* rows, int count,
                                 const attentile_input& tensor, int columns, TileStart start,
                                 const float* terms) {
  stage_rows(rows, count, tensor, columns, start,
             [&](int key) { return SourceRow{{key, 0}, terms[key] != -kInfinity}; });
}

// Calls launch(element, width) with values whose types stand for the two.
template <class Element, class Launch>
Status with_width(int width, Launch launch) {
  if (width == 64) return launch(Element{}, std::integral_constant<int, 64>{});
  if (width == 128) return launch(Element{}, std::integral_constant<int, 128>{});
  return launch(Element{}, std::integral_constant<int, 256>{});
}

}  // namespace attentile::gpu
