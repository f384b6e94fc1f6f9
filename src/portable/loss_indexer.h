// The indexer's side of the loss: its logits and their gradients. In each kernel a block of four
// warps takes one token, 64 keys a step. The gathers and the additions to the keys' sums bound
// them.
//
// The gradient of a dot is d_loss * the logit's gradient * the head's weight, which FP16 could not
// hold. So each product takes only the factor that varies along its sum, and the rest is applied
// in FP32.
#pragma once

#include <cstdint>

#include "core/cache_formats.h"
#include "core/indexer_loss.h"
#include "portable/loss_key_sums.h"
#include "portable/loss_walk.h"
#include "ptx/math.h"
#include "ptx/reduce.h"
#include "ptx/thread.h"
#include "tile/gather.h"
#include "tile/registers.h"
#include "tile/shared.h"
#include "tile/warp_product.h"

namespace attentile::gpu::portable {

inline constexpr int kIndexKeys = kLossWarps * tile::kWarpRows;

template <class Element>
using IndexStages = KeyStages<Element, kIndexKeys, kIndexChannels>;

template <class Element>
struct IndexShared {
  tile::SharedTile<Element, kMaxIndexHeads, kIndexChannels> queries;
  IndexStages<Element> stages;
};

using HeadDots = tile::Accumulator<kMaxIndexHeads>;

ATTENTILE_DEVICE float relu(float x) { return ptx::max_or_nan(x, 0); }

// The weights of the heads that are a thread's slots of HeadDots.
struct HeadWeights {
  float at[HeadDots::kSlots];

  ATTENTILE_DEVICE explicit HeadWeights(const LossCall& call) {
    const float* weights = row_at<float>(call.tensors.index_weights, block_token(call));
    ATTENTILE_UNROLL
    for (int slot = 0; slot < HeadDots::kSlots; ++slot) {
      const int head = tile::first_column() + tile::slot_offset(slot);
      at[slot] = head < call.index_heads ? weights[head] : 0;
    }
  }
};

// Each warp calls visit(dots, numbers, first_entry) on its 16 keys of each step, by all the heads.
template <class Element, class Visit>
ATTENTILE_DEVICE void walk_by_keys(const LossCall& call, const TokenKeys& keys,
                                   IndexShared<Element>& shared, Visit visit) {
  const int first_row = tile::warp_index() * tile::kWarpRows;
  const int head = first_row + ptx::lane_index();
  const Element* query = head < call.index_heads
                             ? row_at<Element>(call.tensors.index_q, block_token(call), head)
                             : nullptr;
  tile::gather_rows<tile::kWarpRows>(shared.queries, first_row, query, 2 * kIndexChannels);
  shared.stages.walk(keys, call.tensors.index_k, kIndexChannels,
                     [&](auto& stage, const int32_t* numbers, int32_t first) {
                       if (first + first_row >= keys.entries) return;
                       tile::Operand<Element, kIndexChannels> rows;
                       rows.load(stage, first_row);
                       HeadDots dots{};
                       tile::warp_a_bt<false>(dots, rows, shared.queries, 0);
                       visit(dots, numbers + first_row, first + first_row);
                     });
}

template <class Element>
ATTENTILE_KERNEL(kLossThreads)
void find_logits(const ATTENTILE_GRID_CONSTANT LossCall call) {
  const TokenKeys keys = trimmed(call.keys(block_token(call)));
  if (keys.entries == 0) return;
  const HeadWeights weights(call);
  float* logits = call.logits.of(block_token(call));
  const auto write = [&](HeadDots& dots, const int32_t* numbers, int32_t first) {
    float sums[tile::kThreadRows] = {};
    dots.for_each([&](float dot, int row, int slot) { sums[row] += weights.at[slot] * relu(dot); });
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const float logit = tile::quad_sum(sums[row]);
      if (tile::lane_in_quad() == 0 && numbers[warp_row(row)] >= 0) {
        logits[first + warp_row(row)] = logit;
      }
    }
  };
  walk_by_keys(call, keys, ptx::shared_storage<IndexShared<Element>>(), write);
}

