// The weights of NSA's compressed entries, summed over a GQA group. A block takes 256 entries of
// one key head, and a tile of tokens.
//
// Roles. Each of four warpgroups holds 64 entries in registers. All warps load the queries, a stage
// of 8 tokens by 16 heads ahead. Those are a product's columns, in such an order that each thread
// gets all 16 heads of one token, and sums them without a shuffle.
//
// Bound. The exponentials and the products, which take equally long at head size 128. In decoding,
// memory.
#pragma once

#include <cstdint>

#include "gpu/device.h"
#include "gpu/nsa_params.h"
#include "gpu/weights.h"
#include "ptx/async_copy.h"
#include "ptx/driver.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/gather.h"
#include "tile/load.h"
#include "tile/product.h"
#include "tile/softmax.h"
#include "tile/warp_product.h"

namespace attentile::gpu {

template <class Shape>
struct WeigherShared {
  static constexpr int kTokens = 8;
  static constexpr int kHeads = 16;

  tile::SharedTile<typename Shape::Element, 64, Shape::kHeadDim> queries[2][kTokens / 4];
  // To the exponents. A fifth more keeps a quad's four tokens in different banks.
  tile::FourSlots offsets[2][kTokens][kHeads / 4 + 1];
  float lses[2][kTokens][kHeads];
  uint8_t has_huge_lse[2][kTokens / 4][8];  // for each warp that loads
};

template <class Shape>
class Weigher {
 public:
  ATTENTILE_DEVICE explicit Weigher(const SelectParams& params)
      : params_(params), shared_(ptx::shared_storage<Shared>()), warp_(tile::warp_index()) {
    // Neighbouring blocks read the same queries. Late tiles see the most entries, and come first.
    const int32_t entry_tiles = ceil_div(params.row_floats, kWeighedEntries);
    const int32_t unit = ptx::block_index() / entry_tiles;
    first_entry_ = ptx::block_index() % entry_tiles * kWeighedEntries;
    k_head_ = unit % params.k_heads;
    tile_ = params.round_tiles - 1 - unit / params.k_heads;
    const TileSlots::Tile tile = params.tiles.tile(params.first_tile + tile_);
    sequence_ = params.sequences[tile.batch];
    tokens_ = {tile.first_token,
               lesser(tile.first_token + params.tiles.tile_tokens(), sequence_.queries)};
    seen_ = tokens_.empty() ? 0 : params.sequences.keys_end(sequence_, tokens_.end - 1);
  }

  ATTENTILE_DEVICE void run() {
    if (!ptx::any_lane(first_entry_ < seen_)) return;
    float lse = request_queries(0, tokens_.begin, 0);
    load_entries();
    int stage = 0;
    for (int32_t token = tokens_.begin; ptx::any_lane(token < tokens_.end); token += kTokens) {
      float totals[kTokens / 4][tile::kThreadRows]{};
      for (int32_t head = 0; head < params_.group; head += kHeads, stage ^= 1) {
        hand_over(stage, lse);
        const bool has_more_heads = head + kHeads < params_.group;
        lse = request_queries(stage ^ 1, has_more_heads ? token : token + kTokens,
                              has_more_heads ? head + kHeads : 0);
        ATTENTILE_UNROLL
        for (int half = 0; half < kTokens / 4; ++half) {
          if (ptx::any_lane(own_entries() < seen_ && token + 4 * half < tokens_.end)) {
            add_weights(stage, half, totals[half]);
          }
        }
      }
      store(token, totals);
    }
    ptx::wait_for_copies();
  }

 private:
  using Shared = WeigherShared<Shape>;
  static constexpr int kTokens = Shared::kTokens;
  static constexpr int kHeads = Shared::kHeads;

  ATTENTILE_DEVICE int32_t own_entries() const {
    return first_entry_ + warp_ / 4 * tile::kWarpgroupRows;
  }

  // A warp loads eight columns: two heads of four tokens. Its first eight lanes have one each.
  ATTENTILE_DEVICE int loaded_token() const { return warp_ / 8 * 4 + ptx::lane_index() % 8 / 2; }
  ATTENTILE_DEVICE int loaded_head() const { return warp_ % 8 * 2 + ptx::lane_index() % 2; }

  // Returns the LSE of the lane's column.
  ATTENTILE_DEVICE float request_queries(int stage, int32_t first_token, int32_t first_head) {
    const int32_t token = first_token + loaded_token();
    const int32_t head = k_head_ * params_.group + first_head + loaded_head();
    const bool exists = token < tokens_.end && first_head + loaded_head() < params_.group;
    tile::gather_rows<8>(shared_.queries[stage][warp_ / 8], warp_ % 8 * 8,
                         exists ? params_.q.row(sequence_.q_slab, token, head) : nullptr,
                         2 * params_.q.columns);
    const int64_t offset = offset_of(params_.lse.strides, sequence_.q_slab, token, head);
    return ptx::load_or(kInfinity, exists,
                        reinterpret_cast<uintptr_t>(params_.lse.data) + sizeof(float) * offset);
  }

