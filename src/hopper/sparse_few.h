// Sparse attention for tiles of 16 or 32 heads: one block for each multiprocessor.
//
// A product has 64 rows, so here the keys and the channels are the rows, and the heads the columns:
// Sᵀ = K·Qᵀ and Oᵀ = Vᵀ·Pᵀ. No head is padded, but a head's softmax spans all four warps.
//
// Roles. Warpgroup 0 gathers 64 keys a step (sparse_loader.h), and warpgroup 1 does the rest.
//
// Memory. Q, and a ring of two and a half tiles of keys. A tile's weights take the place of its
// rotated channels.
//
// Bound. The gather: by L2 in a prefill, and by memory in decoding.
#pragma once

#include <cstdint>

#include "gpu/sparse_params.h"
#include "gpu/sparse_rotation.h"
#include "hopper/sparse_fp8_loader.h"
#include "hopper/sparse_queries.h"
#include "hopper/sparse_ring.h"
#include "hopper/sparse_v4_loader.h"
#include "ptx/matrix.h"
#include "ptx/thread.h"
#include "tile/product.h"
#include "tile/softmax.h"

namespace attentile::gpu::hopper {

template <class Config>
struct FewHeadsShared {
  using Element = typename Config::Element;

  SparseRing<Element> ring;
  tile::SharedTile<Element, Config::kHeads, kHalfChannels> queries[2];
  union {
    tile::SharedTile<Element, Config::kHeads, kRopeChannels> rope_queries;
    SlotBatch batch;  // with segments
  };
  // By head, in tile::slot_order().
  alignas(16) float warp_maxima[kWarpgroupWarps][Config::kHeads];
  float warp_sums[kWarpgroupWarps][Config::kHeads];
  float maxima[Config::kHeads];
  float output_scales[Config::kHeads];
  SparseHandOver<Config> hand_over;
};

template <class Config>
class FewHeadsConsumer {
 public:
  using Params = typename Config::Params;

  ATTENTILE_DEVICE FewHeadsConsumer(const Params& params, FewHeadsShared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  ATTENTILE_DEVICE void run() {
    SparseQueries(params_, ptx::block_index()).template prefetch<kHeads>();
    ptx::wait_for_previous_kernel();
    request_queries(ptx::block_index());
    for (int32_t work = ptx::block_index(); work < params_.tiling.works;) {
      const int32_t next = work + ptx::block_count();
      clear();
      if constexpr (Config::kSegments) request_sink(params_.work(work));
      ptx::wait_for_copies();
      sync();
      for (bool ends_work = false; !ends_work; at_.advance()) {
        Scores scores;
        ends_work = score(scores, next);
        weigh(scores);
        if constexpr (Config::kSegments) {
          if (ends_work) request_angles();
        }
        add_values();
      }
      if (next < params_.tiling.works) request_queries(next);
      if constexpr (Config::kSegments) turn_back();
      finish_heads(params_.work(work));
      store(params_.work(work));
      work = next;
    }
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kHeads = Config::kHeads;
  using Scores = tile::Accumulator<kHeads>;
  static constexpr int kSlots = Scores::kSlots;
  static constexpr int kPanels = kLatentChannels / tile::kPanelColumns;

  ATTENTILE_DEVICE static void sync() { ptx::named_barrier_sync(1, tile::kWarpgroupThreads); }
  ATTENTILE_DEVICE auto& half(int index) { return shared_.ring.halves[at_.half(index).stage()]; }

  // Joins the values of the eight lanes that have the same heads.
  template <class Join>
  ATTENTILE_DEVICE static float over_warp(float value, Join join) {
    ATTENTILE_UNROLL
    for (int lanes = 4; lanes < tile::kWarpThreads; lanes *= 2) {
      value = join(value, ptx::shuffle_xor(value, lanes));
    }
    return value;
  }

  // The reverse of tile::column_value.
  ATTENTILE_DEVICE static void publish(float* in_slot_order, const float (&values)[kSlots]) {
    const int lane = ptx::lane_index();
    if (lane >= 4) return;
    ATTENTILE_UNROLL
    for (int slot = 0; slot < kSlots; slot += 4) {
      reinterpret_cast<tile::FourSlots*>(in_slot_order)[slot + lane] = {
          {values[slot], values[slot + 1], values[slot + 2], values[slot + 3]}};
    }
  }

  ATTENTILE_DEVICE void request_queries(int32_t work) {
    const SparseQueries queries(params_, work);
    queries.request(shared_.queries[0], Config::first_channel(0));
    queries.request(shared_.queries[1], Config::first_channel(1));
    if (has_rope(params_)) queries.request(shared_.rope_queries, kLatentChannels);
  }

  ATTENTILE_DEVICE void clear() {
    ATTENTILE_UNROLL
    for (Scores& panel : output_) panel.clear();
    ATTENTILE_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      highest_[slot] = -kInfinity;
      sums_[slot] = 0;
    }
  }

  // Returns whether the tile is the work's last.
  ATTENTILE_DEVICE bool score(Scores& scores, int32_t next_work) {
    shared_.hand_over.wait_full(at_, 0);
    ptx::wgmma_fence();
    tile::start_a_bt(scores, half(0).operand(), shared_.queries[0].operand());
    if (has_rope(params_)) {
      ptx::wgmma_fence();
      tile::start_a_bt(scores, shared_.ring.extras[at_.extra()].operand(),
                       shared_.rope_queries.operand(), true);
    }
    shared_.hand_over.wait_full(at_, 1);
    ptx::wgmma_fence();
    tile::start_a_bt(scores, half(1).operand(), shared_.queries[1].operand(), true);
    const TileNote note = shared_.hand_over.note(at_);
    const bool ends_work = ptx::any_lane(note.ends_work != 0);
    if (ends_work && next_work < params_.tiling.works) {
      SparseQueries(params_, next_work).template prefetch<kHeads>();
    }
    const uint32_t live = (warp_ < 2 ? note.live[0] : note.live[1]) >> tile::thread_row(0) % 32;
    tile::finish<0>(scores);
    scores.for_each([&](float& score, int row, int) {
      if ((live >> 8 * row & 1U) == 0) score = -kInfinity;
    });
    return ends_work;
  }

  // Leaves the weights in shared memory, and the sums so far in terms of the new maxima.
  ATTENTILE_DEVICE void weigh(Scores& scores) {
    float values[kSlots];
    ATTENTILE_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      values[slot] = over_warp(ptx::max(scores.at(0, slot), scores.at(1, slot)),
                               [](float a, float b) { return ptx::max(a, b); });
    }
    publish(shared_.warp_maxima[warp_], values);
    sync();
    float factors[kSlots];
    bool rescales = false;
    ATTENTILE_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      float top = highest_[slot];
      ATTENTILE_UNROLL
      for (const float* maxima : shared_.warp_maxima) {
        top = ptx::max(top, tile::column_value(maxima, slot));
      }
      const float pivot = top == -kInfinity ? 0.0F : top;
      const auto weight = [&](float score) {
        return ptx::exp2((score - pivot) * params_.scale.to_exponent);
      };
      rescales |= top != highest_[slot];
      factors[slot] = top != highest_[slot] ? weight(highest_[slot]) : 1.0F;
      highest_[slot] = top;
      scores.at(0, slot) = weight(scores.at(0, slot));
      scores.at(1, slot) = weight(scores.at(1, slot));
      sums_[slot] = ptx::fma(sums_[slot], factors[slot], scores.at(0, slot) + scores.at(1, slot));
    }
    store_weights(scores);
    if (ptx::any_lane(rescales)) {
      ATTENTILE_UNROLL
      for (Scores& panel : output_) {
        panel.for_each([&](float& value, int, int slot) { value *= factors[slot]; });
      }
    }
    ptx::fence_async_proxy();
    sync();
  }

