// A block of columns, as a loader describes it to the consumers.
#pragma once

#include <cstdint>

#include "core/mask_summary.h"
#include "core/score.h"
#include "core/sequence.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::gpu {

struct alignas(8) Block {
  static constexpr uint32_t kLast = 1;          // of its work
  static constexpr uint32_t kPartial = 2;       // the band hides some column from some row
  static constexpr uint32_t kMasked = 4;        // the explicit mask changes some score
  static constexpr uint32_t kHasDeadKeys = 8;   // the key mask hides some key
  static constexpr uint32_t kHidden = 16;       // the masks hide all of it
  static constexpr uint32_t kHuge = 32;         // backward: some query's LSE is huge
  static constexpr uint32_t kHasLostKeys = 64;  // some key's page is outside the pool
  static constexpr uint32_t kStartsSum = 128;   // 8 bits: its P·V is not added to the one before
  static constexpr uint32_t kCustom = 256;      // with kPartial: so may the custom mask

  // In the fused backward kernel, the bits from here on hold its first row in BackwardRows,
  // modulo 8.
  static constexpr int kRowShift = 16;

  int32_t first;
  uint32_t flags;

  ATTENTILE_DEVICE bool has(uint32_t flag) const { return (flags & flag) != 0; }

  // A branch straight from a vote is one that the compiler knows to be uniform.
  ATTENTILE_DEVICE bool warp_has(uint32_t flag) const { return ptx::any_lane(has(flag)); }
};

// Scores of up to kKeys keys. The ranges may begin below 0.
template <int kKeys>
struct ScoreRegion {
  Sequence sequence;
  Range heads;
  Range queries;
  Range keys;

  // What the key mask and the explicit mask do here, as Block flags. A whole warp calls this.
  ATTENTILE_DEVICE uint32_t inspect(const Score& score, const MaskSummary& summary) const {
    if (queries.end <= 0 || keys.end <= 0) return Block::kHidden;
    uint32_t flags = 0;
    if (score.key_mask.data != nullptr) flags |= merge(key_mask_flags(score), Block::kHasDeadKeys);
    if (score.mask.data != nullptr) flags |= merge(mask_flags(summary), Block::kMasked);
    return flags;
  }

 private:
  ATTENTILE_DEVICE static uint32_t merge(uint32_t lane_flags, uint32_t if_changed) {
    return (ptx::any_lane((lane_flags & MaskSummary::kSomeChanged) != 0) ? if_changed : 0) |
           (ptx::any_lane((lane_flags & MaskSummary::kSomeVisible) != 0) ? 0 : Block::kHidden);
  }

  ATTENTILE_DEVICE uint32_t key_mask_flags(const Score& score) const {
    const uint8_t* live = score.key_mask_of(sequence);
    uint32_t flags = 0;
    ATTENTILE_UNROLL
    for (int offset = 0; offset < kKeys; offset += tile::kWarpThreads) {
      const int key = clamped(keys.begin + offset + ptx::lane_index(), 0, keys.end - 1);
      flags |= live[key] != 0 ? MaskSummary::kSomeVisible : MaskSummary::kSomeChanged;
    }
    return flags;
  }

  // Lanes spread over the cells: eight across, four down.
  ATTENTILE_DEVICE uint32_t mask_flags(const MaskSummary& summary) const {
    static_assert(kKeys <= 7 * MaskSummary::kCellSize);
    const Range across =
        MaskSummary::cells_of({greater(keys.begin, 0), keys.end}, summary.key_cells);
    const Range down =
        MaskSummary::cells_of({greater(queries.begin, 0), queries.end}, summary.token_cells);
    const int column = lesser(across.begin + ptx::lane_index() % 8, across.end - 1);
    const int end_head = lesser(heads.end, heads.begin + summary.heads);
    uint32_t flags = 0;
    ATTENTILE_NO_UNROLL
    for (int head = heads.begin; head < end_head; ++head) {
      ATTENTILE_NO_UNROLL
      for (int cell = down.begin + ptx::lane_index() / 8; cell < down.end; cell += 4) {
        flags |= summary.row(sequence.batch, head, cell)[column];
      }
    }
    return flags;
  }
};

// A dead key's weight is 0, but its K and V may be NaN. A whole warp calls this, then fences.
template <class Element, int kKeys, int kColumns>
ATTENTILE_DEVICE void zero_dead_keys(tile::SharedTile<Element, kKeys, kColumns>& keys,
                                     const uint8_t* live, int32_t first_key) {
  ATTENTILE_NO_UNROLL
  for (int row = ptx::lane_index(); row < kKeys; row += tile::kWarpThreads) {
    const int key = first_key + row;
    if (key >= 0 && live[key] == 0) keys.zero_row(row);
  }
}

}  // namespace attentile::gpu
