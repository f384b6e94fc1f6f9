// The portable kernel for MLA and head sizes over 256. Warp 0 schedules as the decode kernel's
// does, two warps load 16 rows of every tile each, and the rest are those of portable/wide_rows.h.
#pragma once

#include <bit>
#include <cstdint>

#include "gpu/decode_results.h"
#include "gpu/decode_scores.h"
#include "gpu/shape_types.h"
#include "gpu/share_walk.h"
#include "portable/wide_rows.h"
#include "ptx/driver.h"
#include "tile/gather.h"

namespace attentile::gpu::portable {

// `Row::kShape` is a DecodeShape, whose keys fill half of the ring.
template <class Row>
struct WideConfig {
  using Element = ElementOf<Row::kShape.dtype>;
  static constexpr bool kFp8 = Row::kShape.fp8;
  static constexpr int kKeys = Row::kShape.keys;
  static constexpr int kStages = 2 * kKeys / kWideKeys;
  static constexpr int kLoaders = 2;
  static constexpr int kThreads = (1 + kLoaders + kWideConsumers) * kWarpThreads;
  static_assert(Row::kShape.rows == kWideRows);

  struct Shared : WideRing<Element, kStages> {
    LoadedKeys keys[kStages];
    WorkRing works;
  };

  static constexpr Footprint footprint() { return {sizeof(Shared)}; }
};

template <class Config>
class WideLoader {
 public:
  using Shared = typename Config::Shared;

  ATTENTILE_DEVICE WideLoader(const DecodeParams& params, Shared& shared, int loader)
      : params_(params), shared_(shared), first_row_(kShare * loader) {}

  ATTENTILE_DEVICE void load(const DecodeWork& work) {
    const int32_t end = work.blocks.end * Config::kKeys;
    int32_t first = work.blocks.begin * Config::kKeys;
    for (LaneKey ahead(params_, work, first); first < end; first += kWideKeys) {
      LaneKey key = ahead;
      ahead = LaneKey(params_, work, first + kWideKeys);
      const LoadedKeys loaded = key.admit(params_, work, first);
      ATTENTILE_NO_UNROLL
      for (int part = 0; part < (params_.values_are_keys ? 1 : 2); ++part, at_.advance()) {
        shared_.pipeline.wait_empty(at_);
        if (first_row_ == 0 && ptx::lane_index() == 0) shared_.keys[at_.stage()] = loaded;
        fill(key, work.k_head, part == 0 ? params_.k : params_.v,
             part == 0 && params_.k_extra.row_bytes > 0);
      }
    }
  }

 private:
  static constexpr int kShare = kWideKeys / Config::kLoaders;

  ATTENTILE_DEVICE void fill(const LaneKey& key, int32_t k_head, const RowSource& main,
                             bool has_extra) {
    auto& tile = shared_.tiles[at_.stage()];
    const auto gather = [&](auto& target, const RowSource& source) {
      const auto own = std::bit_cast<uintptr_t>(key.row(source, k_head));
      const auto* row =
          std::bit_cast<const void*>(ptx::shuffle(own, first_row_ + ptx::lane_index() % kShare));
      tile::gather_rows<kShare, Config::kFp8 ? 2 : 1>(target, first_row_, row, source.row_bytes);
    };
    gather(tile.main, main);
    if (has_extra) gather(tile.extra, params_.k_extra);
    if constexpr (Config::kFp8) {
      ptx::wait_for_copies();
      tile::widen_rows<kShare>(tile.main, first_row_);
      if (has_extra) tile::widen_rows<kShare>(tile.extra, first_row_);
      shared_.hand_over_stores(at_);
    } else {
      hand_over_copies(shared_.pipeline.full(at_));
    }
  }

  const DecodeParams& params_;
  Shared& shared_;
  int first_row_;
  typename Shared::Cursor at_;
};

template <class Config>
class WideConsumer {
 public:
  using Shared = typename Config::Shared;

  ATTENTILE_DEVICE WideConsumer(const DecodeParams& params, Shared& shared, int warp)
      : params_(params), shared_(shared), rows_(shared, warp) {}

