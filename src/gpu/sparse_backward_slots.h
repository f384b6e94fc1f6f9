// The slots' side of sparse attention's backward pass. Before the products, small kernels list the
// entries that name each slot. After them, one kernel gathers and adds up each slot's terms.
#pragma once

#include <bit>
#include <cstdint>

#include "gpu/sparse_backward_params.h"
#include "ptx/gather.h"
#include "ptx/global.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/scan.h"
#include "tile/store.h"

namespace attentile::gpu {

inline constexpr int kListThreads = 512;
inline constexpr int kSumThreads = 128;
inline constexpr int kSumColumns = 8 * tile::kWarpThreads;  // of one warp

// Waits for the previous kernel, and gives the thread's index among all blocks'.
ATTENTILE_DEVICE uint32_t enter_list_kernel() {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  return static_cast<uint32_t>(ptx::block_index()) * kListThreads + ptx::thread_index();
}

ATTENTILE_KERNEL(kListThreads)
static void clear_counts(const ATTENTILE_GRID_CONSTANT SparseBackwardParams params) {
  const uint32_t slot = enter_list_kernel();
  if (slot < static_cast<uint32_t>(params.call.shape.slots)) params.lists.counts[slot] = 0;
}

// A block takes a token. The ranks are in the order of arrival.
ATTENTILE_KERNEL(kListThreads)
static void count_entries(const ATTENTILE_GRID_CONSTANT SparseBackwardParams params) {
  const InvertedLists& lists = params.lists;
  const int32_t token = ptx::block_index();
  const int32_t entries = params.call.shape.entries;
  if (enter_list_kernel() == 0) *lists.used_places = 0;
  if (ptx::thread_index() == 0) lists.lengths[token] = 0;
  ptx::sync_block();
  const TokenSlots slots(params.call.segments, params.token(token));
  for (int32_t first = tile::warp_index() * tile::kWarpThreads; first < entries;
       first += kListThreads) {
    const int32_t entry = first + ptx::lane_index();
    const int32_t slot = entry < slots.entries() ? slots[entry] : TokenSlots::kNone;
    if (entry < entries) lists.slots[token * entries + entry] = slot;
    const uint32_t live = ptx::ballot(slot != TokenSlots::kNone);
    if (slot == TokenSlots::kNone) continue;
    if (live >> ptx::lane_index() == 1) ptx::atomic_max(lists.lengths + token, entry + 1);
    lists.ranks[token * entries + entry] = ptx::atomic_add(lists.counts + slot, 1U);
  }
}

// A thread takes a slot. Where a slot's places lie changes no result, so warps simply claim them.
ATTENTILE_KERNEL(kListThreads)
static void assign_places(const ATTENTILE_GRID_CONSTANT SparseBackwardParams params) {
  constexpr int kLastLane = tile::kWarpThreads - 1;
  const InvertedLists& lists = params.lists;
  const uint32_t slot = enter_list_kernel();
  const bool exists = slot < static_cast<uint32_t>(params.call.shape.slots);
  const uint32_t count = exists ? lists.counts[slot] : 0;
  const uint32_t end = tile::running_sum(count);
  uint32_t first = 0;
  if (ptx::lane_index() == kLastLane && end > 0) first = ptx::atomic_add(lists.used_places, end);
  first = ptx::shuffle(first, kLastLane);
  if (!exists) return;
  lists.places[slot] = {first + end - count, count};
  lists.counts[slot] = 0;
}

// A thread takes an entry.
ATTENTILE_KERNEL(kListThreads)
static void list_entries(const ATTENTILE_GRID_CONSTANT SparseBackwardParams params) {
  const InvertedLists& lists = params.lists;
  const uint32_t entry = enter_list_kernel();
  if (entry >= static_cast<uint32_t>(params.tokens * params.call.shape.entries)) return;
  const int32_t slot = lists.slots[entry];
  if (slot == TokenSlots::kNone) return;
  lists.entries[lists.places[slot].first + lists.ranks[entry]] = entry;
}

// For the deterministic mode. A thread takes a place.
ATTENTILE_KERNEL(kListThreads)
static void sort_entries(const ATTENTILE_GRID_CONSTANT SparseBackwardParams params) {
  const InvertedLists& lists = params.lists;
  const uint32_t place = enter_list_kernel();
  if (place >= *lists.used_places) return;
  const uint32_t entry = lists.entries[place];
  const SlotPlaces places = lists.places[lists.slots[entry]];
  const uint32_t* const rivals = lists.entries + places.first;
  uint32_t rank = 0;
  for (uint32_t other = 0; other < places.count; ++other) rank += rivals[other] < entry ? 1 : 0;
  lists.summed[places.first + rank] = entry;
}

struct alignas(16) EightSums {
  float at[8];
};

// The lane adds the eight columns from `column`, term after term.
template <class Element>
ATTENTILE_DEVICE void sum_slot(const SparseBackwardParams& params, int32_t slot, SlotPlaces places,
                               int column) {
  constexpr int kTermsInFlight = 16;
  const int64_t width = params.call.shape.head_dim;
  const bool has_columns = column < width;
  const auto carried = [&]() -> EightSums& {
    return *reinterpret_cast<EightSums*>(params.sums + slot * width + column);
  };
  EightSums sums{};
  if (has_columns && !params.is_first_round) sums = carried();

  // Each lane looks up one term of a batch, a batch ahead.
  const Divisor& tiles = params.head_tiles;
  const int32_t count = static_cast<int32_t>(places.count) * tiles.value();
  const int own = ptx::lane_index() % kTermsInFlight;
  const auto entry_of = [&](int32_t term) {
    const int64_t place = int64_t{places.first} + tiles.quotient(term);
    const auto summed = reinterpret_cast<uintptr_t>(params.lists.summed);
    return ptx::load_or(int32_t{0}, term < count, summed + place * sizeof(uint32_t));
  };
  const auto row_bytes = static_cast<uint32_t>(width * sizeof(Element));
  const uintptr_t first_row = reinterpret_cast<uintptr_t>(params.terms) + column * sizeof(Element);
  int32_t own_entry = entry_of(own);
  ATTENTILE_NO_UNROLL
  for (int32_t first = 0; first < count; first += kTermsInFlight) {
    const uint32_t own_row = params.term_row(own_entry, tiles.remainder(first + own));
    own_entry = entry_of(first + kTermsInFlight + own);
    const int32_t left = has_columns ? count - first : 0;
    tile::Chunk terms[kTermsInFlight];
    ATTENTILE_UNROLL
    for (int i = 0; i < kTermsInFlight; ++i) {
      const uint64_t row = ptx::shuffle(own_row, i);
      ptx::load_if(i < left, terms[i].words, first_row + row * row_bytes);
    }
    ATTENTILE_UNROLL
    for (int i = 0; i < 8 * kTermsInFlight; ++i) {
      const uint32_t pair = terms[i / 8].words[i / 2 % 4];
      sums.at[i % 8] += ptx::to_float(Element{static_cast<uint16_t>(pair >> (16 * (i % 2)))});
    }
  }

  if (!params.is_last_round) {
    if (has_columns) carried() = sums;
    return;
  }
  tile::Chunk chunk;
  ATTENTILE_UNROLL
  for (int word = 0; word < 4; ++word) {
    chunk.words[word] = ptx::pack<Element>(sums.at[2 * word], sums.at[2 * word + 1]);
  }
  tile::transpose_quad(chunk);
  const uintptr_t target = params.call.d_keys.address(slot) + column * sizeof(Element);
  ptx::store_if(has_columns, std::bit_cast<void*>(target), chunk.words);
}

// Warps form teams that span a slot's columns. A team takes up to 32 slots, far apart, since
// neighbours tend to be equally popular. Only the first and last rounds visit slots without terms.
template <class Element>
ATTENTILE_KERNEL(kSumThreads)
void sum_terms(const ATTENTILE_GRID_CONSTANT SparseBackwardParams params) {
  constexpr int kWarps = kSumThreads / tile::kWarpThreads;
  const int team_warps = ceil_div(params.call.shape.head_dim, kSumColumns);
  const int64_t teams = int64_t{ptx::block_count() / team_warps} * kWarps;
  const int64_t team = int64_t{ptx::block_index() / team_warps} * kWarps + tile::warp_index();
  const int column = ptx::block_index() % team_warps * kSumColumns + 8 * ptx::lane_index();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  const int64_t own_slot = team + ptx::lane_index() * teams;
  const bool exists = own_slot < params.call.shape.slots;
  const SlotPlaces own = exists ? params.lists.places[own_slot] : SlotPlaces{};
  const bool visits_all = params.is_first_round || params.is_last_round;
  for (uint32_t left = ptx::ballot(exists && (visits_all || own.count > 0)); left != 0;) {
    const int lane = tile::kWarpThreads - 1 - ptx::leading_zeros(left);
    left ^= 1U << lane;
    sum_slot<Element>(params, static_cast<int32_t>(team + lane * teams),
                      {ptx::shuffle(own.first, lane), ptx::shuffle(own.count, lane)}, column);
  }
}

}  // namespace attentile::gpu
