// Turns NSA's lists inside out: for each block, the tokens that read it. A bit for each pair puts
// them in order without a sort, and counts a repeated block once.
#pragma once

#include <cstdint>

#include "gpu/nsa_params.h"
#include "gpu/unused_rows.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/scan.h"

namespace attentile::gpu {

inline constexpr int kReaderThreads = 256;
inline constexpr int kReaderWarps = kReaderThreads / tile::kWarpThreads;

// Waits for the previous kernel, and gives the thread's index among all blocks'.
ATTENTILE_DEVICE int64_t enter_reader_kernel() {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  return int64_t{ptx::block_index()} * kReaderThreads + ptx::thread_index();
}

// Also clears d_k and d_v, where some keys may belong to no sequence.
ATTENTILE_KERNEL(kReaderThreads)
static void clear_marks(const ATTENTILE_GRID_CONSTANT KeyGradientParams params) {
  const int64_t thread = enter_reader_kernel();
  const int32_t threads = ptx::block_count() * kReaderThreads;
  if (thread < 2) params.claimed[thread] = 0;
  for (int64_t word = thread; word < int64_t{params.list_count()} * params.mark_words;
       word += threads) {
    params.marks[word] = 0;
  }
  const Lengths& keys = params.sequences.keys;
  if (keys.starts == nullptr && keys.used == nullptr) return;
  const RowOutputs outputs{
      params.k_heads.value(), {params.d_k, params.k.columns}, {params.d_v, params.v.columns}, {}};
  const int64_t rows = int64_t{keys.starts != nullptr ? 1 : params.sequences.batch} * keys.tokens;
  for (int64_t row = thread / tile::kWarpThreads; row < rows; row += threads / tile::kWarpThreads) {
    const auto token = static_cast<int32_t>(row % keys.tokens);
    clear_rows(outputs, static_cast<int32_t>(row / keys.tokens), {token, token + 1}, 0, 1);
  }
}

// A thread takes an entry of a list.
ATTENTILE_KERNEL(kReaderThreads)
static void mark_readers(const ATTENTILE_GRID_CONSTANT KeyGradientParams params) {
  const auto entry = static_cast<int32_t>(enter_reader_kernel());
  const int32_t list = params.lists.count().quotient(entry);
  if (params.k_heads.quotient(list) >= params.token_count) return;
  const int32_t k_head = params.k_heads.remainder(list);
  const SideRow row = params.tokens.row(params.k_heads.quotient(list));
  const int32_t token = row.index_in(params.sequences.queries.extent(row.batch));
  if (token < 0) return;
  const Sequence sequence = params.sequences[row.batch];
  const int32_t block =
      params.lists.block(sequence.q_slab, token, k_head, params.lists.count().remainder(entry),
                         params.sequences.keys_end(sequence, token));
  if (block < 0) return;
  const int64_t owner = k_head * params.block_count + params.blocks.first_slot(row.batch) + block;
  ptx::atomic_or(params.marks + owner * params.mark_words + token / 32, 1U << token % 32);
}

// A warp takes a block of one key head. Where its readers and pieces lie changes no result.
ATTENTILE_KERNEL(kReaderThreads)
static void list_readers(const ATTENTILE_GRID_CONSTANT KeyGradientParams params) {
  constexpr int kLastLane = tile::kWarpThreads - 1;
  const auto owner = static_cast<int32_t>(enter_reader_kernel() / tile::kWarpThreads);
  if (owner >= params.list_count()) return;
  const int lane = ptx::lane_index();
  const uint32_t* marks = params.marks + int64_t{owner} * params.mark_words;
  uint32_t count = 0;
  for (int32_t word = lane; word < params.mark_words; word += tile::kWarpThreads) {
    count += ptx::count_ones(marks[word]);
  }
  count = ptx::shuffle(tile::running_sum(count), kLastLane);
  const uint32_t pieces = ceil_div(count, params.piece_readers);
  uint32_t first = 0;
  if (lane == 0) {
    first = ptx::atomic_add(&params.claimed[0], count);
    const uint32_t first_piece = pieces > 1 ? ptx::atomic_add(&params.claimed[1], pieces) : 0;
    params.readers[owner] = {first, count, pieces, first_piece};
    for (uint32_t piece = 0; pieces > 1 && piece < pieces; ++piece) {
      params.piece_owners[first_piece + piece] = owner;
    }
  }
  first = ptx::shuffle(first, 0);
  for (int32_t word = lane; word - lane < params.mark_words; word += tile::kWarpThreads) {
    uint32_t bits = word < params.mark_words ? marks[word] : 0;
    const uint32_t end = first + tile::running_sum<uint32_t>(ptx::count_ones(bits));
    for (uint32_t place = end - ptx::count_ones(bits); bits != 0; bits &= bits - 1) {
      params.reader_tokens[place++] = 32 * word + tile::lowest_bit(bits);
    }
    first = ptx::shuffle(end, kLastLane);
  }
}

}  // namespace attentile::gpu
