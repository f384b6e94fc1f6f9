// Writes the images of Q, K and V in one launch, which is bound by memory. The first blocks take
// tiles of keys, and the rest tiles of queries. Both go backward, to begin with the keys that the
// tallies left in L2 and to end with the images that attention reads first.
// A block stages its tile before it waits for the channels' scales.
#include <cfloat>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/key_source.h"
#include "core/quantisation.h"
#include "gpu/fp8_quantise.h"
#include "gpu/fp8_rounding.h"
#include "gpu/fp8_tiles.h"
#include "gpu/fp8_value_image.h"
#include "portable/chunk.h"
#include "ptx/driver.h"
#include "ptx/early_copy.h"
#include "ptx/global.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/bytes.h"
#include "tile/registers.h"

namespace attentile::gpu {
namespace {

template <class Element, int kWidth>
struct Scratch {
  // A tile of queries, or a span of keys and a block of values.
  StagedRow<Element, kWidth> rows[kWidth > 128 ? 192 : 256];
  alignas(16) KeyTerms keys;
  uint32_t largest[kKeyGroups];
  uint32_t live_reach[2];  // how far live keys reach from the sequence's end, and from its start
};

// For Q and K, each thread takes the same chunk of channels from several rows.
template <class Element, int kWidth>
class ImageWriter {
 public:
  ATTENTILE_DEVICE ImageWriter(const QuantiseParams& params, const Work& work, ImageTile tile)
      : params_(params),
        images_(params.images),
        scratch_(ptx::shared_storage<Scratch<Element, kWidth>>()),
        work_(work),
        tile_(tile) {}

  ATTENTILE_DEVICE void write_queries() const {
    const int rows = images_.shape.rows;
    stage_rows(scratch_.rows, rows, params_.q, params_.head_dim, start(0), [&](int row) {
      const RowIndex at = params_.queries.schedule.tiling.rows.row(row);
      return SourceRow{at, at.token < tile_.tokens.size()};
    });
    std::byte* const image = images_.queries + tile_.slot * rows * kWidth;
    RowScale* const scales = images_.row_scales + tile_.slot * rows;
    const auto store = [&](int row, const ChannelBytes& bytes, RowScale scale) {
      store_bytes(image, rows, row, bytes);
      if (channel() == 0) scales[row] = scale;
    };
    if constexpr (kIsFp8) {
      copy_queries(store);
    } else {
      quantise_queries(store);
    }
  }

  ATTENTILE_DEVICE void write_keys_and_values() const {
    if (images_.live_keys != nullptr && tile_.tokens.begin == 0) write_live_keys();
    // E4M3 keys share their scale with the rest of their span.
    const bool spans = !kIsFp8 && !params_.int8_dots;
    const int skipped = spans ? tile_.tokens.begin % kSpanTokens : 0;
    const int scanned = spans ? kSpanTokens : images_.shape.keys;
    scratch_.keys.fill(params_.score, transposed(work_.sequence), tile_.tokens.begin - skipped);
    const float* const terms = scratch_.keys.terms;
    StagedRow<Element, kWidth>* const values = &scratch_.rows[kSpanTokens];
    stage_keys(scratch_.rows, scanned, params_.k, params_.head_dim, start(skipped), terms);
    stage_keys(values, images_.shape.keys, params_.v, params_.value_dim, start(0), terms + skipped);
    ptx::wait_for_previous_kernel();
    write_keys(skipped, scanned);
    ValueImageWriter<Element, kWidth>(params_, work_, tile_, values, terms + skipped)
        .write(thread_);
  }

 private:
  static constexpr int kLanes = kWidth / kChunkChannels;  // that share a row
  static constexpr bool kIsFp8 = std::is_same_v<Element, Fp8>;
  using Staged = Packed<Element, kChunkChannels>;

  ATTENTILE_DEVICE int channel() const { return thread_ % kLanes * kChunkChannels; }
  ATTENTILE_DEVICE int first_row() const { return thread_ / kLanes; }

  ATTENTILE_DEVICE TileStart start(int tokens_before) const {
    return {work_.sequence.q_slab, tile_.tokens.begin - tokens_before, work_.head};
  }

  ATTENTILE_DEVICE Staged staged(int row) const {
    return scratch_.rows[row].template read<kChunkChannels>(channel());
  }

  // The thread's. `rows` is a multiple of 32, so a warp stays together.
  template <class Visit>
  ATTENTILE_DEVICE void for_each_row(int rows, Visit visit) const {
    ATTENTILE_NO_UNROLL
    for (int row = first_row(); row < rows; row += kQuantiseThreads / kLanes) visit(row);
  }

  // Over the lanes that share a row.
  template <class Value, class Join>
  ATTENTILE_DEVICE static Value join_row(Value value, Join join) {
    ATTENTILE_UNROLL
    for (int lanes = 1; lanes < kLanes; lanes *= 2) {
      value = join(value, ptx::shuffle_xor(value, lanes));
    }
    return value;
  }

