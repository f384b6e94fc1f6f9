// A decode block's scheduler warp: it walks the block's share of the line (core/splitting.h), and
// posts a work for each piece of a unit. The warp finds the sequences, and one lane walks each.
//
// Finding the first work takes longer than loading it. So the warp guesses that work while the
// previous kernel still runs, and afterwards only checks that what it read is the same.
#pragma once

#include <cstdint>

#include "core/splitting.h"
#include "gpu/decode_params.h"
#include "gpu/guess.h"
#include "gpu/line.h"
#include "gpu/work_ring.h"
#include "ptx/async_copy.h"
#include "ptx/mbarrier.h"
#include "ptx/thread.h"
#include "tile/pipeline.h"
#include "tile/registers.h"
#include "tile/softmax.h"

namespace attentile::gpu {

class ShareWalk {
 public:
  ATTENTILE_DEVICE ShareWalk(const DecodeParams& params, WorkRing& ring)
      : params_(params), splitting_(params.splitting), ring_(ring), state_(ring.walk) {}

  // Includes the wait for the previous kernel.
  ATTENTILE_DEVICE void run() {
    Line line(params_);
    if (ptx::lane_index() == 0) state_.guess.blocks = {0, 0};
    const bool is_small = params_.schedule == nullptr;
    if (is_small) {
      uint32_t errors = 0;
      adopt(lane_sequence(splitting_, errors, Peek{}), line);
    } else {
      set_length(line.read_schedule());
    }
    ATTENTILE_NO_UNROLL
    for (stage_ = Stage::kGuessing;; stage_ = Stage::kGuessed) {
      if (stage_ == Stage::kGuessed) confirm(line);
      const bool is_final = stage_ != Stage::kGuessing;
      walk(line);
      if (is_final) break;
    }
    if (ptx::lane_index() == 0) post([](DecodeWork& work) { work.blocks = {0, 0}; });
    if (!is_small) check_schedule();
  }

 private:
  enum class Stage : uint32_t { kGuessing, kGuessed, kGuessPosted, kWalking };

  // So that the first loads find their page ids, keys and queries in L2.
  ATTENTILE_DEVICE void prefetch_for_guess() const {
    constexpr int kLaneKeys = 8;  // which divides any run
    const DecodeWork& work = state_.guess;
    const int32_t block_keys = splitting_.block_keys.value();
    const int32_t key = work.blocks.begin * block_keys + kLaneKeys * ptx::lane_index();
    const int32_t end = lesser(work.blocks.end, work.blocks.begin + 2) * block_keys;
    if (params_.run_keys > 0 && key >= work.keys.begin &&
        key + kLaneKeys <= lesser(end, work.keys.end)) {
      const KeyPlace place = params_.pages.locate(work.sequence.k_slab, key, Peek{});
      const auto prefetch = [&](const RowSource& source) {
        const std::byte* const first = source.row(place.slab, place.token, work.k_head);
        ATTENTILE_NO_UNROLL
        for (int byte = 0; byte < source.row_bytes; byte += 128) {
          ATTENTILE_UNROLL
          for (int row = 0; row < kLaneKeys; ++row)
            ptx::prefetch_to_l2(first + row * source.strides.token + byte);
        }
      };
      if (params_.pages.holds(place)) {
        prefetch(params_.k);
        prefetch(params_.values_are_keys ? params_.k_extra : params_.v);
      }
    }
    ATTENTILE_NO_UNROLL
    for (int row = ptx::lane_index() / 2; row < work.rows.size(); row += tile::kWarpThreads / 2) {
      const RowIndex at = splitting_.row(work, row);
      ATTENTILE_NO_UNROLL
      for (int byte = ptx::lane_index() % 2 * 128; byte < params_.q.row_bytes; byte += 256) {
        ptx::prefetch_to_l2(params_.q.row(work.sequence.q_slab, at.token, at.head) + byte);
      }
    }
  }

  ATTENTILE_DEVICE void adopt(const Sequence& own, Line& line) {
    state_.sequences[ptx::lane_index()] = own;
    set_length(line.set_width(splitting_.width(own)));
  }

