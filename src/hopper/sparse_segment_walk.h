// Goes through the two segments of a block's works. The loader warps together turn a batch of
// blocks into slots, so that the lengths, an index and its page are waited for about once a work.
#pragma once

#include <cstdint>

#include "core/key_segments.h"
#include "gpu/sparse_params.h"
#include "hopper/sparse_ring.h"
#include "ptx/gather.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::gpu::hopper {

// A round is a block for each warp. A batch has one of the first segment and four of the second,
// which is all that DeepSeek-V4's selecting layers have.
struct SlotBatch {
  static constexpr int kRounds = 5;
  static constexpr int kBlocks = kRounds * kWarpgroupWarps;

  struct alignas(8) Live {
    uint32_t words[2];
  };

  int32_t slots[kBlocks][kListBlock];  // -1 for an entry that does not count
  Live live[kBlocks];
  // Only the first warp uses these. In the ranges, block i starts at i steps.
  Range seen[kSegments][kMostTileTokens];
  int32_t positions[kMostTileTokens];
};

// Of the warp's row lane % 16.
struct SegmentKeys {
  uintptr_t lane_key;  // 0 if that does not count
  uint32_t bytes_to_scales;
};

class SegmentWalk {
 public:
  ATTENTILE_DEVICE SegmentWalk(const SegmentParams& params, SlotBatch& batch, int warp)
      : params_(params), batch_(batch), warp_(warp), work_(ptx::block_index()) {
    if (work_ != 0) return;
    const int thread = warp * tile::kWarpThreads + ptx::lane_index();
    report(params.segments.query_errors(thread, tile::kWarpgroupThreads));
  }

  // For each warp, and before the indices and the page tables are final.
  ATTENTILE_DEVICE static void prefetch_lists(const SegmentParams& params, int32_t work, int warp) {
    const TokenPlace token = params.work(work).token;
    const KeySegment& segment = params.segments[warp % 2];
    const int32_t word = 32 * ptx::lane_index();
    if (warp < 2) {
      const auto list = reinterpret_cast<uintptr_t>(segment.list.indices(token));
      ptx::prefetch_line_if(segment.is_listed && word < segment.list.entries(), list + 4 * word);
    } else if (segment.is_paged() && !params.segments.is_packed()) {
      ptx::prefetch_line_if(word < segment.table.page_size.quotient(segment.room),
                            segment.page_address(token.batch, 0) + 4 * word);
      const uintptr_t length = params.segments.length_address(token.batch);
      ptx::prefetch_line_if(word == 0 && length != 0, length);
    }
  }

  // Whether a tile is left. The warps meet here when a batch is used up.
  ATTENTILE_DEVICE bool find_tile() {
    while (pending_ == 0) {
      if (work_ >= params_.tiling.works) return false;
      read_batch();
    }
    return true;
  }

  ATTENTILE_DEVICE bool has_upcoming() const { return pending_ != 0; }

  ATTENTILE_DEVICE SegmentKeys upcoming() const {
    const int index = ptx::leading_zeros(pending_);
    const int32_t slot = batch_.slots[index][warp_ * kWarpKeys + ptx::lane_index() % kWarpKeys];
    const KeyList& list = params_.segments[segment_of(index)].list;
    return {slot >= 0 ? list.key_address(slot) : 0, list.bytes_to_scales(slot)};
  }

  // Takes the upcoming tile. `notes` has one for each token.
  ATTENTILE_DEVICE SegmentKeys take(TileNote* notes) {
    const SegmentKeys keys = upcoming();
    const int index = ptx::leading_zeros(pending_);
    pending_ ^= kFirstBit >> index;
    const bool ends_work = (pending_ | batches_done_) == 0;
    if (warp_ == 0) write_notes(index, ends_work, notes);
    if (ends_work && work_ < params_.tiling.works) prefetch_lists(params_, work_, warp_);
    return keys;
  }

 private:
  static constexpr uint32_t kFirstBit = 1U << 31U;
  static constexpr int kRounds = SlotBatch::kRounds;
  static constexpr int kWord = tile::kWarpThreads;  // entries
  using Words = int32_t[kRounds][2];

  // What a batch has of one segment, for the tokens of a tile that have one sequence.
  struct Part {
    int32_t first;  // the place of its first block in `entries`
    Range entries;  // of all those tokens
    uint32_t index_limit;
  };

  ATTENTILE_DEVICE static void sync() { ptx::named_barrier_sync(2, tile::kWarpgroupThreads); }

  ATTENTILE_DEVICE static constexpr int segment_of(int index) {
    return index < kWarpgroupWarps ? 0 : 1;
  }
  ATTENTILE_DEVICE static constexpr int rounds_of(int segment) {
    return segment == 0 ? 1 : kRounds - 1;
  }