  ATTENTILE_DEVICE void store_bytes(std::byte* image, int rows, int row,
                                    const ChannelBytes& bytes) const {
    ptx::store_if(true, image + tile::place_in_tile(rows, row, channel()), bytes.at);
  }

  ATTENTILE_DEVICE ChannelScales channels() const {
    return images_.channels_of(work_.sequence.batch, work_.k_head);
  }

  ATTENTILE_DEVICE Channels k_means() const {
    return portable::load_chunk<float, kChunkChannels>(channels().k_means, channel());
  }

  ATTENTILE_DEVICE float step_of(uint32_t largest) const {
    return quantisation_step(ptx::float_of(largest),
                             params_.int8_dots ? kLargestInt8 : kLargestE4m3);
  }

  ATTENTILE_DEVICE static uint32_t largest_in_row(uint32_t largest) {
    return join_row(largest, [](uint32_t a, uint32_t b) { return greater(a, b); });
  }

  // Waits for the staged rows.
  ATTENTILE_DEVICE void start_steps() const {
    if (thread_ < kKeyGroups) scratch_.largest[thread_] = 0;
    wait_for_rows();
  }

  // Of the group that all of this thread's rows belong to. The whole block calls this.
  template <class ValuesOf>
  ATTENTILE_DEVICE float find_step(int rows, int group, ValuesOf values_of) const {
    uint32_t largest = 0;
    for_each_row(rows, [&](int row) { largest = largest_magnitude(values_of(row), largest); });
    largest = largest_in_row(largest);
    if (channel() == 0) ptx::atomic_max(&scratch_.largest[group], largest);
    ptx::sync_block();
    return step_of(scratch_.largest[group]);
  }

  // The attention kernel takes a positive factor, so a negative one's sign moves into Q.
  template <class Store>
  ATTENTILE_DEVICE void copy_queries(Store store) const {
    const float factor = query_factor(params_.score.scale) *
                         cache_scale(params_.q_scale, work_.sequence.batch, work_.k_head) *
                         cache_scale(params_.k_scale, work_.sequence.batch, work_.k_head);
    const uint32_t signs = factor < 0 ? 0x80808080U : 0;
    const RowScale scale{greater(ptx::abs(factor), 0x1p-100F), 0};
    wait_for_rows();
    for_each_row(images_.shape.rows, [&](int row) {
      ChannelBytes bytes = staged(row);
      ATTENTILE_UNROLL
      for (uint32_t& word : bytes.at) word ^= signs;
      store(row, bytes, scale);
    });
  }

  template <class Store>
  ATTENTILE_DEVICE void quantise_queries(Store store) const {
    const float factor = query_factor(params_.score.scale);
    const auto values_of = [&](int row) {
      const Staged query = staged(row);
      Channels values;
      ATTENTILE_UNROLL
      for (int i = 0; i < kChunkChannels; ++i) values.at[i] = scaled_query(query[i], factor);
      return values;
    };
    const int rows = images_.shape.rows;
    if (params_.needs_lse_shift) ptx::wait_for_previous_kernel();
    start_steps();
    const float span_step = params_.int8_dots ? 0 : find_step(rows, 0, values_of);
    for_each_row(rows, [&](int row) {
      const Channels values = values_of(row);
      const float step =
          params_.int8_dots ? step_of(largest_in_row(largest_magnitude(values))) : span_step;
      store(row, Divider(step).quantise(values, params_.int8_dots),
            {step, params_.needs_lse_shift ? lse_shift(values, step) : 0});
    });
  }

  // The terms are shrunk, so that no sum overflows and meets one of the other sign.
  ATTENTILE_DEVICE float lse_shift(const Channels& query, float step) const {
    constexpr float kShrink = 0x1p-20F;
    const Channels means = k_means();
    const float inverse = Divider(step).inverse();
    float sum = 0;
    ATTENTILE_UNROLL
    for (int i = 0; i < kChunkChannels; ++i) {
      sum = ptx::fma(clamped(query.at[i], -FLT_MAX, FLT_MAX) * inverse, means.at[i] * kShrink, sum);
    }
    sum = join_row(sum, [](float a, float b) { return a + b; });
    return clamped(sum * step * (kLn2 / kShrink), -FLT_MAX, FLT_MAX);
  }