  ATTENTILE_DEVICE void set_length(int32_t length) {
    ptx::sync_warp();
    if (ptx::lane_index() == 0) {
      state_.line = length;
      state_.team = splitting_.team.quotient(ptx::block_index());
      state_.member = splitting_.team.remainder(ptx::block_index());
      state_.share = Shares(length, splitting_.teams).of(state_.team);
    }
    ptx::sync_warp();
  }

  // Also brings the line up to date.
  ATTENTILE_DEVICE bool guess_holds(Line& line) {
    if (params_.schedule == nullptr) {
      ptx::mbarrier_wait(ring_.sequences_read, 0);
      const Sequence own = ring_.sequences[ptx::lane_index()];
      if (!ptx::any_lane(own != state_.sequences[ptx::lane_index()])) return state_.guess.exists();
      adopt(own, line);
      return false;
    }
    const int32_t length = line.read_schedule();
    const bool has_same_length = length == state_.line;
    set_length(length);
    if (!state_.guess.exists()) return false;
    const int32_t index = state_.guess.sequence.batch;
    const Range places = line.of(index);
    // A half-written schedule may have led to a later sequence of the share.
    const bool has_same_places = places.contains(state_.share.begin) &&
                                 places.begin == state_.places.begin &&
                                 places.end == state_.places.end;
    uint32_t errors = 0;
    return ptx::any_lane(splitting_.sequence(index, errors) == state_.guess.sequence &&
                         has_same_length && has_same_places);
  }

  ATTENTILE_DEVICE void confirm(Line& line) {
    ptx::sync_warp();
    if (state_.guess.exists()) prefetch_for_guess();
    ptx::wait_for_previous_kernel();
    stage_ = Stage::kWalking;
    if (guess_holds(line) && ptx::lane_index() == 0) {
      post([&](DecodeWork& work) { work = state_.guess; });
      stage_ = Stage::kGuessPosted;
    }
    ptx::allow_next_kernel();
    if (params_.cut_units != nullptr && ptx::lane_index() == 0) {
      CutUnit* const own = params_.cut_units + 2 * ptx::block_index();
      own[0].parts.count = own[1].parts.count = 0;
    }
  }

  ATTENTILE_DEVICE void walk(const Line& line) {
    ptx::sync_warp();  // lane 0 changes the state that all have just read
    for (int32_t index = line.find(state_.share.begin); index < splitting_.batch; ++index) {
      const Range places = line.of(index);
      if (places.begin >= state_.share.end || state_.share.empty()) break;
      if (!places.empty() && places.end <= state_.line && ptx::lane_index() == 0) {
        walk_sequence(index, places);
      }
      // A guess takes only the first sequence, so that it depends on no other one's lengths.
      if (ptx::any_lane(stage_ <= Stage::kGuessed)) break;
    }
  }

  // Each block checks its own entries.
  ATTENTILE_DEVICE void check_schedule() const {
    for (int32_t index = ptx::block_index() * tile::kWarpThreads + ptx::lane_index();
         index < splitting_.batch; index += ptx::block_count() * tile::kWarpThreads) {
      if (scheduled_end(params_.schedule, index) <= scheduled_end(params_.schedule, index - 1)) {
        report(params_, ATTENTILE_BAD_SCHEDULE);
      }
    }
  }

  ATTENTILE_DEVICE void walk_sequence(int32_t index, Range places) {
    const auto read = [&](const int32_t* word) {
      return stage_ == Stage::kGuessing ? ptx::peek(word) : *word;
    };
    uint32_t errors = 0;
    const Sequence& sequence = state_.draft.sequence =
        params_.schedule == nullptr ? state_.sequences[index]
                                    : splitting_.sequence(index, errors, read);
    if (stage_ != Stage::kGuessing) report(params_, errors);
    const int32_t passes = splitting_.passes(sequence);
    if (passes == 0) return;
    // Passes that find no room all go to the sequence's last place.
    const int32_t span = passes == 1 ? places.size() : greater(places.size() / passes, 1);
    state_.places = places;
    state_.passes = passes;
    state_.span = span;
    const int32_t skipped = state_.share.begin - places.begin;
    for (int32_t pass = skipped < span ? 0 : skipped / span; pass < state_.passes; ++pass) {
      const int32_t start = lesser(state_.places.begin + pass * state_.span, state_.places.end - 1);
      if (start >= state_.share.end || stage_ == Stage::kGuessed) return;
      // Under a causal mask, passes from the two ends in turn are about equally long in pairs.
      const int32_t place = pass % 2 == 0 ? pass / 2 : state_.passes - 1 - pass / 2;
      const int32_t unit = place * splitting_.team.value() + state_.member;
      if (unit >= splitting_.units(sequence.queries)) continue;
      DecodeWork& work = state_.draft;
      static_cast<Unit&>(work) = splitting_.unit(sequence, unit);
      work.keys = splitting_.keys_of(work);
      work.common_keys = splitting_.band.keys_of_all(sequence, splitting_.tokens(work));
      work.follows_same_unit = 0;
      walk_unit({start, start + state_.span});
    }
  }

