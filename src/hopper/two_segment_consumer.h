// One of the two-segment kernel's consumer warpgroups, from its queries to its sums.
#pragma once

#include <cstdint>

#include "hopper/two_segment_shared.h"
#include "ptx/async_copy.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/gather.h"
#include "tile/masking.h"
#include "tile/pipeline.h"
#include "tile/product.h"
#include "tile/softmax.h"

namespace attentile::gpu::hopper {

template <class Element>
class TwoSegmentConsumer {
 public:
  using Shared = TwoSegmentShared<Element>;

  ATTENTILE_DEVICE TwoSegmentConsumer(const TwoSegmentParams& params, Shared& shared, int consumer)
      : params_(params),
        shared_(shared),
        consumer_(consumer),
        work_(params.work(ptx::block_index())) {}

  ATTENTILE_DEVICE void run() {
    take_rows();
    for (int32_t key = work_.keys.begin; key < work_.keys.end; key += params_.step_keys.value()) {
      Scores scores;
      score(scores);
      turn_into_logits(scores, key);
      weigh(scores);
      add_values(key);
    }
    leave_sums();
  }

 private:
  using Scores = tile::Accumulator<Shared::kOwnKeys>;
  using Stage = typename Shared::Stage;

  ATTENTILE_DEVICE static int warp_row() { return tile::thread_row(0) / 16 * 16; }

  ATTENTILE_DEVICE static void sync_both() {
    ptx::named_barrier_sync(1, Shared::kConsumers * tile::kWarpgroupThreads);
  }
  ATTENTILE_DEVICE void sync_own() const {
    ptx::named_barrier_sync(2 + consumer_, tile::kWarpgroupThreads);
  }

  ATTENTILE_DEVICE Stage& stage() { return shared_.rings[consumer_].stages[at_.stage()]; }
  ATTENTILE_DEVICE void wait_for_stage() { shared_.pipelines[consumer_].wait_full(at_); }
  ATTENTILE_DEVICE void release_stage() {
    shared_.pipelines[consumer_].release(at_);
    at_.advance();
  }

  template <class Tile>
  ATTENTILE_DEVICE static auto panel_of(Tile& tile, int index) {
    return tile.template columns<kSegmentPanel>(index * kSegmentPanel).operand();
  }

  ATTENTILE_DEVICE void take_rows() {
    constexpr int kWarpRows = 16 / Shared::kConsumers;
    const int first = warp_row() + consumer_ * kWarpRows;
    const int32_t loaded = work_.rows.begin + first + ptx::lane_index();
    tile::gather_rows<kWarpRows>(
        shared_.queries, first,
        loaded < work_.rows.end ? params_.rows.query<Element>(work_.batch, loaded) : nullptr,
        params_.channel_panels * tile::kPanelRowBytes);
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int32_t index = lesser(work_.rows.begin + tile::thread_row(row), work_.rows.end - 1);
      keys_end_[row] = params_.rows.keys_end(index);
      window_bias_[row] = params_.rows.window_bias(work_.batch, index);
    }
    ATTENTILE_UNROLL
    for (auto& panel : output_) {
      panel.clear();
      panel.pin();
    }
    ptx::wait_for_copies();
    ptx::fence_async_proxy();
    sync_both();
  }

  ATTENTILE_DEVICE void score(Scores& scores) {
    const int across = params_.channel_panels;
    scores.clear();
    ATTENTILE_UNROLL
    for (int down = 0; down < Shared::kOwnKeyPanels; ++down) {
      auto& part = scores.template columns<kSegmentPanel>(down * kSegmentPanel);
      ATTENTILE_NO_UNROLL
      for (int panel = 0; panel < across; ++panel) {
        const int loaded = down * across + panel;
        const int place = loaded % Shared::kStagePanels;
        if (place == 0) wait_for_stage();
        part.pin();
        ptx::wgmma_fence();
        tile::start_a_bt(part, panel_of(shared_.queries, panel), panel_of(stage(), place), true);
        tile::finish<0>(part);
        if (place == Shared::kStagePanels - 1 || loaded == Shared::kOwnKeyPanels * across - 1) {
          release_stage();
        }
      }
    }
  }

  ATTENTILE_DEVICE void turn_into_logits(Scores& scores, int32_t step_begin) const {
    scores.for_each(
        [&](float& score, int, int) { score = tile::rounded_product(score, params_.scale); });
    const int32_t first = step_begin + consumer_ * Shared::kOwnKeys;
    const int32_t step_end = step_begin + params_.step_keys.value();
    if (first + Shared::kOwnKeys <= lesser(params_.rows.window_begin(), step_end)) return;
    const int first_of_window = tile::slots_before(params_.rows.window_begin() - first);
    const int ends[] = {tile::slots_before(lesser(keys_end_[0], step_end) - first),
                        tile::slots_before(lesser(keys_end_[1], step_end) - first)};
    scores.for_each([&](float& logit, int row, int slot) {
      if (slot >= first_of_window) logit += window_bias_[row];
      if (slot >= ends[row]) logit = -kInfinity;
    });
  }

