// The gradients of one warp's tile of logits, recomputed straight from global memory on mma.sync.
// A thread holds its part of the tile as it would of a warpgroup's (tile/registers.h).
#pragma once

#include <cstdint>

#include "core/band.h"
#include "core/custom_mask.h"
#include "core/dropout.h"
#include "core/score.h"
#include "core/sequence.h"
#include "gpu/backward_support.h"
#include "ptx/math.h"
#include "ptx/mma.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/shared.h"
#include "tile/softmax.h"

namespace attentile::gpu {

struct LogitInputs {
  attentile_input q;
  attentile_input k;
  attentile_input v;
  attentile_input d_out;
  BackwardRows rows;
  Score score;
  Band band;
  Dropout dropout;
  Divisor group_size;
  int32_t head_dim;
  int32_t value_dim;
};

inline LogitInputs logit_inputs(const BackwardCall& call) {
  const auto& [problem, tensors, gradients, rows] = call;
  return {.q = tensors.q,
          .k = tensors.k,
          .v = tensors.v,
          .d_out = gradients.d_out,
          .rows = rows,
          .score = make_score(problem, tensors),
          .band = Band(problem),
          .dropout = make_dropout(problem, tensors),
          .group_size = Divisor(greater(narrow(problem.q_heads / problem.k_heads), 1)),
          .head_dim = narrow(problem.head_dim),
          .value_dim = narrow(problem.value_dim)};
}

// A tile overlaps its sequence, but may reach past its last query and past both ends of its keys.
struct LogitTile {
  static constexpr int kQueries = 16;
  static constexpr int kKeys = 32;
  using Values = tile::Accumulator<kKeys>;

  Sequence sequence;
  int32_t head;
  int32_t first_query;
  int32_t first_key;

  // The thread's places in any tile.
  ATTENTILE_DEVICE static int query_offset(int row) { return ptx::lane_index() / 4 + 8 * row; }
  ATTENTILE_DEVICE static int key_offset(int slot) {
    return tile::first_column() + tile::slot_offset(slot);
  }

  // Places outside the sequence read its nearest query or key, and their results are dropped.
  ATTENTILE_DEVICE int32_t query(int row) const {
    return lesser(first_query + query_offset(row), sequence.queries - 1);
  }
  ATTENTILE_DEVICE int32_t key_at(int offset) const {
    return clamped(first_key + offset, 0, sequence.keys - 1);
  }
  ATTENTILE_DEVICE int32_t key(int slot) const { return key_at(key_offset(slot)); }
};

// The dot products of the tile's rows of `by_query` with its rows of `by_key`. Their terms may come
// in any order, so each lane of a quad feeds two products from 16 bytes of its own.
template <class Element>
ATTENTILE_DEVICE LogitTile::Values dot_products(const LogitInputs& inputs, const LogitTile& place,
                                                const attentile_input& by_query,
                                                const attentile_input& by_key, int32_t columns) {
  constexpr int kKeyGroups = LogitTile::kKeys / 8;
  const auto row_of = [](const attentile_input& tensor, int32_t slab, int32_t token, int32_t head) {
    return reinterpret_cast<const tile::Chunk*>(static_cast<const Element*>(tensor.data) +
                                                offset_of(tensor.strides, slab, token, head));
  };
  const int32_t chunks = columns / 8;
  const int32_t k_head = inputs.group_size.quotient(place.head);
  const tile::Chunk* upper_row =
      row_of(by_query, place.sequence.q_slab, place.query(0), place.head);
  const tile::Chunk* lower_row =
      row_of(by_query, place.sequence.q_slab, place.query(1), place.head);
  const tile::Chunk* key_rows[kKeyGroups];
  ATTENTILE_UNROLL
  for (int group = 0; group < kKeyGroups; ++group) {
    const int32_t key = place.key_at(8 * group + ptx::lane_index() / 4);
    key_rows[group] = row_of(by_key, place.sequence.k_slab, key, k_head);
  }

  float sums[kKeyGroups][4] = {};
  ATTENTILE_NO_UNROLL
  for (int32_t first = 0; first < chunks; first += 4) {
    const int32_t chunk = first + tile::lane_in_quad();
    const auto load = [&](const tile::Chunk* row) {
      tile::Chunk loaded{};
      if (chunk < chunks) loaded = row[chunk];
      return loaded;
    };
    const tile::Chunk upper = load(upper_row);
    const tile::Chunk lower = load(lower_row);
    tile::Chunk keys[kKeyGroups];
    ATTENTILE_UNROLL
    for (int group = 0; group < kKeyGroups; ++group) keys[group] = load(key_rows[group]);
    ATTENTILE_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const uint32_t a[4] = {upper.words[i], lower.words[i], upper.words[i + 1],
                             lower.words[i + 1]};
      ATTENTILE_UNROLL
      for (int group = 0; group < kKeyGroups; ++group) {
        ptx::mma<Element>(sums[group], a, {keys[group].words[i], keys[group].words[i + 1]});
      }
    }
  }

  LogitTile::Values products;
  ATTENTILE_UNROLL
  for (int i = 0; i < 4 * kKeyGroups; ++i) products.sums[i] = sums[i / 4][i % 4];
  return products;
}

