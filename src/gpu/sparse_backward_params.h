// What the host tells the kernels of sparse attention's backward pass.
#pragma once

#include <cstdint>

#include "core/sparse_backward.h"
#include "core/status.h"
#include "gpu/backward_support.h"
#include "gpu/kernels.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

// The heads of a work.
constexpr int term_heads(bool on_hopper) { return on_hopper ? 64 : 32; }

// The places of the entries that name one slot, which are consecutive.
struct alignas(8) SlotPlaces {
  uint32_t first;
  uint32_t count;
};

// A round's lists, turned inside out. An entry's place is its slot's first, plus its rank.
struct InvertedLists {
  int32_t* slots;         // by entry of the round, or TokenSlots::kNone
  uint32_t* ranks;        // likewise: among the entries that name its slot
  uint32_t* lengths;      // by token: up to its last entry that names a slot
  uint32_t* counts;       // by slot; zeros between rounds
  SlotPlaces* places;     // by slot
  uint32_t* used_places;  // one number
  uint32_t* entries;      // by place
  uint32_t* summed;       // `entries` itself, or a copy with each slot's in ascending order
};

// One round of tokens.
struct SparseBackwardParams {
  SparseBackwardCall call;
  Divisor head_tiles;
  BackwardRows rows;
  attentile_input d_out_tail;  // the last 64 channels: d_out's own, or `turned`
  uint16_t* turned;            // [token][head][64], if the output was turned back
  InvertedLists lists;
  // A row of head_dim for each entry and tile of heads. Each 32 columns lie as a quad holds them.
  uint16_t* terms;
  float* sums;  // by slot, with the same columns; they carry from one round to the next
  int32_t first_token = 0;
  int32_t tokens = 0;
  bool is_first_round = false;
  bool is_last_round = false;

  ATTENTILE_HOST_DEVICE TokenPlace token(int32_t in_round) const {
    return call.shape.place(first_token + in_round);
  }
  ATTENTILE_HOST_DEVICE int32_t term_row(int32_t entry, int32_t head_tile) const {
    return entry * head_tiles.value() + head_tile;
  }
  ATTENTILE_HOST_DEVICE int32_t works() const { return tokens * head_tiles.value(); }
};

// In the order of their use; all but the first in every round, with the back end's launch_terms
// before the last. Each takes `launch.blocks` as the multiprocessors.
Status launch_d_out_turn(ptx::Launch launch, const SparseBackwardParams& params);
Status launch_list_inversion(ptx::Launch launch, const SparseBackwardParams& params,
                             bool deterministic);
Status launch_term_sums(ptx::Launch launch, const SparseBackwardParams& params);

}  // namespace attentile::gpu