  // In entries, between the blocks of a part.
  ATTENTILE_DEVICE int32_t step() const { return params_.tiling.splits.value() * kListBlock; }
  ATTENTILE_DEVICE int32_t batch_step(int segment) const {
    return rounds_of(segment) * kWarpgroupWarps * step();
  }

  ATTENTILE_DEVICE void report(uint32_t errors) const {
    if (errors != 0 && params_.error_flag != nullptr) ptx::atomic_or(params_.error_flag, errors);
  }

  ATTENTILE_DEVICE void write_notes(int index, bool ends_work, TileNote* notes) const {
    const int token = ptx::lane_index();
    if (token >= kMostTileTokens) return;
    const Range seen = batch_.seen[segment_of(index)][token];
    const SlotBatch::Live counting = batch_.live[index];
    const auto live = [&](int word) {
      const int32_t first = index * step() + word * kWord;
      const auto below = [&](int32_t end) { return ptx::low_bits(greater(end - first, 0)); };
      return counting.words[word] & below(seen.end) & ~below(seen.begin);
    };
    const uint32_t ending = next_token_ != 0 ? TileNote::kAndAgain : 1;
    notes[token] = {{live(0), live(1)}, ends_work ? ending : 0, batch_.positions[token]};
  }

  // Calls visit(round, word, place) for each of the lane's entries in a segment.
  template <class Visit>
  ATTENTILE_DEVICE void for_own_entries(int segment, const Part& part, Visit visit) const {
    const int32_t own = part.first + warp_ * step() + ptx::lane_index();
    ATTENTILE_UNROLL
    for (int round = 0; round < rounds_of(segment); ++round) {
      ATTENTILE_UNROLL
      for (int word = 0; word < 2; ++word) {
        visit(segment + round, word, own + round * kWarpgroupWarps * step() + word * kWord);
      }
    }
  }

  // Needs no length, so these loads run beside those of the lengths.
  ATTENTILE_DEVICE void request_indices(int segment, const Part& part, TokenPlace token,
                                        Words& keys) const {
    const KeySegment& own = params_.segments[segment];
    if (!own.is_listed) return;
    const auto list = reinterpret_cast<uintptr_t>(own.list.indices(token));
    for_own_entries(segment, part, [&](int round, int word, int32_t place) {
      keys[round][word] = ptx::load_or(-1, place < own.list.entries(), list + 4 * int64_t{place});
    });
  }

  // Afterwards a key is -1 unless it counts.
  ATTENTILE_DEVICE void find_keys(int segment, const Part& part, Words& keys) const {
    const bool is_listed = params_.segments[segment].is_listed;
    const uint32_t limit = is_listed ? part.index_limit : UINT32_MAX;
    const int32_t size = part.entries.size();
    for_own_entries(segment, part, [&](int round, int word, int32_t place) {
      const int32_t key = is_listed ? keys[round][word] : part.entries.begin + place;
      keys[round][word] = place < size && static_cast<uint32_t>(key) < limit ? key : -1;
    });
  }

  ATTENTILE_DEVICE void request_pages(int segment, const TokenRun& run, const Words& keys,
                                      Words& pages) const {
    const KeySegment& own = params_.segments[segment];
    if (!own.is_paged()) return;
    for_own_entries(segment, {}, [&](int round, int word, int32_t) {
      const int32_t key = keys[round][word];
      pages[round][word] = ptx::load_or(0, key >= 0, own.page_address(run.sequence, key));
    });
  }

  // Turns the keys into slots.
  ATTENTILE_DEVICE void find_slots(int segment, TokenRun& run, const Words& pages,
                                   Words& keys) const {
    const KeySegment& own = params_.segments[segment];
    if (!own.is_paged()) {
      return for_own_entries(segment, {}, [&](int round, int word, int32_t) {
        keys[round][word] += keys[round][word] >= 0 ? run.first_slots[segment] : 0;
      });
    }
    int32_t lost = 0;
    for_own_entries(segment, {}, [&](int round, int word, int32_t) {
      const int32_t key = keys[round][word];
      const int32_t slot = own.slot_in(pages[round][word], greater(key, 0));
      lost |= slot & ~key;
      keys[round][word] = key >= 0 ? slot : -1;
    });
    if (lost < 0) run.errors |= own.bad_page;
  }

