// A persistent block's view of the schedule: which work is next. A whole warp calls each function.
#pragma once

#include <cstdint>

#include "core/schedule.h"
#include "hopper/forward_params.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::hopper {

class WorkQueue {
 public:
  ATTENTILE_DEVICE explicit WorkQueue(const ForwardSchedule& schedule) : schedule_(schedule) {}

  // Whether blocks race for works. If so, claiming early would unbalance them.
  ATTENTILE_DEVICE bool is_shared() const { return schedule_.header != nullptr; }

  ATTENTILE_DEVICE void claim_next() {
    if (is_shared()) {
      uint32_t claimed = 0;
      if (ptx::lane_index() == 0) claimed = ptx::atomic_add(&schedule_.header->claimed_works, 1U);
      index_ = static_cast<int32_t>(ptx::shuffle(claimed, 0));
    }
    index_ += ptx::block_count();
  }

  ATTENTILE_DEVICE Work current(int32_t block_keys) {
    const Tiling& tiling = schedule_.tiling;
    Sequence sequence;
    TilePlace place;
    if (schedule_.listed == nullptr) {
      if (index_ >= schedule_.works) return {};
      place = schedule_.order.place(index_);
      const int32_t batch = tiling.units_per_sequence.quotient(place.unit);
      place.unit = tiling.units_per_sequence.remainder(place.unit);
      sequence = {batch, batch, batch, schedule_.queries, schedule_.keys};
    } else {
      if (index_ >= schedule_.header->listed_works) return {};
      const ListedSequence listed = find_listed();
      sequence = listed.sequence;
      const int32_t first_work = listed.end_work - tiling.works_of(sequence.queries);
      place = tiling.order(1, sequence.queries, sequence.keys).place(index_ - first_work);
    }
    return tiling.work(sequence, place, block_keys);
  }

 private:
  // Indices only grow, so the search goes on from the last find, 32 sequences at a time.
  ATTENTILE_DEVICE ListedSequence find_listed() {
    const int32_t count = schedule_.header->listed_sequences;
    int passed = 0;
    do {
      const int32_t entry = entry_ + ptx::lane_index();
      passed =
          ptx::count_ones(ptx::ballot(entry < count && schedule_.listed[entry].end_work <= index_));
      entry_ += passed;
    } while (passed == tile::kWarpThreads);
    return schedule_.listed[entry_];
  }

  const ForwardSchedule& schedule_;
  int32_t index_ = ptx::block_index();
  int32_t entry_ = 0;
};

}  // namespace attentile::hopper
