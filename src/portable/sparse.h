// The portable kernel of sparse and V4 attention: a work is 32 heads of one token. Four warps each
// find and load eight keys of every tile, and the rest are those of portable/wide_rows.h.
#pragma once

#include <bit>
#include <cstdint>

#include "core/token_slots.h"
#include "gpu/shape_types.h"
#include "gpu/sparse_params.h"
#include "gpu/sparse_rotation.h"
#include "portable/wide_rows.h"
#include "ptx/driver.h"
#include "tile/gather.h"

namespace attentile::gpu::portable {

// `Row::kShape` is a SparseShape.
template <class Row>
struct SparseConfig {
  using Element = ElementOf<Row::kShape.dtype>;
  static constexpr int kStages = 2;
  static constexpr int kLoaders = 4;
  static constexpr int kThreads = (kLoaders + kWideConsumers) * kWarpThreads;
  static_assert(Row::kShape.heads == kWideRows);

  struct Shared : WideRing<Element, kStages> {
    alignas(4) uint8_t live[kStages][kLoaders];  // a bit for each key
  };

  static constexpr Footprint footprint() { return {sizeof(Shared)}; }
};

// Calls visit(work, slots) on each of the block's works.
template <class Visit>
ATTENTILE_DEVICE void for_each_list(const SegmentParams& params, Visit visit) {
  for (int32_t index = ptx::block_index(); index < params.tiling.works;
       index += ptx::block_count()) {
    const SparseWork work = params.work(index);
    visit(work, TokenSlots(params.segments, work.token));
  }
}

template <class Config>
class SparseLoader {
 public:
  using Shared = typename Config::Shared;

  ATTENTILE_DEVICE SparseLoader(const SegmentParams& params, Shared& shared, int loader)
      : params_(params), shared_(shared), loader_(loader) {}

