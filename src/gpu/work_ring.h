// What a decode block's scheduler warp shares with the block's other warps.
#pragma once

#include <cstdint>

#include "core/splitting.h"
#include "gpu/decode_params.h"
#include "ptx/mbarrier.h"
#include "ptx/thread.h"
#include "tile/pipeline.h"
#include "tile/registers.h"

namespace attentile::gpu {

struct alignas(16) DecodeWork : Unit {
  Range blocks;       // none: the share has ended
  Range keys;         // seen by some row; no others are read
  Range common_keys;  // seen by every row
  int32_t part_row;   // where its sums go; below 0, it is the whole unit and writes the output
  int32_t follows_same_unit;  // as the work before, whose Q it can keep

  ATTENTILE_DEVICE bool exists() const { return !blocks.empty(); }
};

ATTENTILE_DEVICE void report(const DecodeParams& params, uint32_t errors) {
  if (errors != 0 && params.error_flag != nullptr) ptx::atomic_or(params.error_flag, errors);
}

template <class Read>
ATTENTILE_DEVICE Sequence lane_sequence(const Splitting& splitting, uint32_t& errors, Read read) {
  return splitting.sequence(lesser(ptx::lane_index(), splitting.batch - 1), errors, read);
}

// The scheduler's own, for which it has too few registers.
struct WalkState {
  DecodeWork draft;
  DecodeWork guess;
  Sequence sequences[kSelfScheduledBatch];  // as the walk takes them to be
  int32_t line;                             // its length
  Range share;
  int32_t team;
  int32_t member;  // this block's place in the team
  Range places;    // of the sequence
  int32_t passes;
  int32_t span;  // of each pass
};

// Works on their way from the scheduler to the block's other warps.
struct WorkRing {
  static constexpr int kSlots = 4;

  DecodeWork works[kSlots];
  WalkState walk;
  CutUnit cluster_unit;                     // with cluster_parts, once the works have ended
  Sequence sequences[kSelfScheduledBatch];  // of a batch without a schedule
  tile::Pipeline<kSlots> pipeline;
  ptx::Mbarrier sequences_read;

  ATTENTILE_DEVICE void init(int reading_warps) {
    pipeline.init(reading_warps);
    ptx::mbarrier_init(sequences_read, tile::kWarpThreads);
  }

  // One warp other than the scheduler calls this, just after its wait for the previous kernel.
  ATTENTILE_DEVICE void read_sequences(const DecodeParams& params) {
    if (params.schedule != nullptr) return;
    uint32_t errors = 0;
    sequences[ptx::lane_index()] = lane_sequence(params.splitting, errors, PlainRead{});
    ptx::mbarrier_arrive(sequences_read);
    report(params, errors);
  }

  // Each reading warp calls this once.
  template <class Visit>
  ATTENTILE_DEVICE void for_each(Visit visit) {
    for (tile::Cursor<kSlots> at;; at.advance()) {
      pipeline.wait_full(at);
      const DecodeWork& work = works[at.stage()];
      if (!ptx::any_lane(work.exists())) return;
      visit(work);
      pipeline.release(at);
    }
  }
};

}  // namespace attentile::gpu
