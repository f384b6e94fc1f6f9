// A warp's view of the line of core/splitting.h. The whole warp calls each function of Line.
#pragma once

#include <cstdint>

#include "core/splitting.h"
#include "gpu/decode_params.h"
#include "ptx/global.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/scan.h"

namespace attentile::gpu {

// Where a sequence ends on the line. It may come before the wait for the previous kernel.
ATTENTILE_DEVICE int32_t scheduled_end(const int32_t* schedule, int32_t sequence) {
  return sequence < 0 ? 0 : clamped(ptx::peek(schedule + sequence), 0, kTokenLimit);
}

// Where the sequences lie on the line. Reads are slow while the card's memory is busy, so the lanes
// hold the ends of 32 sequences: all of a small batch, or those where a share is likely to lie.
class Line {
 public:
  ATTENTILE_DEVICE explicit Line(const DecodeParams& params)
      : params_(params), first_(choose_first()) {}

  // Stands in for a schedule. Each lane gives its own sequence's. Returns the line's length.
  ATTENTILE_DEVICE int32_t set_width(int32_t width) {
    own_end_ = tile::running_sum(width);
    return end_of(batch() - 1);
  }

  // Returns the line's length.
  ATTENTILE_DEVICE int32_t read_schedule() {
    own_end_ = scheduled_end(params_.schedule, lesser(first_ + ptx::lane_index(), batch() - 1));
    return read_end(batch() - 1);
  }

  ATTENTILE_DEVICE Range of(int32_t sequence) const {
    return {sequence > 0 ? end_of(sequence - 1) : 0, end_of(sequence)};
  }

  // The first sequence that ends after `place`.
  ATTENTILE_DEVICE int32_t find(int32_t place) const {
    const int ended = ptx::count_ones(ptx::ballot(own_end_ <= place));
    if (params_.schedule == nullptr || (ended < tile::kWarpThreads && (ended > 0 || first_ == 0))) {
      return first_ + ended;
    }
    int32_t found = 0;
    for (int32_t step = batch(); step > 1;) {
      step = ceil_div(step, tile::kWarpThreads);
      const int32_t probe = found + (ptx::lane_index() + 1) * step - 1;
      const bool has_ended = probe < batch() && scheduled_end(params_.schedule, probe) <= place;
      found += step * ptx::count_ones(ptx::ballot(has_ended));
    }
    return found;
  }

 private:
  ATTENTILE_DEVICE int32_t batch() const { return params_.splitting.batch; }

  // Lane 0's sequence, which is a little before where equal lengths would start the block's share.
  ATTENTILE_DEVICE int32_t choose_first() const {
    constexpr int32_t kLead = 12;
    if (params_.schedule == nullptr) return 0;
    const float share = static_cast<float>(ptx::block_index()) *
                        ptx::reciprocal(static_cast<float>(ptx::block_count()));
    return greater(static_cast<int32_t>(share * static_cast<float>(batch())) - kLead, 0);
  }

  ATTENTILE_DEVICE int32_t end_of(int32_t sequence) const {
    const uint32_t lane = sequence - first_;
    if (lane < tile::kWarpThreads) return ptx::shuffle(own_end_, static_cast<int>(lane));
    return read_end(sequence);
  }

  // The lanes must agree, even on an entry that is being written.
  ATTENTILE_DEVICE int32_t read_end(int32_t sequence) const {
    return ptx::shuffle(scheduled_end(params_.schedule, sequence), 0);
  }

  const DecodeParams& params_;
  int32_t first_;
  int32_t own_end_ = 0;
};

}  // namespace attentile::gpu