  // Of the staged keys, `scanned` share scales with the tile's, which follow `skipped`.
  ATTENTILE_DEVICE void write_keys(int skipped, int scanned) const {
    const ImageShape& shape = images_.shape;
    std::byte* const image = images_.keys + tile_.slot * shape.key_stride();
    if constexpr (kIsFp8) {
      wait_for_rows();
      for_each_row(shape.keys, [&](int row) { store_bytes(image, shape.keys, row, staged(row)); });
    } else {
      const Channels means = k_means();
      const auto values_of = [&](int row) {
        const float share = scratch_.keys.is_live(row) ? -1 : 0;
        const Staged key = staged(row);
        Channels values;
        ATTENTILE_UNROLL
        for (int i = 0; i < kChunkChannels; ++i)
          values.at[i] = ptx::fma(means.at[i], share, key[i]);
        return values;
      };
      start_steps();
      const int group = params_.int8_dots ? key_group(first_row()) : 0;
      const Divider divider(find_step(scanned, group, values_of));
      for_each_row(shape.keys, [&](int row) {
        store_bytes(image, shape.keys, row,
                    divider.quantise(values_of(skipped + row), params_.int8_dots));
      });
    }
    if (tile::warp_index() == kQuantiseThreads / tile::kWarpThreads - 1)
      describe_keys(image, skipped);
  }

  ATTENTILE_DEVICE void describe_keys(std::byte* image, int skipped) const {
    const ImageShape& shape = images_.shape;
    auto* const terms = reinterpret_cast<float*>(image + shape.key_terms_offset());
    bool has_terms = false;
    for (int key = ptx::lane_index(); key < shape.keys; key += tile::kWarpThreads) {
      const float term = terms[tile::slot_order(key)] = scratch_.keys.terms[skipped + key];
      has_terms |= key < tile_.tokens.size() && term != 0;
    }
    has_terms = ptx::any_lane(has_terms);
    if (const int group = ptx::lane_index(); group < kKeyGroups) {
      const float step = kIsFp8 ? 1 : step_of(scratch_.largest[params_.int8_dots ? group : 0]);
      reinterpret_cast<KeyGroup*>(image + shape.key_groups_offset())[group] = {step, has_terms};
    }
  }

  ATTENTILE_DEVICE void write_live_keys() const {
    const Sequence sequence = transposed(work_.sequence);
    if (thread_ < 2) scratch_.live_reach[thread_] = 0;
    ptx::sync_block();
    Range live{sequence.keys, 0};
    for (int32_t key = thread_; key < sequence.keys; key += kQuantiseThreads) {
      if (key_term(params_.score, sequence, key) != -kInfinity)
        live = {lesser(live.begin, key), key + 1};
    }
    ptx::atomic_max(&scratch_.live_reach[0], sequence.keys - live.begin);
    ptx::atomic_max(&scratch_.live_reach[1], live.end);
    ptx::sync_block();
    if (thread_ == 0) {
      images_.live_keys_of(sequence.batch, work_.k_head) = {
          sequence.keys - static_cast<int32_t>(scratch_.live_reach[0]),
          static_cast<int32_t>(scratch_.live_reach[1])};
    }
  }

  const QuantiseParams& params_;
  const Images& images_;
  Scratch<Element, kWidth>& scratch_;
  const Work& work_;  // of keys, its sequence is transposed
  ImageTile tile_;
  uint32_t thread_ = fresh_thread_index();
};

// The bound leaves room for four blocks on a multiprocessor.
template <class Element, int kWidth>
ATTENTILE_KERNEL(4 * kQuantiseThreads)
void write_images(const ATTENTILE_GRID_CONSTANT QuantiseParams params) {
  using Writer = ImageWriter<Element, kWidth>;
  if constexpr (std::is_same_v<Element, Fp8>) {
    ptx::wait_for_previous_kernel();
  } else {
    ptx::trust_earlier_wait();
  }
  ptx::allow_next_kernel();
  if (ptx::block_index() < params.relays.count) params.relays.signals[ptx::block_index()] = 0;
  if (const int32_t block = ptx::block_index(); block < params.keys.blocks) {
    for_each_tile(params.keys, params.images.key_slots, params.keys.blocks - 1 - block,
                  [&](const Work& work, ImageTile tile) {
                    Writer(params, work, tile).write_keys_and_values();
                  });
    ptx::wait_for_previous_kernel();  // even without a tile, so that attention starts after it
  } else {
    for_each_tile(
        params.queries, params.images.query_slots, ptx::block_count() - 1 - block,
        [&](const Work& work, ImageTile tile) { Writer(params, work, tile).write_queries(); });
  }
}

}  // namespace

Status launch_images(ptx::Launch launch, const QuantiseParams& params) {
  launch.blocks = params.keys.blocks + params.queries.blocks;
  launch.threads = kQuantiseThreads;
  const auto write = [&](auto element, auto width) {
    launch.shared_bytes = sizeof(Scratch<decltype(element), decltype(width)::value>);
    return ptx::launch<write_images<decltype(element), decltype(width)::value>>(launch, params);
  };
  const int width = params.images.shape.width;
  if (params.dtype == ATTENTILE_DTYPE_BF16) return with_width<Bf16>(width, write);
  if (params.dtype == ATTENTILE_DTYPE_FP16) return with_width<Fp16>(width, write);
  return with_width<Fp8>(width, write);
}

}  // namespace attentile::gpu
