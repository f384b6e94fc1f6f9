// Visits a work's key blocks in order, leaving out those that a mask of any kind hides
// from the whole tile. A whole warp calls each function.
#pragma once

#include <cstdint>

#include "core/schedule.h"
#include "gpu/custom_blocks.h"
#include "gpu/forward_params.h"
#include "ptx/thread.h"

namespace attentile::gpu {

template <class Config>
class KeyWalk {
 public:
  ATTENTILE_DEVICE KeyWalk(const ForwardParams& params, const Work& work)
      : params_(params),
        work_(work),
        ahead_{work.blocks.first_key, 0},
        left_(work.blocks.count),
        seen_(work.blocks.first_key) {
    if (is_custom()) ahead_ = seen_.next_inside(params_.mask_tiles, work_);
    if (!seek_visible()) {
      const KeyBlocks none = cover_keys({0, 0}, 0, Config::kKeys);
      ahead_ = {none.first_key, 0};
      left_ = none.count;
    }
  }

  // At most this many blocks are still to come.
  ATTENTILE_DEVICE int32_t left() const { return left_; }

  ATTENTILE_DEVICE Block next() {
    Block block = ahead_;
    if (!work_.common_keys.covers({block.first, block.first + Config::kKeys})) {
      block.flags |= Block::kPartial;
    }
    step();
    if (!seek_visible()) block.flags |= Block::kLast;
    return block;
  }

 private:
  ATTENTILE_DEVICE bool is_custom() const {
    return follows_custom_mask<Config>(params_.mask_tiles);
  }

  ATTENTILE_DEVICE void step() {
    ahead_ = {ahead_.first + Config::kKeys, 0};
    --left_;
    if (is_custom() && left_ > 0) ahead_ = seen_.next_inside(params_.mask_tiles, work_);
  }

  ATTENTILE_DEVICE bool seek_visible() {
    if constexpr (Config::kGeneral) {
      while (left_ > 0 && !inspect_ahead()) step();
    }
    return left_ > 0;
  }

  // Sets the block's flags, and says whether any of it may be visible.
  ATTENTILE_DEVICE bool inspect_ahead() {
    const Range heads{work_.head, work_.head + params_.schedule.tiling.rows.heads.value()};
    const ScoreRegion<Config::kKeys> region{
        work_.sequence, heads, work_.tokens, {ahead_.first, ahead_.first + Config::kKeys}};
    ahead_.flags |= region.inspect(params_.score, params_.mask_summary);
    return !ahead_.has(Block::kHidden);
  }

  const ForwardParams& params_;
  const Work& work_;
  Block ahead_;
  int32_t left_;
  SeenBlocks<Config::kKeys> seen_;
};

}  // namespace attentile::gpu
