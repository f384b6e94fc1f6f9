// Tiles of 16-bit elements in shared memory, as TMA writes them and wgmma reads them.
#pragma once

#include <cstdint>

#include "ptx/mbarrier.h"
#include "ptx/thread.h"
#include "ptx/tma.h"

namespace attentile::tile {

// The widest row that the 128-byte swizzle takes.
inline constexpr int kPanelColumns = 64;

// Eight elements: the unit of the swizzle, and the widest access of one thread.
struct alignas(16) Chunk {
  uint32_t words[4];
};

// A wgmma operand in shared memory, under the 128-byte swizzle. Fields count 16 bytes.
class Descriptor {
 public:
  ATTENTILE_DEVICE Descriptor(const void* start, uint32_t panel_bytes)
      : low_((ptx::shared_address(start) & 0x3FFFFU) >> 4U | panel_bytes >> 4U << 16U) {}

  ATTENTILE_DEVICE uint64_t at(uint32_t offset_bytes) const {
    constexpr uint64_t kEightRowStride = uint64_t{1024 / 16} << 32U;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62U;
    return kSwizzle128 | kEightRowStride | (low_ + offset_bytes / 16);
  }

 private:
  uint32_t low_;
};

// Panels of 64 columns, one after another. Chunk c of row r is stored at place c ^ (r % 8).
template <class Element, int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static_assert(sizeof(Element) == 2 && kRows % 8 == 0 && kColumns % kPanelColumns == 0);
  static constexpr int kPanels = kColumns / kPanelColumns;
  static constexpr uint32_t kRowBytes = 128;
  static constexpr uint32_t kPanelBytes = kRows * kRowBytes;

  Chunk chunks[kPanels][kRows][8];

  ATTENTILE_DEVICE const Chunk* chunk(int row, int index) const {
    return &chunks[index / 8][row][(index % 8) ^ (row % 8)];
  }

  ATTENTILE_DEVICE Descriptor descriptor(int first_row = 0) const {
    return {chunks[0][first_row], kPanelBytes};
  }

  // The offset of the 16 columns, or the 16 rows, that one product contracts.
  static constexpr uint32_t column_step(int step) { return step / 4 * kPanelBytes + step % 4 * 32; }
  static constexpr uint32_t row_step(int step) { return step * 16 * kRowBytes; }

  // `map` has axes (column, head, token, slab), and a box of `rows` rows by one panel.
  ATTENTILE_DEVICE void load(const ptx::TensorMap& map, int head, int token, int slab,
                             ptx::Mbarrier& barrier, ptx::Eviction eviction, int rows = kRows) {
    ptx::mbarrier_arrive_expecting(barrier, rows * kRowBytes * kPanels);
    ATTENTILE_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::tma_load(chunks[panel], map, {panel * kPanelColumns, head, token, slab}, barrier,
                    eviction);
    }
  }

  ATTENTILE_DEVICE static void prefetch(const ptx::TensorMap& map, int head, int token, int slab) {
    ATTENTILE_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::tma_prefetch_to_l2(map, {panel * kPanelColumns, head, token, slab});
    }
  }

  ATTENTILE_DEVICE void zero_row(int row) {
    ATTENTILE_NO_UNROLL
    for (int index = 0; index < 8 * kPanels; ++index) {
      chunks[index / 8][row][(index ^ row) % 8] = {};
    }
  }
};

}  // namespace attentile::tile
