// How the indexer's blocks share the work, with no schedule from the host. The groups of tokens lie
// along a line, each as long as its keys, and each block takes an equal share of it.
#pragma once

#include <cstdint>

#include "core/numeric.h"
#include "gpu/indexer_params.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/scan.h"

namespace attentile::gpu {

struct IndexWork {
  RowPlace first;  // the group's first token
  Range keys;      // stages count from its beginning
};

template <int kThreads>
class IndexWalk {
  static constexpr int kWarps = kThreads / tile::kWarpThreads;

 public:
  struct Shared {
    int64_t warp_lengths[kWarps];
    int32_t first_group;
    int32_t passed;  // how far into that group the share starts
  };

  // The whole block finds its share: each thread measures a run of groups.
  ATTENTILE_DEVICE IndexWalk(const IndexerParams& params, Shared& shared) : params_(params) {
    const int32_t run = ceil_div(params.groups.size(), kThreads);
    const int32_t first = params.groups.begin + ptx::thread_index() * run;
    const int32_t end = lesser(first + run, params.groups.end);
    uint32_t errors = 0;
    int64_t own = 0;
    ATTENTILE_NO_UNROLL
    for (int32_t group = first; group < end; ++group) own += length_of(whole(group, errors));
    if (errors != 0 && ptx::block_index() == 0 && params.call.error_flag != nullptr) {
      ptx::atomic_or(params.call.error_flag, errors);
    }

    const int warp = tile::warp_index();
    int64_t reached = tile::running_sum(own);
    if (ptx::lane_index() == tile::kWarpThreads - 1) shared.warp_lengths[warp] = reached;
    ptx::sync_block();
    int64_t line = 0;
    ATTENTILE_UNROLL
    for (int other = 0; other < kWarps; ++other) {
      if (other == warp) reached += line;
      line += shared.warp_lengths[other];
    }

    const auto share = ceil_div<int64_t>(line, ptx::block_count());
    const int64_t start = share * ptx::block_index();
    if (reached - own <= start && start < reached)
      mark_start(first, end, start - (reached - own), shared);
    ptx::sync_block();
    left_ = ptx::shuffle(static_cast<int32_t>(clamped<int64_t>(line - start, 0, share)), 0);
    group_ = ptx::shuffle(shared.first_group, 0);
    passed_ = ptx::shuffle(shared.passed, 0);
  }

  // Every warp that walks gets the same works.
  ATTENTILE_DEVICE bool next(IndexWork& work) {
    while (left_ > 0) {
      uint32_t ignored = 0;
      work = whole(group_++, ignored);
      work.keys = {ptx::shuffle(work.keys.begin, 0), ptx::shuffle(work.keys.end, 0)};
      const int32_t taken = lesser(length_of(work) - passed_, left_);
      const int32_t origin = work.keys.begin + (passed_ - kSetupStages) * kIndexStageKeys;
      work.keys = work.keys.intersect({origin, origin + taken * kIndexStageKeys});
      left_ -= taken;
      passed_ = 0;
      if (!work.keys.empty()) return true;
    }
    return false;
  }

 private:
  // What it costs to load a group's queries.
  static constexpr int32_t kSetupStages = 1;
  // Keeps the scales' loads, and the logits' stores, aligned.
  static constexpr int32_t kKeyAlignment = 8;

  ATTENTILE_DEVICE static int32_t length_of(const IndexWork& work) {
    return kSetupStages + ceil_div(work.keys.size(), kIndexStageKeys);
  }

  // From the first key that any of the group's tokens scores to the last.
  ATTENTILE_DEVICE IndexWork whole(int32_t group, uint32_t& errors) const {
    const int32_t tokens = params_.tiling.group_tokens();
    const RowPlace first{params_.sequence_groups.quotient(group),
                         params_.sequence_groups.remainder(group) * tokens};
    const int32_t end = lesser(first.token + tokens, params_.call.ranges.tokens.value());
    Range keys{kTokenLimit, 0};
    ATTENTILE_NO_UNROLL
    for (int32_t token = first.token; token < end; ++token) {
      const Range own = params_.call.scored({first.batch, token}, errors);
      if (!own.empty()) keys = {lesser(keys.begin, own.begin), greater(keys.end, own.end)};
    }
    return {first, {keys.begin & -kKeyAlignment, keys.end}};
  }

  ATTENTILE_DEVICE void mark_start(int32_t group, int32_t end, int64_t passed,
                                   Shared& shared) const {
    uint32_t ignored = 0;
    ATTENTILE_NO_UNROLL
    for (; group + 1 < end; ++group) {
      const int32_t length = length_of(whole(group, ignored));
      if (passed < length) break;
      passed -= length;
    }
    shared.first_group = group;
    shared.passed = static_cast<int32_t>(passed);
  }

  const IndexerParams& params_;
  int32_t left_ = 0;
  int32_t group_ = 0;
  int32_t passed_ = 0;
};

}  // namespace attentile::gpu
