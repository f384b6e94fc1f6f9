// From a decode kernel's q·k to logits, with hidden ones at -inf.
#pragma once

#include <cstdint>

#include "core/score.h"
#include "gpu/decode_keys.h"
#include "gpu/decode_params.h"
#include "gpu/general_scores.h"
#include "gpu/work_ring.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/softmax.h"

namespace attentile::gpu {

ATTENTILE_DEVICE RowSums row_sums(const DecodeParams& params, const tile::OnlineSoftmax& softmax,
                                  int row) {
  return {tile::rounded_product(softmax.reference(row), params.softmax_scale.to_logit),
          softmax.sum(row)};
}

// A bit for each of the 32 keys from `first_key` that the query sees.
ATTENTILE_DEVICE uint32_t visible_bits(const DecodeParams& params, const Sequence& sequence,
                                       int32_t query, int32_t first_key) {
  const Range seen = params.splitting.band.keys_of(sequence, query);
  uint32_t bits = ptx::low_bits(greater(seen.end - first_key, 0)) &
                  ~ptx::low_bits(greater(seen.begin - first_key, 0));
  if (params.tree.entries.data != nullptr) {
    const Range drafts = Range{first_key, first_key + 32}.intersect(
        {TreeMask::first_draft_key(sequence), sequence.keys});
    ATTENTILE_NO_UNROLL
    for (int32_t key = drafts.begin; key < drafts.end; ++key) {
      if (!params.tree.shows(sequence, query, key)) bits &= ~(1U << (key - first_key));
    }
  }
  return bits;
}

// Of up to 32 keys, those that are live and that each of the thread's rows sees.
class ShownKeys {
 public:
  ShownKeys() = default;

  ATTENTILE_DEVICE ShownKeys(const DecodeParams& params, const Unit& unit, int warp_row,
                             int32_t first_key, uint32_t live) {
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const RowIndex at = params.splitting.row(unit, warp_row + ptx::lane_index() / 4 + 8 * row);
      const uint32_t visible = visible_bits(params, unit.sequence, at.token, first_key);
      bits_[row] = (live & visible) >> tile::first_column();
    }
  }

  template <int kKeys>
  ATTENTILE_DEVICE void hide_others(tile::Accumulator<kKeys>& scores) const {
    scores.for_each([&](float& logit, int row, int slot) {
      if ((bits_[row] >> tile::slot_offset(slot) & 1U) == 0) logit = -kInfinity;
    });
  }

 private:
  uint32_t bits_[tile::kThreadRows]{};
};

// All that keys need if their loader calls them plain.
template <int kKeys>
ATTENTILE_DEVICE void scale_plain_scores(tile::Accumulator<kKeys>& scores,
                                         const DecodeParams& params, float k_scale) {
  if (!params.scales_scores) return;
  const float scale = params.score.scale * k_scale;
  scores.for_each([&](float& value, int, int) { value = tile::rounded_product(value, scale); });
}

// One warp's 16 rows, from `warp_row` of the work's, against up to 32 keys.
template <class Element, int kKeys>
class DecodeScores {
 public:
  ATTENTILE_DEVICE DecodeScores(const DecodeParams& params, const DecodeWork& work, int warp_row,
                                int32_t first_key)
      : params_(params), work_(work), warp_row_(warp_row), first_key_(first_key) {}

  // `live` has a bit for each key that was read.
  ATTENTILE_DEVICE void finish(tile::Accumulator<kKeys>& scores, float k_scale,
                               const uint32_t& live) const {
    transform(scores, k_scale);
    ptx::sync_warp();  // or the compiler keeps the work in registers throughout
    ShownKeys(params_, work_, warp_row_, first_key_, live).hide_others(scores);
  }

 private:
  static_assert(kKeys <= 32);

  ATTENTILE_DEVICE void transform(tile::Accumulator<kKeys>& scores, float k_scale) const {
    const Score& score = params_.score;
    if (score.softcap > 0) {
      scores.for_each(
          [&](float& value, int, int) { value = score.capped<tile::FastMath>(value * k_scale); });
    } else {
      scale_plain_scores(scores, params_, k_scale);
    }
    if (params_.has_score_terms) {
      const Block block{first_key_, score.mask.data != nullptr ? Block::kMasked : 0};
      add_score_terms<Element>(scores, score, params_.splitting.band,
                               ScorePlace<false, true>{work_.sequence, {row(0), row(1)}, block});
    }
  }

  ATTENTILE_DEVICE RowIndex row(int index) const {
    return params_.splitting.row(work_, warp_row_ + ptx::lane_index() / 4 + 8 * index);
  }

  const DecodeParams& params_;
  const DecodeWork& work_;
  int warp_row_;
  int32_t first_key_;
};

}  // namespace attentile::gpu