  // Both consumers take the highest logit of the whole step, since each uses all of its weights.
  ATTENTILE_DEVICE void weigh(Scores& logits) {
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      shared_.step_highest[consumer_][tile::thread_row(row)] =
          tile::quad_max(tile::thread_max(logits, row));
    }
    sync_both();  // and neither still reads the last step's weights
    float pivots[tile::kThreadRows];
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int index = tile::thread_row(row);
      const float top = ptx::max(
          highest_[row], ptx::max(shared_.step_highest[0][index], shared_.step_highest[1][index]));
      pivots[row] = top == -kInfinity ? 0.0F : top;
      decays_[row] = tile::FastMath::exp(highest_[row] - pivots[row]);
      highest_[row] = top;
      sums_[row] *= decays_[row];
    }
    logits.for_each([&](float& logit, int row, int) {
      logit = tile::FastMath::exp(logit - pivots[row]);
      sums_[row] += logit;
    });
    tile::Operand<Element, Shared::kOwnKeys> weights;
    weights.round_from(logits);
    weights.store(shared_.weights.template columns<Shared::kOwnKeys>(consumer_ * Shared::kOwnKeys),
                  warp_row());
    ptx::fence_async_proxy();
    sync_both();
  }

  ATTENTILE_DEVICE void add_values(int32_t first_key) {
    ATTENTILE_UNROLL
    for (int own = 0; own < Shared::kOwnChannelPanels; ++own) {
      const int panel = own * Shared::kConsumers + consumer_;
      if (panel >= params_.channel_panels) continue;
      wait_for_stage();
      if (params_.layout == ValueLayout::kUnaligned) align_rows(first_key, panel * kSegmentPanel);
      auto& sums = output_[own];
      sums.for_each([&](float& value, int row, int) { value *= decays_[row]; });
      sums.pin();
      if (params_.layout == ValueLayout::kByKey) {
        ptx::wgmma_fence();
        tile::start_a_b(sums, shared_.weights.operand(),
                        tile::SharedOperand<Element, kSegmentStepKeys, kSegmentPanel>(&stage()));
        tile::finish<0>(sums);
      } else {
        ptx::wgmma_fence();
        tile::start_a_bt(sums, shared_.weights.operand(), stage().operand(), true);
        tile::finish<0>(sums);
      }
      release_stage();
    }
  }

  // The 16 bytes that start `lead` bytes, an even number under 16, into `low`.
  ATTENTILE_DEVICE static tile::Chunk shifted(const tile::Chunk& low, const tile::Chunk& high,
                                              uint32_t lead) {
    uint32_t words[] = {low.words[0],  low.words[1],  low.words[2],  low.words[3],
                        high.words[0], high.words[1], high.words[2], high.words[3]};
    ATTENTILE_UNROLL
    for (int i = 0; i < 6; ++i) words[i] = (lead & 8U) != 0 ? words[i + 2] : words[i];
    ATTENTILE_UNROLL
    for (int i = 0; i < 5; ++i) words[i] = (lead & 4U) != 0 ? words[i + 1] : words[i];
    const uint32_t choice = (lead & 2U) != 0 ? 0x5432 : 0x3210;
    tile::Chunk chunk;
    ATTENTILE_UNROLL
    for (int i = 0; i < 4; ++i) chunk.words[i] = ptx::permute_bytes(words[i], words[i + 1], choice);
    return chunk;
  }

  // Shifts each row of the stage so that it starts with the step's first key. A lane takes a chunk,
  // and the last lane's lies beyond the step.
  ATTENTILE_DEVICE void align_rows(int32_t first_key, int first_channel) {
    constexpr int kBatch = 4;
    const int lane = ptx::lane_index();
    const int next = lesser(lane + 1, tile::kWarpThreads - 1);
    const int end = warp_row() + 16;
    const auto stride = static_cast<uint32_t>(sizeof(Element) * params_.v.strides.head);
    const auto start =
        static_cast<uint32_t>(value_row<Element>(params_, work_.batch, first_channel, first_key));
    ATTENTILE_NO_UNROLL
    for (int first = warp_row(); first < end; first += kBatch) {
      tile::Chunk chunks[kBatch];
      ATTENTILE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const tile::Chunk low = *stage().chunk(first + i, lane);
        const tile::Chunk high = *stage().chunk(first + i, next);
        chunks[i] = shifted(low, high, start + (first + i) * stride);
      }
      ptx::sync_warp();
      ATTENTILE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        *stage().chunk(first + i, lane) = next > lane ? chunks[i] : tile::Chunk{};
      }
    }
    ptx::fence_async_proxy();
    sync_own();
  }

  ATTENTILE_DEVICE void leave_sums() {
    sync_own();  // no warp still reads the ring
    ATTENTILE_UNROLL
    for (int own = 0; own < Shared::kOwnChannelPanels; ++own) {
      output_[own].for_each([&](float& value, int row, int slot) {
        const int pair = slot / 2 * 4 + tile::lane_in_quad();
        shared_.total(consumer_, own, tile::thread_row(row), pair, slot % 2) = ptx::bits_of(value);
      });
    }
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      const int index = tile::thread_row(row);
      shared_.row_sums[consumer_][index] = ptx::bits_of(tile::quad_sum(sums_[row]));
      if (consumer_ == 0) shared_.row_highest[index] = ptx::bits_of(highest_[row]);
    }
  }

  const TwoSegmentParams& params_;
  Shared& shared_;
  int consumer_;
  TwoSegmentWork work_;
  tile::Cursor<Shared::kStages> at_;
  int32_t keys_end_[tile::kThreadRows]{};
  float window_bias_[tile::kThreadRows]{};
  float highest_[tile::kThreadRows]{-kInfinity, -kInfinity};
  float decays_[tile::kThreadRows]{};  // owed to the output
  float sums_[tile::kThreadRows]{};    // of this thread's weights only
  tile::Accumulator<kSegmentPanel> output_[Shared::kOwnChannelPanels];
};

}  // namespace attentile::gpu::hopper