  ATTENTILE_DEVICE void run() {
    if (ptx::block_index() == 0) {
      errors_ = params_.segments.query_errors(ptx::thread_index(), Config::kLoaders * kWarpThreads);
    }
    for_each_list(params_, [&](const SparseWork& work, const TokenSlots& slots) {
      errors_ |= slots.errors();
      const int32_t stride = params_.tiling.splits.value() * kWideKeys;
      int32_t first = work.split * kWideKeys;
      for (Key ahead = find(slots, first); first < slots.entries(); first += stride) {
        const Key key = ahead;
        ahead = find(slots, first + stride);
        load(key);
      }
    });
    if (errors_ != 0 && params_.error_flag != nullptr) ptx::atomic_or(params_.error_flag, errors_);
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kShare = kWideKeys / Config::kLoaders;

  struct Key {
    uintptr_t address;  // 0: there is none
    uint32_t bytes_to_scales;
  };

  // Each quad's.
  ATTENTILE_DEVICE Key find(const TokenSlots& slots, int32_t first) {
    const int32_t entry = first + loader_ * kShare + ptx::lane_index() / 4;
    const int32_t slot =
        entry < slots.entries() ? slots.own_slot(entry, errors_) : TokenSlots::kNone;
    if (slot == TokenSlots::kNone) return {};
    const KeyList& list = params_.segments[slots.segment_of(entry)].list;
    return {list.key_address(slot), list.bytes_to_scales(slot)};
  }

  ATTENTILE_DEVICE void load(Key key) {
    const uintptr_t by_lane = ptx::shuffle(key.address, ptx::lane_index() % kShare * 4);
    const auto live = static_cast<uint8_t>(ptx::ballot(by_lane != 0));
    if (params_.key_format == ATTENTILE_KEYS_PLAIN) {
      auto& tile = take_tile(live);
      const auto gather = [&](auto& target, int skipped_bytes) {
        const auto* row = std::bit_cast<const void*>(by_lane != 0 ? by_lane + skipped_bytes : 0);
        tile::gather_rows<kShare>(target, loader_ * kShare, row, sizeof(target) / kWideKeys);
      };
      gather(tile.main, 0);
      if (params_.has_rope) gather(tile.extra, 2 * kLatentChannels);
      hand_over_copies(shared_.pipeline.full(at_));
    } else {
      if (params_.key_format == ATTENTILE_KEYS_656_BYTES) {
        dequantise<false>(key, live);
      } else {
        dequantise<true>(key, live);
      }
      shared_.hand_over_stores(at_);
    }
    at_.advance();
  }

  ATTENTILE_DEVICE auto& take_tile(uint8_t live) {
    shared_.pipeline.wait_empty(at_);
    if (ptx::lane_index() == 0) shared_.live[at_.stage()][loader_] = live;
    return shared_.tiles[at_.stage()];
  }

  // A quad takes a key, 64 codes at a time. Its loads are in flight while the tile is still in use.
  template <bool kV4>
  ATTENTILE_DEVICE void dequantise(Key key, uint8_t live) {
    constexpr int kPanels = (kV4 ? V4Format::kCodedChannels : kLatentChannels) / 64;
    constexpr int kRopeAt = kV4 ? V4Format::kRopeAt : SparseFormat::kRopeAt;
    const bool exists = key.address != 0;
    const uintptr_t own = key.address + sizeof(tile::Chunk) * tile::lane_in_quad();
    tile::Chunk codes[kPanels];
    tile::Chunk rope[2];
    uint32_t scales[4]{};
    ATTENTILE_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::load_if(exists, codes[panel].words, own + 64 * panel);
    }
    ptx::load_if(exists, rope[0].words, own + kRopeAt);
    ptx::load_if(exists, rope[1].words, own + kRopeAt + 64);
    if constexpr (kV4) {
      scales[0] = ptx::load_or(0U, exists, key.address + key.bytes_to_scales);
      scales[1] = ptx::load_or(0U, exists, key.address + key.bytes_to_scales + 4);
    } else {
      ptx::load_if(exists, scales, key.address + SparseFormat::kScalesAt);
    }

    auto& tile = take_tile(live);
    const int row = loader_ * kShare + ptx::lane_index() / 4;
    ATTENTILE_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const float scale = kV4 ? from_ue8m0(static_cast<uint8_t>(scales[panel / 4] >> panel % 4 * 8))
                              : ptx::float_of(scales[panel / 2]);
      ATTENTILE_UNROLL
      for (int half = 0; half < 2; ++half) {
        *tile.main.chunk(row, 8 * panel + 2 * tile::lane_in_quad() + half) =
            scaled(&codes[panel].words[2 * half], scale);
      }
    }
    auto& rotated = kV4 ? tile.main.template columns<kRopeChannels>(64 * kPanels % kLatentChannels)
                        : tile.extra;
    *rotated.chunk(row, tile::lane_in_quad()) = rope[0];
    *rotated.chunk(row, tile::lane_in_quad() + 4) = rope[1];
  }

  ATTENTILE_DEVICE static tile::Chunk scaled(const uint32_t* eight_codes, float scale) {
    tile::Chunk result;
    ATTENTILE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = ptx::widen_fp8(static_cast<uint16_t>(eight_codes[i / 2] >> i % 2 * 16));
      const auto value = [&](int shift) {
        return ptx::to_float(Fp16{static_cast<uint16_t>(pair >> shift)}) * scale;
      };
      result.words[i] = ptx::pack<Element>(value(0), value(16));
    }
    return result;
  }

  const SegmentParams& params_;
  Shared& shared_;
  int loader_;
  uint32_t errors_ = 0;
  typename Shared::Cursor at_;
};

template <class Config>
class SparseConsumer {
 public:
  using Shared = typename Config::Shared;

  ATTENTILE_DEVICE SparseConsumer(const SegmentParams& params, Shared& shared, int warp)
      : params_(params), shared_(shared), rows_(shared, warp) {}

  ATTENTILE_DEVICE void attend(const SparseWork& work, const TokenSlots& slots) {
    const bool has_rows = rows_.first_row() < work.heads.size();
    start(work);
    const int32_t stride = params_.tiling.splits.value() * kWideKeys;
    for (int32_t first = work.split * kWideKeys; first < slots.entries(); first += stride) {
      const auto live = reinterpret_cast<const uint32_t&>(shared_.live[rows_.wait()]);
      if (ptx::any_lane(has_rows && live != 0)) add_keys(live);
      rows_.release();
    }
    const bool has_rotated = rows_.first_channel() + kWideQuarter == kLatentChannels;
    if (has_rotated && params_.rotation.turns(slots.position())) turn_back(slots.position());
    store(work, 0);
    store(work, 1);
  }