template <class Element>
ATTENTILE_KERNEL(kLossThreads)
void differentiate_keys(const ATTENTILE_GRID_CONSTANT KeySumCall params) {
  const LossCall& call = params.call;
  auto& shared = ptx::shared_storage<IndexShared<Element>>();
  const TokenKeys keys = trimmed(call.keys(block_token(call)));
  if (keys.entries == 0) return;
  const HeadWeights weights(call);
  float largest = 0;
  ATTENTILE_UNROLL
  for (const float weight : weights.at) largest = ptx::max(largest, ptx::abs(weight));
  const Binade binade = Binade::of(tile::quad_max(largest));
  const float factor = call.gradients.d_loss[block_token(call)] * binade.power;
  const float* logit_gradients = call.logit_gradients.of(block_token(call));

  walk_by_keys(call, keys, shared, [&](HeadDots& dots, const int32_t* numbers, int32_t first) {
    dots.for_each(
        [&](float& dot, int, int slot) { dot = dot > 0 ? weights.at[slot] * binade.inverse : 0; });
    tile::Operand<Element, kMaxIndexHeads> active_weights;
    active_weights.round_from(dots);
    tile::Accumulator<kIndexChannels> terms{};
    tile::warp_a_b<false>(terms, active_weights, shared.queries, 0);
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      if (const int32_t key = numbers[warp_row(row)]; key >= 0) {
        params.sums.add(key, terms, row, factor * logit_gradients[first + warp_row(row)]);
      }
    }
  });
}

// Here each warp takes 16 heads, by all the keys.
template <class Element>
ATTENTILE_KERNEL(kLossThreads)
void differentiate_queries(const ATTENTILE_GRID_CONSTANT LossCall call) {
  // A logit's gradient is at most 1, and this keeps small ones within FP16's normal range.
  constexpr float kBoost = 0x1p15F;
  const int32_t token = block_token(call);
  const TokenKeys keys = trimmed(call.keys(token));
  const Range heads{tile::warp_index() * tile::kWarpRows, call.index_heads};
  const float* logit_gradients = call.logit_gradients.of(token);
  tile::Operand<Element, kIndexChannels> queries;
  load_heads(queries, call.tensors.index_q, token, heads, kIndexChannels);
  tile::Accumulator<kIndexChannels> sums{};
  float weight_sums[tile::kThreadRows] = {};

  const auto add = [&](auto& stage, const int32_t* /*numbers*/, int32_t first) {
    if (heads.empty()) return;
    tile::Accumulator<kIndexKeys> dots{};
    float d_logits[dots.kSlots];
    ATTENTILE_UNROLL
    for (int slot = 0; slot < dots.kSlots; ++slot) {
      const int32_t entry = first + tile::first_column() + tile::slot_offset(slot);
      d_logits[slot] = entry < keys.entries ? logit_gradients[entry] : 0;
    }
    tile::warp_a_bt<false>(dots, queries, stage, 0);
    dots.for_each([&](float& dot, int row, int slot) {
      weight_sums[row] += d_logits[slot] * relu(dot);
      dot = d_logits[slot] * (dot > 0 ? kBoost : 0);
    });
    tile::Operand<Element, kIndexKeys> active_gradients;
    active_gradients.round_from(dots);
    tile::warp_a_b<false>(sums, active_gradients, stage, 0);
  };
  ptx::shared_storage<IndexStages<Element>>().walk(keys, call.tensors.index_k, kIndexChannels, add);

  // A token without keys is padding, whose inputs may be NaN.
  const bool has_keys = keys.entries > 0;
  const float d_loss = has_keys ? call.gradients.d_loss[token] : 0;
  ATTENTILE_UNROLL
  for (int row = 0; row < tile::kThreadRows; ++row) {
    const float d_weight = tile::quad_sum(weight_sums[row]) * d_loss;
    const int32_t head = heads.begin + warp_row(row);
    if (head >= heads.end) continue;
    if (tile::lane_in_quad() == 0) {
      row_at<float>(call.gradients.d_index_weights, token)[head] = d_weight;
    }
    const float weight = has_keys ? row_at<float>(call.tensors.index_weights, token)[head] : 0;
    const float factor = d_loss * weight / kBoost;
    Element* out = row_at<Element>(call.gradients.d_index_q, token, head) + tile::first_column();
    ATTENTILE_UNROLL
    for (int slot = 0; slot < sums.kSlots; slot += 2) {
      *reinterpret_cast<uint32_t*>(out + tile::slot_offset(slot)) =
          ptx::pack<Element>(sums.at(row, slot) * factor, sums.at(row, slot + 1) * factor);
    }
  }
}

}  // namespace attentile::gpu::portable
