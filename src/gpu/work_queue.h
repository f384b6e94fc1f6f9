// A persistent block's view of the schedule: which work is next. A whole warp calls each function.
#pragma once

#include <cstdint>

#include "core/schedule.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/pipeline.h"
#include "tile/registers.h"

namespace attentile::gpu {

template <bool kMayPair>
class WorkQueue {
 public:
  ATTENTILE_DEVICE explicit WorkQueue(const Schedule& schedule) : schedule_(schedule) {}

  // Whether blocks race for works. If so, claiming early would unbalance them.
  ATTENTILE_DEVICE bool is_shared() const { return schedule_.header != nullptr; }

  ATTENTILE_DEVICE void claim_next() {
    on_partner_ = has_partner_ && !on_partner_;
    if (on_partner_) return;
    if (is_shared()) {
      uint32_t claimed = 0;
      if (ptx::lane_index() == 0) claimed = ptx::atomic_add(&schedule_.header->claimed_works, 1U);
      index_ = static_cast<int32_t>(ptx::shuffle(claimed, 0));
    }
    index_ += ptx::block_count();
  }

  // For a kernel that deals the works out itself. In a listed schedule, indices must not fall.
  ATTENTILE_DEVICE void skip_to(int32_t index) { index_ = index; }

  ATTENTILE_DEVICE Work current(int32_t block_keys) {
    const Tiling& tiling = schedule_.tiling;
    Sequence sequence;
    TilePlace place;
    if (schedule_.listed == nullptr) {
      if (index_ >= schedule_.works) return {};
      place = schedule_.order.place(index_);
      const int32_t batch = tiling.units_per_sequence.quotient(place.unit);
      place.unit = tiling.units_per_sequence.remainder(place.unit);
      if (kMayPair && tiling.paired) {
        const int32_t partner = tiling.rows.tile_count(schedule_.queries) - 1 - place.tile;
        has_partner_ = partner != place.tile;
        if (on_partner_) place.tile = partner;
      }
      sequence = batched_sequence(batch, schedule_.queries, schedule_.keys);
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

  const Schedule& schedule_;
  int32_t index_ = ptx::block_index();
  int32_t entry_ = 0;
  bool has_partner_ = false;
  bool on_partner_ = false;
};

// Works lie in a ring and need no release: the pipeline of row tiles keeps the scheduler within its
// stages plus two of the oldest work that a consumer still reads.
inline constexpr int kWorkSlots = 8;

// A loader asks for the next work this many blocks before the end: soon enough to hide the claim
// and the load of its rows, late enough that the multiprocessor which will be free first gets it.
inline constexpr int kLeadBlocks = 4;

// The scheduler warp. One lane calls post(slot, work) for each work, and for the empty one at the
// end, as soon as the loaders have released the one before.
template <class Queue, class Post>
ATTENTILE_DEVICE void post_works(Queue& queue, int32_t block_keys, tile::Pipeline<1>& pipeline,
                                 Post post) {
  tile::Cursor<1> at;
  for (tile::Cursor<kWorkSlots> slot;; slot.advance()) {
    const Work work = queue.current(block_keys);
    pipeline.wait_empty(at);
    if (ptx::elect_one()) {
      post(slot.stage(), work);
      ptx::mbarrier_arrive(pipeline.full(at));
    }
    if (!work.exists()) return;
    at.advance();
    if (queue.is_shared()) pipeline.wait_empty(at);
    queue.claim_next();
  }
}

// A loader warp's end of that.
class WorkInbox {
 public:
  // Gives the work's slot.
  ATTENTILE_DEVICE uint32_t wait(tile::Pipeline<1>& pipeline) const {
    pipeline.wait_full(at_);
    return slot_.stage();
  }

  ATTENTILE_DEVICE void release(tile::Pipeline<1>& pipeline) const { pipeline.release(at_); }

  ATTENTILE_DEVICE void advance() {
    at_.advance();
    slot_.advance();
  }

 private:
  tile::Cursor<1> at_;
  tile::Cursor<kWorkSlots> slot_;
};

}  // namespace attentile::gpu