  ATTENTILE_DEVICE void store_weights(const Scores& scores) {
    tile::Operand<Element, kHeads> weights;
    weights.round_from(scores);
    const int lane = ptx::lane_index();
    ATTENTILE_UNROLL
    for (int step = 0; step < weights.kSteps; ++step) {
      ptx::store_matrices(shared_.ring.extras[at_.extra()].chunk(kWarpKeys * warp_ + lane % 16,
                                                                 2 * step + lane / 16),
                          weights.words[step]);
    }
  }

  ATTENTILE_DEVICE void add_values() {
    constexpr int kHalfPanels = kPanels / 2;
    const auto weights = shared_.ring.extras[at_.extra()].operand();
    ATTENTILE_UNROLL
    for (Scores& panel : output_) panel.pin();
    ptx::wgmma_fence();
    ATTENTILE_UNROLL
    for (int index = 0; index < 2; ++index) {
      const auto values = half(index).operand();
      ATTENTILE_UNROLL
      for (int step = 0; step < kListBlock / 16; ++step) {
        ATTENTILE_UNROLL
        for (int panel = 0; panel < kHalfPanels; ++panel) {
          // A panel's rows follow those of the panel before it.
          ptx::wgmma_transposed<Element>(output_[index * kHalfPanels + panel].sums,
                                         values.rows(panel * kListBlock / 16 + step),
                                         weights.rows(step), true);
        }
      }
      ptx::wgmma_commit();
    }
    ptx::wgmma_wait<1>();
    shared_.hand_over.release(at_, 0);
    ptx::wgmma_wait<0>();
    shared_.hand_over.release(at_, 1);
    ATTENTILE_UNROLL
    for (Scores& panel : output_) panel.pin();
  }

  // Works are short with segments, so their ends must not wait for a load.
  ATTENTILE_DEVICE void request_sink(const SparseWork& work) {
    sink_ = params_.results.sink(lesser(work.heads.begin + ptx::lane_index(), work.heads.end - 1));
  }