  ATTENTILE_DEVICE void attend(const DecodeWork& work) {
    const bool has_rows = ptx::any_lane(rows_.first_row() < work.rows.size());
    if (has_rows) start(work);
    const int32_t end = ptx::shuffle(work.blocks.end, 0) * Config::kKeys;
    for (int32_t first = ptx::shuffle(work.blocks.begin, 0) * Config::kKeys; first < end;
         first += kWideKeys) {
      const LoadedKeys keys = shared_.keys[rows_.wait()];
      const bool takes_part = has_rows && ptx::any_lane(keys.live != 0);
      if (takes_part) weigh(work, first, keys);
      if (!params_.values_are_keys) {
        rows_.release();
        rows_.wait();
      }
      if (takes_part) rows_.add_values();
      rows_.release();
    }
    if (!has_rows) return;
    store(work, 0);
    store(work, 1);
  }

 private:
  using Element = typename Config::Element;

  ATTENTILE_DEVICE void start(const DecodeWork& work) {
    ATTENTILE_UNROLL
    for (int index = 0; index < kThreadRows; ++index) {
      const RowIndex at = params_.splitting.row(work, rows_.row(index));
      const auto part = [&](const RowSource& source) -> RowPart {
        if (source.row_bytes == 0) return {};
        return {source.row(work.sequence.q_slab, at.token, at.head), source.row_bytes / 2};
      };
      rows_.load_query(index, part(params_.q), part(params_.q_extra));
    }
    rows_.clear();
    k_scale_ = Config::kFp8 ? cache_scale(params_.k_scale, work.sequence.batch, work.k_head) : 1;
  }

  ATTENTILE_DEVICE void weigh(const DecodeWork& work, int32_t first, LoadedKeys keys) {
    WideScores scores;
    rows_.find_dots(scores, params_.k_extra.row_bytes > 0);
    if (ptx::any_lane(keys.is_plain != 0)) {
      scale_plain_scores(scores, params_, k_scale_);
    } else {
      DecodeScores<Element, kWideKeys>(params_, work, rows_.first_row(), first)
          .finish(scores, k_scale_, keys.live);
    }
    rows_.weigh(scores, params_.softmax_scale);
  }

  ATTENTILE_DEVICE void store(const DecodeWork& work, int index) {
    const DecodeResults& results = params_.results;
    const RowSums sums = row_sums(params_, rows_.softmax, index);
    const bool exists = rows_.row(index) < work.rows.size();
    const int columns = exists ? results.value_dim : 0;
    if (ptx::any_lane(work.part_row < 0)) {
      const RowIndex at = params_.splitting.row(work, rows_.row(index));
      const float scale = finish_output_row(results, work, at, sums, exists && rows_.leads());
      return rows_.store(output_row<Element>(results, work, at), columns, index, scale);
    }
    const int32_t part_row = work.part_row + (exists ? rows_.row(index) : 0);
    if (exists && rows_.leads()) results.part_sums[part_row] = sums;
    rows_.store_sums(part_values(results, part_row), columns, index);
  }

  const DecodeParams& params_;
  Shared& shared_;
  WideRows<Element, Config::kStages> rows_;
  float k_scale_ = 1;
};

template <class Config>
ATTENTILE_KERNEL(Config::kThreads)
void attention_wide(const ATTENTILE_GRID_CONSTANT DecodeParams params) {
  auto& shared = ptx::shared_storage<typename Config::Shared>();
  const int warp = tile::warp_index();
  if (ptx::thread_index() == 0) {
    shared.works.init(Config::kLoaders + kWideConsumers);
    shared.init(Config::kLoaders);
  }
  ptx::sync_block();
  if (warp == 0) return ShareWalk(params, shared.works).run();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (warp <= Config::kLoaders) {
    WideLoader<Config> loader(params, shared, warp - 1);
    return shared.works.for_each([&](const DecodeWork& work) { loader.load(work); });
  }
  if (warp == 1 + Config::kLoaders) shared.works.read_sequences(params);
  WideConsumer<Config> consumer(params, shared, warp - 1 - Config::kLoaders);
  shared.works.for_each([&](const DecodeWork& work) { consumer.attend(work); });
}

template <class Config>
Status launch_wide(ptx::Launch launch, const DecodeParams& params) {
  launch.threads = Config::kThreads;
  launch.shared_bytes = sizeof(typename Config::Shared);
  return ptx::launch<attention_wide<Config>>(launch, params);
}

}  // namespace attentile::gpu::portable
