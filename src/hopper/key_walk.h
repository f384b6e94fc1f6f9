// Visits a work's key blocks in order, leaving out those that a key mask or an explicit mask hides
// from the whole tile. A whole warp calls each function.
#pragma once

#include <cstdint>

#include "core/mask_summary.h"
#include "core/schedule.h"
#include "hopper/forward_params.h"
#include "hopper/forward_shared.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::hopper {

template <class Config>
class KeyWalk {
 public:
  ATTENTILE_DEVICE KeyWalk(const ForwardParams& params, const Work& work)
      : params_(params), work_(work), ahead_{work.blocks.first_key, 0}, left_(work.blocks.count) {
    if (!seek_visible()) {
      const KeyBlocks none = cover_keys({0, 0}, 0, Config::kKeys);
      ahead_ = {none.first_key, 0};
      left_ = none.count;
    }
  }

  // At most this many blocks are still to come.
  ATTENTILE_DEVICE int32_t left() const { return left_; }

  ATTENTILE_DEVICE KeyBlock next() {
    KeyBlock block = ahead_;
    if (!work_.common_keys.covers({block.first_key, block.first_key + Config::kKeys})) {
      block.flags |= KeyBlock::kPartial;
    }
    step();
    if (!seek_visible()) block.flags |= KeyBlock::kLast;
    return block;
  }

 private:
  ATTENTILE_DEVICE void step() {
    ahead_ = {ahead_.first_key + Config::kKeys, 0};
    --left_;
  }

  ATTENTILE_DEVICE bool seek_visible() {
    if constexpr (Config::kGeneral) {
      while (left_ > 0 && !inspect_ahead()) step();
    }
    return left_ > 0;
  }

  // Sets the block's flags, and says whether any of it may be visible.
  ATTENTILE_DEVICE bool inspect_ahead() {
    const Range keys{greater(ahead_.first_key, 0), ahead_.first_key + Config::kKeys};
    if (keys.empty()) return false;
    if (params_.score.key_mask.data != nullptr &&
        !merge_lanes(key_mask_flags(keys), KeyBlock::kHasDeadKeys)) {
      return false;
    }
    return params_.score.mask.data == nullptr || merge_lanes(mask_flags(keys), KeyBlock::kMasked);
  }

  ATTENTILE_DEVICE bool merge_lanes(uint32_t summary_flags, uint32_t flag_if_changed) {
    if (ptx::any_lane((summary_flags & MaskSummary::kSomeChanged) != 0)) {
      ahead_.flags |= flag_if_changed;
    }
    return ptx::any_lane((summary_flags & MaskSummary::kSomeVisible) != 0);
  }

  ATTENTILE_DEVICE uint32_t key_mask_flags(Range keys) const {
    const uint8_t* live = params_.score.key_mask_of(work_.sequence);
    uint32_t flags = 0;
    ATTENTILE_UNROLL
    for (int offset = 0; offset < Config::kKeys; offset += tile::kWarpThreads) {
      const int key = lesser(keys.begin + offset + ptx::lane_index(), keys.end - 1);
      flags |= live[key] != 0 ? MaskSummary::kSomeVisible : MaskSummary::kSomeChanged;
    }
    return flags;
  }

  // Lanes spread over the tile's cells: eight across, four down.
  ATTENTILE_DEVICE uint32_t mask_flags(Range keys) const {
    static_assert(Config::kKeys <= 7 * MaskSummary::kCellSize);
    const MaskSummary& summary = params_.mask_summary;
    const Range across = MaskSummary::cells_of(keys, summary.key_cells);
    const Range down = MaskSummary::cells_of({greater(work_.tokens.begin, 0), work_.tokens.end},
                                             summary.token_cells);
    const int column = lesser(across.begin + ptx::lane_index() % 8, across.end - 1);
    const int heads = lesser(params_.schedule.tiling.rows.heads.value(), summary.heads);
    uint32_t flags = 0;
    ATTENTILE_NO_UNROLL
    for (int head = work_.head; head < work_.head + heads; ++head) {
      ATTENTILE_NO_UNROLL
      for (int cell = down.begin + ptx::lane_index() / 8; cell < down.end; cell += 4) {
        flags |= summary.row(work_.sequence.batch, head, cell)[column];
      }
    }
    return flags;
  }

  const ForwardParams& params_;
  const Work& work_;
  KeyBlock ahead_;
  int32_t left_;
};

}  // namespace attentile::hopper