  ATTENTILE_DEVICE void store_slots(const Words& slots) const {
    const int lane = ptx::lane_index();
    ATTENTILE_UNROLL
    for (int round = 0; round < kRounds; ++round) {
      const int index = round * kWarpgroupWarps + warp_;
      batch_.slots[index][lane] = slots[round][0];
      batch_.slots[index][lane + kWord] = slots[round][1];
      const SlotBatch::Live live{
          {ptx::ballot(slots[round][0] >= 0), ptx::ballot(slots[round][1] >= 0)}};
      if (lane == 0) batch_.live[index] = live;
    }
  }

  // A lane for each token of the tile.
  ATTENTILE_DEVICE void describe_tokens(int32_t first_token, const TokenRun& run,
                                        const Part (&parts)[kSegments]) const {
    const int own = ptx::lane_index();
    if (own >= kMostTileTokens) return;
    const int32_t token = first_token + own - next_token_;
    const bool is_in_run = own >= next_token_ && token < run.end;
    const int32_t key = is_in_run ? token + run.key_shift : -1;
    ATTENTILE_UNROLL
    for (int segment = 0; segment < kSegments; ++segment) {
      const Part& part = parts[segment];
      const Range entries =
          params_.segments[segment].is_listed ? part.entries : params_.segments.range(segment, key);
      const int32_t shift = segment * batch_step(0) - part.first - part.entries.begin;
      batch_.seen[segment][own] = {entries.begin + shift, entries.end + shift};
    }
    const int32_t position = key < 0 ? -1 : params_.segments.position(key);
    batch_.positions[own] = is_in_run ? position : TileNote::kOtherSequence;
    const bool turns = params_.rotation.turns(position);
    const uintptr_t angles = params_.rotation.row_address(position);
    ptx::prefetch_line_if(turns, angles);
    ptx::prefetch_line_if(turns && params_.rotation.is_fp32(), angles + 128);
  }

  // Leaves out blocks in which no entry counts, but a run's last batch keeps one.
  ATTENTILE_DEVICE void read_batch() {
    const KeySegments& segments = params_.segments;
    const SparseWork work = params_.work(work_);
    const TokenPlace first{work.token.batch, work.token.token + next_token_};
    // The second segment is dealt out from the other end, which evens the parts of a split.
    const int32_t offset = work.split * kListBlock;
    Part parts[kSegments] = {{offset + batches_done_ * batch_step(0), {}, 0},
                             {step() - kListBlock - offset + batches_done_ * batch_step(1), {}, 0}};
    Words keys{};
    Words pages{};
    request_indices(0, parts[0], first, keys);
    request_indices(1, parts[1], first, keys);

    const int32_t tile_end = lesser(work.token.token + params_.tile_tokens, params_.tokens);
    TokenRun run = segments.run_at(first);
    run.end = lesser(run.end, tile_end);
    const int32_t first_key = greater(first.token + run.key_shift, 0);
    const int32_t last_key = run.end - 1 + run.key_shift;
    bool has_more = false;
    ATTENTILE_UNROLL
    for (int segment = 0; segment < kSegments; ++segment) {
      Part& part = parts[segment];
      part.entries = {segments.first_entry(segment, first_key),
                      segments.entries(segment, first, last_key).end};
      part.index_limit = segments.index_limit(segment, last_key);
      has_more |= part.first + batch_step(segment) < part.entries.size();
    }
    find_keys(0, parts[0], keys);
    find_keys(1, parts[1], keys);
    request_pages(0, run, keys, pages);
    request_pages(1, run, keys, pages);
    if (warp_ == 0) describe_tokens(first.token, run, parts);
    find_slots(0, run, pages, keys);
    find_slots(1, run, pages, keys);
    report(run.errors);
    sync();  // no warp still reads the last batch
    store_slots(keys);
    sync();

    const int index = kWord - 1 - ptx::lane_index();
    const SlotBatch::Live live = batch_.live[lesser(index, SlotBatch::kBlocks - 1)];
    pending_ = ptx::ballot(index < SlotBatch::kBlocks && (live.words[0] | live.words[1]) != 0);
    // The votes and the shuffle tell the compiler that all lanes agree.
    batches_done_ = ptx::any_lane(has_more) ? batches_done_ + 1 : 0;
    if (batches_done_ != 0) return;
    next_token_ = ptx::shuffle(run.end < tile_end ? run.end - work.token.token : 0, 0);
    if (next_token_ == 0) work_ += ptx::block_count();
    if (pending_ == 0) pending_ = kFirstBit;
  }

  const SegmentParams& params_;
  SlotBatch& batch_;
  int warp_;
  // Where the next batch starts.
  int32_t work_;
  int32_t next_token_ = 0;  // of the tile
  int32_t batches_done_ = 0;
  uint32_t pending_ = 0;  // a bit for each block of this batch yet to be taken, from the top
};

}  // namespace attentile::gpu::hopper
