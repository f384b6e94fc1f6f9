// The portable forward kernel. Each of four warps owns 16 or 32 rows, and all load.
//
// Memory. One tile each of Q, K and V. V is loaded under Q·Kᵀ, and the next K under the rest.
//
// Barriers. Two a step: each says that one tile has landed, and that the other is free.
//
// Bound. Shared memory's bandwidth, which is why plain kernels give a warp 32 rows where they fit.
#pragma once

#include <cstddef>
#include <cstdint>

#include "gpu/forward_params.h"
#include "gpu/general_scores.h"
#include "gpu/key_walk.h"
#include "portable/persistent.h"
#include "portable/products.h"
#include "ptx/driver.h"
#include "ptx/global.h"
#include "tile/softmax.h"
#include "tile/store.h"

namespace attentile::gpu::portable {

// `Row::kShape` is a ForwardShape.
template <class Row>
struct ForwardConfig : TileConfig<Row> {
  using Base = TileConfig<Row>;
  static constexpr int kKeys = Base::kColumns;
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * kWarpThreads;
  static constexpr int kTiles = Base::kRows / kWarps / kWarpRows;  // of a warp
  static constexpr int kBlocks = Base::kValueDim == 64 ? 3 : 2;

  struct Shared {
    tile::SharedTile<typename Base::Element, Base::kRows, Base::kHeadDim> q;
    tile::SharedTile<typename Base::Element, kKeys, Base::kHeadDim> k;
    tile::SharedTile<typename Base::Element, kKeys, Base::kValueDim> v;
    Work work;
    uint32_t lost[2][kWarps];  // a bit for each key whose page is outside the pool; steps alternate
  };

  static constexpr Footprint footprint() { return {sizeof(Shared), kBlocks}; }
};

// A general kernel's warp gathers its share of each block's keys, with one in each of its first
// lanes.
template <class Config>
class KeyGatherer {
 public:
  static constexpr int kShare = Config::kKeys / Config::kWarps;

  ATTENTILE_DEVICE KeyGatherer(const ForwardParams& params, const Work& work)
      : params_(params), work_(work) {}

  // Returns the keys that are lost. One that no row sees is never read.
  ATTENTILE_DEVICE uint32_t find(Block block) {
    const Range tokens{greater(work_.tokens.begin, 0), work_.tokens.end};
    const int32_t key = block.first + first_row() + ptx::lane_index() % kShare;
    bool is_wanted = params_.schedule.tiling.band.keys_of_any(work_.sequence, tokens).contains(key);
    if (is_wanted && block.has(Block::kHasDeadKeys)) {
      is_wanted = params_.score.key_mask_of(work_.sequence)[key] != 0;
    }
    const PageTable& pages = params_.cache.pages;
    place_ = is_wanted ? pages.locate(work_.sequence.k_slab, key) : KeyPlace{};
    is_live_ = is_wanted && pages.holds(place_);
    const uint32_t lost = ptx::ballot(is_wanted && !is_live_);
    if (lost != 0 && params_.cache.error_flag != nullptr) {
      ptx::atomic_or(params_.cache.error_flag, ATTENTILE_BAD_PAGE_TABLE);
    }
    return lost;
  }

  template <class Tile>
  ATTENTILE_DEVICE void start(Tile& target, const attentile_input& source, int32_t bytes) const {
    const int64_t offset = offset_of(source.strides, place_.slab, place_.token, work_.k_head);
    const auto* data = static_cast<const std::byte*>(source.data);
    if (params_.cache.is_fp8) {
      tile::gather_rows<kShare, 2>(target, first_row(), is_live_ ? data + offset : nullptr, bytes);
    } else {
      tile::gather_rows<kShare>(target, first_row(), is_live_ ? data + 2 * offset : nullptr, bytes);
    }
  }

  // Once the copies have landed.
  template <class Tile>
  ATTENTILE_DEVICE void finish(Tile& target) const {
    if (params_.cache.is_fp8) tile::widen_rows<kShare>(target, first_row());
  }

 private:
  ATTENTILE_DEVICE static int first_row() { return ptx::thread_index() / kWarpThreads * kShare; }