 private:
  using Element = typename Config::Element;

  ATTENTILE_DEVICE void start(const SparseWork& work) {
    ATTENTILE_UNROLL
    for (int index = 0; index < kThreadRows; ++index) {
      const int32_t head = lesser(work.heads.begin + rows_.row(index), work.heads.end - 1);
      const Element* query = work.token.in<Element>(params_.q, head);
      rows_.load_query(index, {query, kLatentChannels},
                       {query + kLatentChannels, params_.has_rope ? kRopeChannels : 0});
      largest_[index] = -kInfinity;
    }
    rows_.clear();
  }

  ATTENTILE_DEVICE void add_keys(uint32_t live) {
    WideScores scores;
    rows_.find_dots(scores, params_.has_rope);
    const uint32_t own = live >> tile::first_column();
    scores.for_each([&](float& score, int index, int slot) {
      if ((own >> tile::slot_offset(slot) & 1U) == 0) score = -kInfinity;
      largest_[index] = ptx::max(largest_[index], score);
    });
    rows_.weigh(scores, params_.scale);
    rows_.add_values();
  }

  // The rotation is linear, so each part of a split takes its own.
  ATTENTILE_DEVICE void turn_back(int32_t position) {
    OutputRotation::Angle angles[OutputRotation::kPairs / 4];
    load_angles<Element>(params_.rotation, position, tile::lane_in_quad(), 4, angles);
    auto& rotated = rows_.output.template columns<kRopeChannels>(kWideQuarter - kRopeChannels);
    ATTENTILE_UNROLL
    for (int i = 0; i < kThreadRows * OutputRotation::kPairs / 4; ++i) {
      float& even = rotated.at(i % 2, i / 2 * 2);
      float& odd = rotated.at(i % 2, i / 2 * 2 + 1);
      const float first = even;
      even = angles[i / 2].even(first, odd);
      odd = angles[i / 2].odd(odd, first);
    }
  }

  ATTENTILE_DEVICE void store(const SparseWork& work, int index) {
    const bool exists = rows_.row(index) < work.heads.size();
    const int32_t head = work.heads.begin + (exists ? rows_.row(index) : 0);
    const int columns = exists ? kLatentChannels : 0;
    const float to_logit = params_.scale.to_logit;
    const KeySums sums{tile::rounded_product(rows_.softmax.reference(index), to_logit),
                       rows_.softmax.sum(index), tile::quad_max(largest_[index]) * to_logit};
    if (params_.tiling.is_split()) {
      const int64_t row = params_.tiling.part_row(work.part, head);
      if (exists && rows_.leads()) params_.part_sums[row] = sums;
      return rows_.store_sums(params_.part_values + row * kLatentChannels, columns, index);
    }
    const SparseResults& results = params_.results;
    const float scale =
        results.finish<tile::FastMath>(work.token, head, sums, exists && rows_.leads());
    rows_.store(results.output<Element>(work.token, head), columns, index, scale);
  }

  const SegmentParams& params_;
  Shared& shared_;
  WideRows<Element, Config::kStages> rows_;
  float largest_[kThreadRows]{};
};

template <class Config>
ATTENTILE_KERNEL(Config::kThreads)
void sparse_attention(const ATTENTILE_GRID_CONSTANT SegmentParams params) {
  auto& shared = ptx::shared_storage<typename Config::Shared>();
  const int warp = tile::warp_index();
  if (ptx::thread_index() == 0) shared.init(Config::kLoaders);
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (warp < Config::kLoaders) return SparseLoader<Config>(params, shared, warp).run();
  SparseConsumer<Config> consumer(params, shared, warp - Config::kLoaders);
  for_each_list(params, [&](const SparseWork& work, const TokenSlots& slots) {
    consumer.attend(work, slots);
  });
}

template <class Config>
Status launch_sparse(ptx::Launch launch, const SegmentParams& params) {
  launch.threads = Config::kThreads;
  launch.shared_bytes = sizeof(typename Config::Shared);
  return ptx::launch<sparse_attention<Config>>(launch, params);
}

}  // namespace attentile::gpu::portable