  ATTENTILE_DEVICE void hand_over(int stage, float lse) {
    if (lse == -kInfinity) lse = kInfinity;
    const bool has_huge_lse = ptx::any_lane(is_huge(lse));
    if (ptx::lane_index() < 8) {
      shared_.offsets[stage][loaded_token()][loaded_head() / 4].at[loaded_head() % 4] =
          exponent_offset(lse);
      shared_.lses[stage][loaded_token()][loaded_head()] = lse;
    }
    if (ptx::lane_index() == 0) {
      shared_.has_huge_lse[stage][warp_ / 8][warp_ % 8] = static_cast<uint8_t>(has_huge_lse);
    }
    ptx::wait_for_copies();
    if constexpr (Shape::kHopper) ptx::fence_async_proxy();
    ptx::sync_block();
  }

  ATTENTILE_DEVICE tile::LoadedRow<Shape::kHeadDim> request_entry(int row) {
    const PageTable& pages = params_.sequences.pages;
    const int32_t entry = own_entries() + tile::thread_row(row);
    const KeyPlace place = entry < seen_ ? pages.locate(sequence_.k_slab, entry) : KeyPlace{};
    is_live_[row] = entry < seen_ && pages.holds(place);
    if (entry < seen_ && !is_live_[row] && params_.error_flag != nullptr) {
      ptx::atomic_or(params_.error_flag, ATTENTILE_BAD_PAGE_TABLE);
    }
    return {params_.k.row(place.slab, place.token, k_head_), is_live_[row] ? params_.k.columns : 0};
  }

  ATTENTILE_DEVICE void load_entries() {
    auto upper = request_entry(0);
    auto lower = request_entry(1);
    upper.place(entries_, 0);
    lower.place(entries_, 1);
  }

  ATTENTILE_DEVICE void add_weights(int stage, int half, float (&totals)[tile::kThreadRows]) {
    tile::FourSlots offsets[kHeads / 4];
    ATTENTILE_UNROLL
    for (int four = 0; four < kHeads / 4; ++four) {
      offsets[four] = shared_.offsets[stage][4 * half + tile::lane_in_quad()][four];
    }
    const bool has_huge_lse = shared_.has_huge_lse[stage][half][ptx::lane_index() % 8] != 0;
    tile::Accumulator<4 * kHeads> scores;
    if constexpr (Shape::kHopper) {
      ptx::wgmma_fence();
      tile::start_a_bt(scores, entries_,
                       shared_.queries[0][0].operand().in_stage(2 * stage + half));
      tile::finish<0>(scores);
    } else {
      scores.clear();
      tile::warp_a_bt<false>(scores, entries_, shared_.queries[stage][half], 0);
    }
    if (ptx::any_lane(has_huge_lse)) {
      const float* lses = shared_.lses[stage][4 * half + tile::lane_in_quad()];
      return scores.for_each([&](float& score, int row, int head) {
        totals[row] += weight_of(tile::rounded_product(score, params_.scale), lses[head]);
      });
    }
    scores.for_each([&](float& score, int row, int head) {
      const float offset = offsets[head / 4].at[head % 4];
      totals[row] += ptx::exp2(ptx::fma(score, params_.scale * kLog2E, offset));
    });
  }

  ATTENTILE_DEVICE void store(int32_t first_token,
                              const float (&totals)[kTokens / 4][tile::kThreadRows]) const {
    ATTENTILE_UNROLL
    for (int half = 0; half < kTokens / 4; ++half) {
      const int32_t token = first_token + 4 * half + tile::lane_in_quad();
      float* const weights = params_.weights_of(k_head_, tile_, token - tokens_.begin);
      ATTENTILE_UNROLL
      for (int row = 0; row < tile::kThreadRows; ++row) {
        const int32_t entry = own_entries() + tile::thread_row(row);
        ptx::store_if(token < tokens_.end && entry < seen_, weights + entry,
                      is_live_[row] ? totals[half][row] : 0.0F);
      }
    }
  }

  const SelectParams& params_;
  Shared& shared_;
  int warp_;
  int32_t first_entry_;
  int32_t k_head_;
  int32_t tile_;
  Sequence sequence_;
  Range tokens_;
  int32_t seen_;  // by the last token
  bool is_live_[tile::kThreadRows];
  tile::Operand<typename Shape::Element, Shape::kHeadDim> entries_;
};

inline constexpr int kWeighingThreads =
    kWeighedEntries / tile::kWarpgroupRows * tile::kWarpgroupThreads;

template <class Shape>
ATTENTILE_KERNEL(kWeighingThreads)
void weigh_entries(const ATTENTILE_GRID_CONSTANT SelectParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  Weigher<Shape>(params).run();
}

template <bool kHopper>
Status launch_weigher_on(ptx::Launch launch, NsaVariant variant, const SelectParams& params) {
  return variant.dispatch<kHopper>([&]<class Shape>(Shape) {
    static_assert(sizeof(WeigherShared<Shape>) <= kLeastSharedBytes);
    launch.threads = kWeighingThreads;
    launch.shared_bytes = sizeof(WeigherShared<Shape>);
    return ptx::launch<weigh_entries<Shape>>(launch, params);
  });
}

}  // namespace attentile::gpu