  const ForwardParams& params_;
  const Work& work_;
  KeyPlace place_{};
  bool is_live_ = false;
};

template <class Config>
class ForwardWork {
 public:
  using Shared = typename Config::Shared;

  ATTENTILE_DEVICE ForwardWork(const ForwardParams& params, Shared& shared)
      : params_(params), shared_(shared), work_(shared.work), gatherer_(params, shared.work) {}

  ATTENTILE_DEVICE void run() {
    KeyWalk<Config> walk(params_, work_);
    start_queries();
    Block block = walk.next();
    start_keys(block);
    ATTENTILE_UNROLL
    for (int t = 0; t < kTiles; ++t) {
      softmax_[t].clear();
      output_[t].clear();
    }
    for (bool is_last = false; !is_last;) {
      is_last = block.warp_has(Block::kLast);
      wait_for(shared_.k);
      start_values(block);
      Scores scores[kTiles]{};
      add_a_bt(scores, shared_.q, first_row(0), shared_.k, 0);
      wait_for(shared_.v);
      const Block own = block;
      turn_ ^= 1;
      if (!is_last) start_keys(block = walk.next());
      add_values(scores, own);
    }
    ATTENTILE_UNROLL
    for (int i = 0; i < kTiles * kThreadRows; ++i) store(i / kThreadRows, i % kThreadRows);
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kTiles = Config::kTiles;
  using Scores = tile::Accumulator<kKeys>;

  ATTENTILE_DEVICE static int first_row(int t) {
    return (ptx::thread_index() / kWarpThreads * kTiles + t) * kWarpRows;
  }

  ATTENTILE_DEVICE WorkRow row(int t, int index) const {
    return {work_, params_.schedule.tiling.rows, first_row(t) + row_in_warp(index)};
  }

  ATTENTILE_DEVICE void start_queries() const {
    const WorkRow own(work_, params_.schedule.tiling.rows, first_row(0) + ptx::lane_index());
    tile::gather_rows<kTiles * kWarpRows>(
        shared_.q, first_row(0),
        own.is_used() ? own.in<const Element>(params_.queries.tensor) : nullptr,
        2 * params_.queries.columns);
  }

  template <class Tile>
  ATTENTILE_DEVICE void start(Tile& target, const attentile_input& source, int32_t bytes,
                              Block block) const {
    if constexpr (Config::kGeneral) {
      gatherer_.start(target, source, bytes);
    } else {
      copy_tokens<Config::kThreads>(target, {source, bytes / 2}, work_.sequence.k_slab, block.first,
                                    work_.k_head);
    }
  }

  ATTENTILE_DEVICE void start_keys(Block block) {
    if constexpr (Config::kGeneral) {
      const uint32_t lost = gatherer_.find(block);
      if (ptx::lane_index() == 0) shared_.lost[turn_][ptx::thread_index() / kWarpThreads] = lost;
    }
    start(shared_.k, params_.cache.k, params_.cache.k_row_bytes, block);
  }

  ATTENTILE_DEVICE void start_values(Block block) const {
    start(shared_.v, params_.cache.v, params_.cache.v_row_bytes, block);
  }

  template <class Tile>
  ATTENTILE_DEVICE void wait_for(Tile& loaded) const {
    ptx::wait_for_copies();
    if constexpr (Config::kGeneral) gatherer_.finish(loaded);
    ptx::sync_block();
  }

  ATTENTILE_DEVICE void add_values(Scores (&scores)[kTiles], Block block) {
    if constexpr (Config::kGeneral) apply_options(scores[0], block);
    if (block.warp_has(Block::kPartial)) {
      ATTENTILE_UNROLL
      for (int t = 0; t < kTiles; ++t) hide_by_position(scores[t], t, block);
    }
    ATTENTILE_UNROLL
    for (int t = 0; t < kTiles; ++t) {
      softmax_[t].update(scores[t], params_.softmax_scale);
      if (softmax_[t].owes_rescale()) softmax_[t].rescale(output_[t]);
    }
    tile::Operand<Element, kKeys> weights[kTiles];
    ATTENTILE_UNROLL
    for (int t = 0; t < kTiles; ++t) {
      softmax_[t].exponentiate(scores[t], params_.softmax_scale);
      if constexpr (Config::kGeneral) drop(scores[t], block);
      weights[t].round_from(scores[t]);
    }
    add_a_b(output_, weights, shared_.v);
  }

  ATTENTILE_DEVICE ScorePlace<false> place(Block block) const {
    return {work_.sequence, {row(0, 0).readable(), row(0, 1).readable()}, block};
  }

  ATTENTILE_DEVICE void apply_options(Scores& scores, Block block) const {
    static_assert(kTiles == 1);
    constexpr int kShare = KeyGatherer<Config>::kShare;
    const float k_scale = cache_scale(params_.cache.k_scale, work_.sequence.batch, work_.k_head);
    scale_scores(scores, params_.score.with_key_scale(k_scale));
    add_score_terms<Element>(scores, params_.score, params_.schedule.tiling.band, place(block));
    const auto& lost = shared_.lost[turn_ ^ 1];
    if (!ptx::any_lane(lost[tile::lane_in_quad()] != 0)) return;
    tile::ElementMask<kKeys> mask;
    mask.keep_range(0, {0, kKeys});
    mask.keep_range(1, {0, kKeys});
    mask.hide_columns([&](int key) { return (lost[key / kShare] >> key % kShare & 1U) != 0; });
    mask.apply(scores, -kInfinity);
  }

  ATTENTILE_DEVICE void hide_by_position(Scores& scores, int t, Block block) const {
    const RowIndex rows[] = {row(t, 0).readable(), row(t, 1).readable()};
    tile::ElementMask<kKeys> mask;
    set_band(mask, params_.schedule.tiling.band, work_.sequence, rows, block.first);
    if (Config::kMayBeCustom && block.warp_has(Block::kCustom)) {
      keep_custom_keys(mask, params_.custom_mask, work_.sequence.batch, rows, block.first);
    }
    mask.apply(scores, -kInfinity);
  }

  ATTENTILE_DEVICE void drop(Scores& weights, Block block) const {
    if (params_.dropout.seed == nullptr) return;
    tile::ElementMask<kKeys> kept;
    draw_dropout(kept, params_.dropout, place(block));
    kept.apply(weights, 0);
  }

  ATTENTILE_DEVICE void store(int t, int index) {
    const WorkRow own = row(t, index);
    const float sink = params_.score.sink(own.readable().head);
    RowResult result = softmax_[t].finish(index, sink, params_.softmax_scale);
    if (Config::kGeneral && result.output_scale != 0) {
      result.output_scale *= params_.dropout.kept_scale *
                             cache_scale(params_.cache.v_scale, work_.sequence.batch, work_.k_head);
    }
    if (params_.lse.data != nullptr) {
      ptx::store_if(own.is_used() && tile::lane_in_quad() == 0, own.in<float>(params_.lse),
                    result.lse);
    }
    tile::store_row(own.in<Element>(params_.out), own.is_used() ? params_.value_dim : 0, output_[t],
                    index, result.output_scale);
  }

  const ForwardParams& params_;
  Shared& shared_;
  const Work& work_;
  KeyGatherer<Config> gatherer_;
  int turn_ = 0;  // of the keys that are being loaded
  tile::OnlineSoftmax softmax_[kTiles];
  tile::Accumulator<Config::kValueDim> output_[kTiles];
};

template <class Config>
ATTENTILE_KERNEL(Config::kThreads* Config::kBlocks)
void attention_forward(const ATTENTILE_GRID_CONSTANT ForwardParams params) {
  auto& shared = ptx::shared_storage<typename Config::Shared>();
  for_each_work<false>(params.schedule, params.mask_tiles, Config::kKeys, shared.work,
                       [&] { ForwardWork<Config>(params, shared).run(); });
}

template <class Config>
Status launch_forward(ptx::Launch launch, const ForwardParams& params) {
  launch.threads = Config::kThreads;
  launch.shared_bytes = sizeof(typename Config::Shared);
  return ptx::launch<attention_forward<Config>>(launch, params);
}

}  // namespace attentile::gpu::portable