// In the order that core/score.h gives. Hidden places, and those outside the sequence, are -inf.
template <class Element>
ATTENTILE_DEVICE LogitTile::Values logits_of(const LogitInputs& inputs, const LogitTile& place) {
  using tile::FastMath;
  const Score& score = inputs.score;
  const Sequence& sequence = place.sequence;
  auto logits = dot_products<Element>(inputs, place, inputs.q, inputs.k, inputs.head_dim);

  const auto add = [](float& logit, auto term) { logit += ptx::to_float(term); };
  const auto keep = [](float& logit, uint8_t visible) {
    logit = visible != 0 ? logit : -kInfinity;
  };
  const auto by_key = [&](const auto* entries, auto apply) {
    logits.for_each([&](float& logit, int, int slot) { apply(logit, entries[place.key(slot)]); });
  };
  const auto by_mask = [&](auto zero, auto apply) {
    logits.for_each([&](float& logit, int row, int slot) {
      const auto* entries = score.mask_of<decltype(zero)>(sequence, place.query(row), place.head);
      apply(logit, entries[place.key(slot)]);
    });
  };

  if (score.softcap > 0) {
    logits.for_each([&](float& value, int, int) { value = score.capped<FastMath>(value); });
  } else {
    logits.for_each([&](float& value, int, int) { value *= score.scale; });
  }
  if (score.alibi_slopes.data != nullptr) {
    const float slope = score.alibi_slope(sequence, place.head);
    logits.for_each([&](float& logit, int row, int slot) {
      const int64_t distance = inputs.band.position(sequence, place.query(row)) - place.key(slot);
      logit = Score::with_alibi<FastMath>(logit, slope, static_cast<float>(distance));
    });
  }
  if (score.key_bias.data != nullptr) by_key(score.key_bias_of(sequence), add);
  if (score.mask_dtype == ATTENTILE_DTYPE_BOOL) {
    by_mask(uint8_t{}, keep);
  } else if (score.mask_dtype == ATTENTILE_DTYPE_FP32) {
    by_mask(float{}, add);
  } else if (score.mask_dtype != ATTENTILE_DTYPE_NONE) {
    by_mask(Element{}, add);
  }
  if (score.key_mask.data != nullptr) by_key(score.key_mask_of(sequence), keep);

  Range visible[tile::kThreadRows];
  ATTENTILE_UNROLL
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const int32_t query = place.first_query + LogitTile::query_offset(row);
    visible[row] = query < sequence.queries ? inputs.band.keys_of(sequence, query) : Range{};
  }
  logits.for_each([&](float& logit, int row, int slot) {
    if (!visible[row].contains(place.first_key + LogitTile::key_offset(slot))) logit = -kInfinity;
  });
  return logits;
}

// The gradients of the weights, as they were before dropout.
template <class Element>
ATTENTILE_DEVICE LogitTile::Values weight_gradients_of(const LogitInputs& inputs,
                                                       const LogitTile& place) {
  auto gradients = dot_products<Element>(inputs, place, inputs.d_out, inputs.v, inputs.value_dim);
  const Dropout& dropout = inputs.dropout;
  if (dropout.seed != nullptr) {
    const DropoutPattern pattern = dropout.pattern(place.sequence.batch, place.head);
    gradients.for_each([&](float& gradient, int row, int slot) {
      const uint32_t draw = DropoutPattern::draw(pattern.of_query<uint32_t>(place.query(row)),
                                                 pattern.of_key<uint32_t>(place.key(slot)));
      gradient = draw >= dropout.threshold ? gradient * dropout.kept_scale : 0.0F;
    });
  }
  return gradients;
}

// The whole warp calls this.
template <class Element>
ATTENTILE_DEVICE void add_logit_gradients(LogitTile::Values& sums, const LogitInputs& inputs,
                                          const CustomMask& custom, const LogitTile& place) {
  auto logits = logits_of<Element>(inputs, place);
  ATTENTILE_UNROLL
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const uint32_t seen =
        custom.bits({place.sequence.batch, place.head}, place.query(row), place.first_key);
    ATTENTILE_UNROLL
    for (int slot = 0; slot < LogitTile::Values::kSlots; ++slot) {
      if ((seen >> LogitTile::key_offset(slot) & 1U) == 0) logits.at(row, slot) = -kInfinity;
    }
  }
  auto d_weights = weight_gradients_of<Element>(inputs, place);
  const auto statistics_of = [&](int row) {
    return inputs.rows.statistics[offset_of(inputs.rows.strides, place.sequence.q_slab,
                                            place.query(row), place.head)];
  };
  const RowStatistics statistics[tile::kThreadRows] = {statistics_of(0), statistics_of(1)};
  sums.for_each([&](float& sum, int row, int slot) {
    const float exponent = logits.at(row, slot) - statistics[row].lse;
    const float weight = ptx::exp2_saturated(exponent * kLog2E);
    // A hidden place may have read NaN from dead memory, which a weight of 0 would not remove.
    if (exponent != -kInfinity) sum += weight * (d_weights.at(row, slot) - statistics[row].delta);
  });
}

}  // namespace attentile::gpu