  ATTENTILE_DEVICE void request_angles() {
    const int32_t position = shared_.hand_over.note(at_).position;
    turns_ = ptx::any_lane(params_.rotation.turns(position));
    if (turns_)
      load_angles<Element>(params_.rotation, position, tile::thread_row(0) / 2, 4, angles_);
  }

  // The rotation is linear, so each part of a split takes its own. A channel's partner is four
  // lanes away.
  ATTENTILE_DEVICE void turn_back() {
    if (!turns_) return;
    const bool is_odd = tile::thread_row(0) % 2 == 1;
    output_[kPanels / 2 - 1].for_each([&](float& value, int row, int) {
      const float partner = ptx::shuffle_xor(value, 4);
      value = is_odd ? angles_[row].odd(value, partner) : angles_[row].even(value, partner);
    });
  }

  // A thread for each head.
  ATTENTILE_DEVICE void finish_heads(const SparseWork& work) {
    ATTENTILE_UNROLL
    for (float& sum : sums_) sum = over_warp(sum, [](float a, float b) { return a + b; });
    publish(shared_.warp_sums[warp_], sums_);
    if (warp_ == 0) publish(shared_.maxima, highest_);
    sync();
    const int32_t head = work.heads.begin + ptx::lane_index();
    if (warp_ != 0 || head >= work.heads.end) return;
    const int place = tile::slot_order(ptx::lane_index());
    const float largest = tile::rounded_product(shared_.maxima[place], params_.scale.to_logit);
    KeySums sums{largest, 0, largest};
    ATTENTILE_UNROLL
    for (const float* warp_sums : shared_.warp_sums) sums.sum += warp_sums[place];
    if (params_.tiling.is_split()) {
      params_.part_sums[params_.tiling.part_row(work.part, head)] = sums;
    } else {
      const float sink = Config::kSegments ? sink_ : params_.results.sink(head);
      shared_.output_scales[place] =
          params_.results.template finish<tile::FastMath>(work.token, head, sums, true, sink);
    }
  }

  // Calls write(value, channel, head, slot) for each of the thread's outputs.
  template <class Target, class Convert>
  ATTENTILE_DEVICE void write_heads(const SparseWork& work, Target row_of, Convert convert) {
    ATTENTILE_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const int32_t head = work.heads.begin + tile::first_column() + tile::slot_offset(slot);
      if (head >= work.heads.end) continue;
      auto* const target = row_of(head) + tile::thread_row(0);
      ATTENTILE_UNROLL
      for (int i = 0; i < tile::kThreadRows * kPanels; ++i) {
        const int first =
            Config::first_channel(i / kPanels) + i % kPanels / 2 * tile::kPanelColumns;
        target[first + i % 2 * 8] = convert(output_[i / 2].at(i % 2, slot), slot);
      }
    }
  }

  ATTENTILE_DEVICE void store(const SparseWork& work) {
    if (params_.tiling.is_split()) {
      const auto row_of = [&](int32_t head) {
        return params_.part_values + params_.tiling.part_row(work.part, head) * kLatentChannels;
      };
      return write_heads(work, row_of, [](float value, int) { return value; });
    }
    ptx::sync_warp();
    sync();
    float scales[kSlots];
    ATTENTILE_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      scales[slot] = tile::column_value(shared_.output_scales, slot);
    }
    write_heads(
        work,
        [&](int32_t head) { return params_.results.template output<uint16_t>(work.token, head); },
        [&](float value, int slot) {
          return static_cast<uint16_t>(ptx::pack<Element>(value * scales[slot], 0));
        });
  }

  const Params& params_;
  FewHeadsShared<Config>& shared_;
  int warp_;
  SparseCursor at_;
  float highest_[kSlots];  // of q·k
  float sums_[kSlots];     // of this thread's weights only
  Scores output_[kPanels];
  float sink_ = 0;
  bool turns_ = false;
  OutputRotation::Angle angles_[tile::kThreadRows]{};
};

template <class Config>
ATTENTILE_KERNEL(2 * tile::kWarpgroupThreads)
void sparse_few_heads(const ATTENTILE_GRID_CONSTANT typename Config::Params params) {
  auto& shared = ptx::shared_storage<FewHeadsShared<Config>>();
  const int warp = tile::warp_index();
  if (warp == 0 && ptx::elect_one()) {
    shared.hand_over.init(kWarpgroupWarps);
    ptx::fence_mbarrier_init();
  }
  ptx::sync_block();

  if (warp < kWarpgroupWarps) {
    if constexpr (Config::kSegments) {
      load_segments<Config>(params, shared.ring, shared.hand_over, shared.batch, warp);
    } else {
      load_listed_keys<Config, 2>(params, shared.ring, shared.hand_over, warp);
    }
  } else {
    FewHeadsConsumer<Config>(params, shared, warp - kWarpgroupWarps).run();
  }
}

}  // namespace attentile::gpu::hopper
