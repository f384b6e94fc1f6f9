// Attention of 32 rows over keys of up to 576 channels, for the wide, sparse and two-segment
// kernels.
//
// Roles. Loader warps fill a ring of tiles of 32 keys. Of the eight consumer warps, four share each
// 16 rows. Each holds a quarter of the channels of Q and of the output. They add up their quarters
// of q·k in shared memory, and then all run the same softmax.
//
// Barriers. A tile is full once every loader has handed it over. Named barriers 1 and 2 are those
// of the two sets of four.
#pragma once

#include <cstdint>

#include "core/cache_formats.h"
#include "gpu/decode_keys.h"
#include "portable/products.h"
#include "ptx/gather.h"
#include "tile/load.h"
#include "tile/pipeline.h"
#include "tile/softmax.h"
#include "tile/store.h"

namespace attentile::gpu::portable {

inline constexpr int kWideRows = 32;
inline constexpr int kWideKeys = 32;
inline constexpr int kWideQuarter = kLatentChannels / 4;
inline constexpr int kWideConsumers = 8;

using WideScores = tile::Accumulator<kWideKeys>;

template <class Element, int kStages>
struct WideRing {
  struct Keys {
    tile::SharedTile<Element, kWideKeys, kLatentChannels> main;
    tile::SharedTile<Element, kWideKeys, kRopeChannels> extra;
  };
  using Cursor = tile::Cursor<kStages>;

  Keys tiles[kStages];
  tile::FourSlots dots[kWideConsumers][kWideKeys / 8][kWarpThreads];
  tile::Pipeline<kStages> pipeline;

  ATTENTILE_DEVICE void init(int loaders) {
    pipeline.init(kWideConsumers, loaders * kLoaderArrivals);
  }

  // For a loader whose part of the tile is there already, and not on its way.
  ATTENTILE_DEVICE void hand_over_stores(Cursor at) {
    ptx::mbarrier_arrive(pipeline.full(at));
    if (ptx::lane_index() == 0) ptx::mbarrier_arrive(pipeline.full(at));
  }
};

// Some of a row's channels; none if `columns` is 0.
struct RowPart {
  const void* data;
  int32_t columns;
};

template <class Element, int kStages>
class WideRows {
 public:
  using Ring = WideRing<Element, kStages>;

  // `warp` counts among the consumers.
  ATTENTILE_DEVICE WideRows(Ring& ring, int warp) : ring_(ring), warp_(warp) {}

  ATTENTILE_DEVICE int first_row() const { return warp_ / 4 * kWarpRows; }
  ATTENTILE_DEVICE int row(int index) const { return first_row() + row_in_warp(index); }
  ATTENTILE_DEVICE int first_channel() const { return warp_ % 4 * kWideQuarter; }
  ATTENTILE_DEVICE bool leads() const { return warp_ % 4 == 0 && tile::lane_in_quad() == 0; }

  ATTENTILE_DEVICE void load_query(int index, RowPart main, RowPart extra) {
    tile::LoadedRow<kWideQuarter>(static_cast<const Element*>(main.data) + own_start(main.columns),
                                  own_columns(main.columns))
        .place(queries_, index);
    ATTENTILE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int column = 16 * (warp_ % 4) + 8 * half + tile::first_column();
      extra_queries_[0][2 * half + index] = ptx::load_or(
          0U, column < extra.columns, reinterpret_cast<uintptr_t>(extra.data) + 2 * column);
    }
  }

  ATTENTILE_DEVICE void clear() {
    softmax.clear();
    output.clear();
  }

  // Gives the tile's stage.
  ATTENTILE_DEVICE uint32_t wait() const {
    ring_.pipeline.wait_full(at_);
    return at_.stage();
  }

  ATTENTILE_DEVICE void release() {
    ring_.pipeline.release(at_);
    at_.advance();
  }

  // All four warps of the rows call this.
  ATTENTILE_DEVICE void find_dots(WideScores& scores, bool has_extra) {
    auto& keys = ring_.tiles[at_.stage()];
    const int lane = ptx::lane_index();
    scores.clear();
    tile::warp_a_bt<false>(scores, queries_, own_channels(), 0);
    if (has_extra)
      add_step_a_bt<Element>(alone(scores), extra_queries_, keys.extra, 0, warp_ % 4, lane);
    sync_rows();
    ATTENTILE_UNROLL
    for (int four = 0; four < kWideKeys / 8; ++four) {
      const float* sums = &scores.sums[4 * four];
      ring_.dots[warp_][four][lane] = {{sums[0], sums[1], sums[2], sums[3]}};
    }
    sync_rows();
    // Added in pairs, the four warps' sums have the same bits.
    ATTENTILE_UNROLL
    for (int four = 0; four < kWideKeys / 8; ++four) {
      const auto of = [&](int distance) { return ring_.dots[warp_ ^ distance][four][lane]; };
      const tile::FourSlots others[] = {of(1), of(2), of(3)};
      ATTENTILE_UNROLL
      for (int i = 0; i < 4; ++i) {
        float& sum = scores.sums[4 * four + i];
        sum = (sum + others[0].at[i]) + (others[1].at[i] + others[2].at[i]);
      }
    }
  }

  ATTENTILE_DEVICE void weigh(WideScores& scores, const SoftmaxScale& scale) {
    softmax.update(scores, scale);
    if (softmax.owes_rescale()) softmax.rescale(output);
    softmax.exponentiate(scores, scale);
    weights_.round_from(scores);
  }

  ATTENTILE_DEVICE void add_values() { tile::warp_a_b<false>(output, weights_, own_channels(), 0); }

  // Each takes the start of a whole row of `columns`.
  ATTENTILE_DEVICE void store(Element* target, int columns, int index, float scale) {
    tile::store_row(target + own_start(columns), own_columns(columns), output, index, scale);
  }

  ATTENTILE_DEVICE void store_sums(float* target, int columns, int index) {
    tile::store_sums(target + own_start(columns), own_columns(columns), output, index);
  }

  tile::OnlineSoftmax softmax;
  tile::Accumulator<kWideQuarter> output;

 private:
  ATTENTILE_DEVICE int own_columns(int columns) const {
    return greater(columns - first_channel(), 0);
  }
  ATTENTILE_DEVICE int own_start(int columns) const { return lesser(first_channel(), columns); }

  ATTENTILE_DEVICE auto& own_channels() const {
    return ring_.tiles[at_.stage()].main.template columns<kWideQuarter>(first_channel());
  }

  ATTENTILE_DEVICE void sync_rows() const {
    ptx::named_barrier_sync(1 + warp_ / 4, 4 * kWarpThreads);
  }

  Ring& ring_;
  int warp_;
  typename Ring::Cursor at_;
  tile::Operand<Element, kWideQuarter> queries_;
  uint32_t extra_queries_[1][4];
  tile::Operand<Element, kWideKeys> weights_;
};

}  // namespace attentile::gpu::portable
