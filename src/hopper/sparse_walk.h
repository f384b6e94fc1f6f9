// Goes through the lists of a block's works, 64 entries at a time and a step ahead of their use.
// Each loader warp has a walk of its own, and all take the same steps.
#pragma once

#include <cstdint>

#include "gpu/sparse_params.h"
#include "ptx/gather.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::gpu::hopper {

struct ListedKeys {
  enum class Place : uint32_t { kInsideWork, kOpensWork, kPastAllWorks };

  uint32_t live[2];
  uintptr_t lane_key;  // of the lane's entry in the walk's own word; 0 if that does not count
  Place place;

  ATTENTILE_DEVICE bool exist() const { return place != Place::kPastAllWorks; }
};

class ListWalk {
 public:
  // A word is 32 entries of a block.
  ATTENTILE_DEVICE ListWalk(const SparseParams& params, int own_word)
      : params_(params), own_word_(own_word) {
    open(ptx::block_index());
    request();
  }

  // For a whole warpgroup, and before the indices are final.
  ATTENTILE_DEVICE static void prefetch_first_list(const SparseParams& params) {
    const SparseWork work = params.tiling.work(ptx::block_index());
    const int thread = ptx::thread_index() % tile::kWarpgroupThreads;
    const int32_t entry = (work.split + thread / 8 * params.tiling.splits.value()) * kListBlock +
                          thread % 8 * (kListBlock / 8);
    const auto list = reinterpret_cast<uintptr_t>(params.keys.indices(work.token));
    ptx::prefetch_line_if(entry < params.keys.entries(), list + sizeof(int32_t) * entry);
  }

  // The next take()'s lane_key, unless that leaves a block out.
  ATTENTILE_DEVICE uintptr_t upcoming_key() const {
    const int32_t slot = own_word_ == 0 ? slots_[0] : slots_[1];
    const uintptr_t key = params_.keys.key_address(slot);
    return counts(entry(first_, own_word_), slot) ? key : 0;
  }

  // Leaves out blocks in which no entry counts, but never a work's first.
  ATTENTILE_DEVICE ListedKeys take() {
    while (true) {
      const ListedKeys keys{{live(0), live(1)}, upcoming_key(), place_};
      const bool is_left_out = place_ == Place::kInsideWork && (keys.live[0] | keys.live[1]) == 0;
      first_ += step();
      place_ = Place::kInsideWork;
      if (is_left_out) pass_padding();
      if (!is_inside_list()) open(work_ + ptx::block_count());
      request();
      if (!is_left_out) return keys;
    }
  }

 private:
  using Place = ListedKeys::Place;

  ATTENTILE_DEVICE static int32_t entry(int32_t first, int word) {
    return first + word * tile::kWarpThreads + ptx::lane_index();
  }
  ATTENTILE_DEVICE int32_t step() const { return params_.tiling.splits.value() * kListBlock; }

  ATTENTILE_DEVICE bool is_inside_list() const {
    return ptx::any_lane(first_ < lesser(length_, params_.keys.entries()));
  }

  ATTENTILE_DEVICE bool is_readable(uint32_t entry) const {
    return entry < static_cast<uint32_t>(params_.keys.entries());
  }

  ATTENTILE_DEVICE int32_t read(uint32_t entry) const {
    return ptx::load_or(-1, is_readable(entry), indices_ + sizeof(int32_t) * entry);
  }

  ATTENTILE_DEVICE bool counts(int32_t entry, int32_t slot) const {
    return entry < length_ && params_.keys.holds(slot);
  }

  ATTENTILE_DEVICE uint32_t live(int word) const {
    return ptx::ballot(counts(entry(first_, word), slots_[word]));
  }

  // These two start reads, and do not wait for them.
  ATTENTILE_DEVICE void request() {
    slots_[0] = read(entry(first_, 0));
    slots_[1] = read(entry(first_, 1));
    const uint32_t later = first_ + step() + 2 * ptx::lane_index();
    ptx::prefetch_line_if(is_readable(later), indices_ + sizeof(int32_t) * later);
  }

  ATTENTILE_DEVICE void open(int32_t index) {
    const bool exists = index < params_.tiling.works;
    const SparseWork work = params_.tiling.work(exists ? index : 0);
    work_ = index;
    place_ = exists ? Place::kOpensWork : Place::kPastAllWorks;
    first_ = exists ? work.split * kListBlock : kTokenLimit;
    indices_ = reinterpret_cast<uintptr_t>(params_.keys.indices(work.token));
    length_ = params_.keys.given_length(work.token);
  }

  // A short list may be padded with thousands of -1, so this reads several blocks at once.
  ATTENTILE_DEVICE void pass_padding() {
    constexpr int kBlocks = 4;
    for (; is_inside_list(); first_ += kBlocks * step()) {
      bool holds_any = false;
      ATTENTILE_UNROLL
      for (int word = 0; word < 2 * kBlocks; ++word) {
        holds_any |= params_.keys.holds(read(entry(first_ + word / 2 * step(), word % 2)));
      }
      if (ptx::any_lane(holds_any)) return;
    }
  }

  const SparseParams& params_;
  int own_word_;
  int32_t work_ = 0;
  uintptr_t indices_ = 0;
  int32_t length_ = 0;
  int32_t first_ = 0;  // of the block whose slots have been requested
  Place place_ = Place::kPastAllWorks;
  int32_t slots_[2]{};
};

}  // namespace attentile::gpu::hopper
