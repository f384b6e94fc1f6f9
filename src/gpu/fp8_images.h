// The 8-bit copies of Q, K and V in the workspace. Each tile is stored as an image of shared memory
// (tile/bytes.h), so the attention kernel loads it with one plain copy, and never meets the inputs'
// strides, dead memory or V's transposition.
//
//   Q  the tile's rows. Their scales lie apart, in `row_scales`
//   K  the block's keys, a KeyGroup for each of its groups, and each key's term in slot_order()
//   V  a row for each channel, with the keys in slot_order(), and then rows of ones, whose products
//      are the weights' sums. For the repair, the same numbers follow as a BF16 tile::SharedTile
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/numeric.h"
#include "core/quantisation.h"
#include "core/schedule.h"

namespace attentile::gpu {

inline constexpr int kRowsOfOnes = 8;

struct alignas(8) RowScale {
  float step;
  float lse_shift;  // what K's mean took from the row's logits
};

struct alignas(8) KeyGroup {
  float step;
  uint32_t has_terms;  // the block's terms are not all 0, not counting those beyond the sequence
};

struct ImageShape {
  int width;  // of all heads, padded with zeros
  int rows;
  int keys;
  bool repairs;

  constexpr int query_bytes() const { return rows * width; }
  constexpr int key_groups_offset() const { return keys * width; }
  constexpr int key_terms_offset() const { return keys * width + kKeyGroups * sizeof(KeyGroup); }
  constexpr int key_bytes() const { return key_terms_offset() + keys * sizeof(float); }
  constexpr int key_stride() const { return round_up(key_bytes(), 128); }
  constexpr int value_bytes() const { return (width + kRowsOfOnes) * keys; }
  constexpr int value_stride() const { return value_bytes() + (repairs ? 2 * keys * width : 0); }
};

// Numbers one side's tiles without a sum over the lengths. A packed sequence starts one slot later
// than its first token says for each sequence before it, which makes room for their partial tiles.
struct ImageSlots {
  Divisor tokens;        // of a tile
  int32_t per_sequence;  // 0: packed
  int64_t per_unit;

  ATTENTILE_HOST_DEVICE int64_t first(int32_t unit, int32_t batch, int32_t slab) const {
    const int64_t within =
        per_sequence > 0 ? int64_t{batch} * per_sequence : tokens.quotient(slab) + batch;
    return unit * per_unit + within;
  }
};

// A schedule's tiles count back from their sequence's end. Images count from its start, so that a
// token's group does not depend on the length.
struct ImageTile {
  Range tokens;
  int64_t slot;

  // The work's rows are this side's tokens.
  ATTENTILE_HOST_DEVICE ImageTile(const Work& work, const Tiling& tiling, const ImageSlots& slots) {
    const int32_t index = slots.tokens.quotient(work.tokens.end - 1);
    tokens.begin = index * slots.tokens.value();
    tokens.end = lesser(tokens.begin + slots.tokens.value(), work.sequence.queries);
    const int32_t unit = tiling.rows.heads.quotient(work.head);
    slot = slots.first(unit, work.sequence.batch, work.sequence.q_slab) + index;
  }
};

// One sequence and key head's ChannelScales, as three arrays. V's are in slot_order().
struct ChannelScales {
  float* k_means;
  float* v_centres;
  float* v_steps;
};

struct Images {
  ImageShape shape;
  ImageSlots query_slots;
  ImageSlots key_slots;
  int32_t k_heads;
  std::byte* queries;
  RowScale* row_scales;
  std::byte* keys;
  std::byte* values;
  float* channels;   // null if the inputs are FP8 already
  Range* live_keys;  // from the first to the last; null without a key mask or bias

  ATTENTILE_HOST_DEVICE Range& live_keys_of(int32_t batch, int32_t k_head) const {
    return live_keys[int64_t{batch} * k_heads + k_head];
  }

  ATTENTILE_HOST_DEVICE ChannelScales channels_of(int32_t batch, int32_t k_head) const {
    float* const first = channels + (int64_t{batch} * k_heads + k_head) * 3 * shape.width;
    return {first, first + shape.width, first + 2 * shape.width};
  }
};

}  // namespace attentile::gpu
