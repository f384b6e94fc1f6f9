// Hand-overs between warps.
#pragma once

#include <cstdint>

#include "ptx/mbarrier.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::tile {

// One side's place in a ring of kStages buffers. It counts through two rounds, since a barrier's
// phase tells only an odd round from an even one.
template <int kStages>
class Cursor {
 public:
  ATTENTILE_DEVICE uint32_t stage() const { return count_ % kStages; }
  ATTENTILE_DEVICE uint32_t parity() const { return count_ / kStages % 2; }

  ATTENTILE_DEVICE void advance() {
    constexpr bool kWrapsByItself = (kStages & (kStages - 1)) == 0;
    ++count_;
    if (!kWrapsByItself && count_ == 2 * kStages) count_ = 0;
  }

 private:
  uint32_t count_ = 0;
};

// The barriers of a ring of buffers that one thread fills and whole warps drain.
template <int kStages>
class Pipeline {
 public:
  ATTENTILE_DEVICE void init(int reading_warps, int loads = 1) {
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::mbarrier_init(full_[stage], loads);
      ptx::mbarrier_init(empty_[stage], reading_warps);
    }
  }

  ATTENTILE_DEVICE void wait_empty(Cursor<kStages> at) {
    ptx::mbarrier_wait(empty_[at.stage()], at.parity() ^ 1U);
  }

  ATTENTILE_DEVICE void wait_empty_idly(Cursor<kStages> at) {
    ptx::mbarrier_wait_idly(empty_[at.stage()], at.parity() ^ 1U);
  }

  // The writer arrives here once for each load, with the bytes that it has asked for.
  ATTENTILE_DEVICE ptx::Mbarrier& full(Cursor<kStages> at) { return full_[at.stage()]; }

  // The writer's whole warp hands over a stage that no load is bound for.
  ATTENTILE_DEVICE void fill_without_loads(Cursor<kStages> at, int loads = 1) {
    ptx::mbarrier_arrive_as_warp(full(at), loads);
  }

  ATTENTILE_DEVICE void wait_full(Cursor<kStages> at) { ptx::mbarrier_wait(full(at), at.parity()); }

  ATTENTILE_DEVICE bool is_full(Cursor<kStages> at) {
    return ptx::mbarrier_test(full(at), at.parity());
  }

  // For this warp, and for any others that it stands in for.
  ATTENTILE_DEVICE void release(Cursor<kStages> at, int warps = 1) {
    ptx::mbarrier_arrive_as_warp(empty_[at.stage()], warps);
  }

  // For a pair of blocks that each fill a part of both rings.
  ATTENTILE_DEVICE void release_in_pair(Cursor<kStages> at) {
    release(at);
    if (ptx::elect_one())
      ptx::mbarrier_arrive_remote(empty_[at.stage()], ptx::rank_in_cluster() ^ 1);
  }

 private:
  ptx::Mbarrier full_[kStages];
  ptx::Mbarrier empty_[kStages];
};

// Warpgroups use one of the multiprocessor's units in rotation, so that the others meanwhile do the
// rest of their step. Tensor cores take a whole warpgroup's turn. Each of its warps has its own
// special-function unit, and so can take its own. Uses a named barrier for each team, from 1.
template <int kWarpgroups, int kTeamThreads = kWarpgroupThreads>
class Turns {
 public:
  ATTENTILE_DEVICE explicit Turns(int team) : team_(team) {
    if (is_last()) pass();
  }

  ATTENTILE_DEVICE void take() const { ptx::named_barrier_sync(1 + team_, kPair); }

  ATTENTILE_DEVICE void pass() const {
    ptx::named_barrier_arrive(1 + (is_last() ? team_ % kTeams : team_ + kTeams), kPair);
  }

  // Leaves no barrier half full.
  ATTENTILE_DEVICE void end() const {
    if (team_ / kTeams == 0) take();
  }

 private:
  static constexpr int kPair = 2 * kTeamThreads;
  static constexpr int kTeams = kWarpgroupThreads / kTeamThreads;  // in a warpgroup

  ATTENTILE_DEVICE bool is_last() const { return team_ / kTeams == kWarpgroups - 1; }

  int team_;
};

struct NoTurns {
  ATTENTILE_DEVICE explicit NoTurns(int /*team*/) {}
  ATTENTILE_DEVICE void take() const {}
  ATTENTILE_DEVICE void pass() const {}
  ATTENTILE_DEVICE void end() const {}
};

}  // namespace attentile::tile