  ATTENTILE_DEVICE void walk_unit(Range places) {
    const DecodeWork& work = state_.draft;
    const Range own = places.intersect(state_.share);
    const Range piece{own.begin - places.begin, own.end - places.begin};
    const Range blocks = splitting_.blocks_of(work.keys);
    if (params_.cut_units != nullptr) {
      const Range taken = items_of_piece<tile::FastMath>(piece, places.size(), blocks.size());
      const bool is_whole = piece.size() == places.size();
      const int32_t slot = 2 * ptx::block_index() + (piece.begin == 0 ? 1 : 0);
      post_draft({blocks.begin + taken.begin, blocks.begin + taken.end},
                 is_whole ? -1 : slot * params_.part_rows);
      if (!is_whole && stage_ == Stage::kWalking)
        params_.cut_units[slot] = describe_cut(work, places);
      return;
    }
    const Cut cut = splitting_.fixed_cut(work, blocks.size());
    const Range taken = items_of_piece<tile::FastMath>(piece, places.size(), cut.count);
    if (params_.cluster_parts > 1) {
      ring_.cluster_unit = {work, splitting_.fixed_rows(work, cut),
                            params_.results.fraction(work, piece.begin, params_.cluster_parts)};
    }
    for (int32_t part = taken.begin; part < taken.end && stage_ != Stage::kGuessed; ++part) {
      const Range all = splitting_.blocks_of(work.keys);
      const int32_t first = all.begin + part * cut.blocks;
      post_draft({first, lesser(first + cut.blocks, all.end)},
                 cut.count == 1 ? -1 : splitting_.fixed_rows(work, cut).of(part));
    }
  }

  ATTENTILE_DEVICE CutUnit describe_cut(const Unit& unit, Range places) const {
    const Shares shares(state_.line, splitting_.teams);
    const int32_t first_team = shares.owner(places.begin);
    const int32_t count = shares.owner(places.end - 1) - first_team + 1;
    const int32_t first_block = first_team * splitting_.team.value() + state_.member;
    const int32_t stride = 2 * splitting_.team.value() * params_.part_rows;
    const int32_t first_row = 2 * first_block * params_.part_rows;
    return {unit,
            {first_row + params_.part_rows, first_row + stride, stride, count},
            params_.results.fraction(unit, state_.team - first_team, count)};
  }

  ATTENTILE_DEVICE void post_draft(Range blocks, int32_t part_row) {
    const auto fill = [&](DecodeWork& work) {
      work = state_.draft;
      work.blocks = blocks;
      work.part_row = part_row;
      // A piece without blocks still owes its rows a result, so it gets one block without keys.
      if (blocks.empty()) {
        work.blocks = {0, 1};
        work.keys = {0, 0};
      }
    };
    if (stage_ == Stage::kGuessing) fill(state_.guess);
    if (stage_ == Stage::kWalking) post(fill);
    state_.draft.follows_same_unit = 1;
    stage_ = stage_ == Stage::kGuessing ? Stage::kGuessed : Stage::kWalking;
  }

  template <class Fill>
  ATTENTILE_DEVICE void post(Fill fill) {
    ring_.pipeline.wait_empty_idly(at_);
    fill(ring_.works[at_.stage()]);
    ptx::mbarrier_arrive(ring_.pipeline.full(at_));
    at_.advance();
  }

  const DecodeParams& params_;
  const Splitting& splitting_;
  WorkRing& ring_;
  WalkState& state_;
  Stage stage_ = Stage::kWalking;  // lane 0's is the true one
  tile::Cursor<WorkRing::kSlots> at_;
};

}  // namespace attentile::gpu
