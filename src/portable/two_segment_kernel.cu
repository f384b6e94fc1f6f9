// Portable two-segment attention: a block takes 32 rows and every splits-th tile of their keys.
// Four warps load K and V in turn, and the rest are those of portable/wide_rows.h.
#include <cstdint>

#include "gpu/decode_results.h"
#include "portable/two_segment_params.h"
#include "portable/wide_rows.h"
#include "ptx/driver.h"
#include "tile/gather.h"

namespace attentile::gpu::portable {
namespace {

constexpr int kStages = 2;
constexpr int kLoaders = 4;
constexpr int kThreads = (kLoaders + kWideConsumers) * kWarpThreads;
static_assert(kSegmentRows == kWideRows);

template <class Element>
using Ring = WideRing<Element, kStages>;

struct SegmentWork {
  ATTENTILE_DEVICE explicit SegmentWork(const TwoSegmentParams& params)
      : split(params.splits.remainder(ptx::block_index())),
        stride(params.splits.value() * kWideKeys) {
    const int32_t tile = params.splits.quotient(ptx::block_index());
    batch = params.row_tiles.quotient(tile);
    rows.begin = params.row_tiles.remainder(tile) * kWideRows;
    rows.end = lesser(rows.begin + kWideRows, params.rows.count());
    keys = {split * kWideKeys, params.rows.keys_end(rows.end - 1)};
  }

  int32_t split;
  int32_t stride;
  int32_t batch;
  Range rows;
  Range keys;
};

// A lane takes a key, so that each of a warp's loads is a run of one channel.
template <class Element, class Tile>
ATTENTILE_DEVICE void transpose_values(const TwoSegmentParams& params, const SegmentWork& work,
                                       int32_t first, int loader, Tile& target) {
  const Strides& strides = params.v.strides;
  const int lane = ptx::lane_index();
  const bool exists = first + lane < work.keys.end;
  const auto* own = static_cast<const uint16_t*>(params.v.data) + work.batch * strides.batch +
                    lesser(first + lane, work.keys.end - 1);
  for (int first_chunk = 2 * loader; 8 * first_chunk < params.head_dim;
       first_chunk += 2 * kLoaders) {
    tile::Chunk chunks[2]{};
    ATTENTILE_UNROLL
    for (int i = 0; i < 16; ++i) {
      const uint32_t value = own[(8 * first_chunk + i) * strides.head];
      chunks[i / 8].words[i / 2 % 4] |= (exists ? value : 0) << i % 2 * 16;
    }
    *target.chunk(lane, first_chunk) = chunks[0];
    *target.chunk(lane, first_chunk + 1) = chunks[1];
  }
}

template <class Element>
ATTENTILE_DEVICE void load(const TwoSegmentParams& params, const SegmentWork& work, int loader) {
  constexpr int kShare = kWideKeys / kLoaders;
  auto& ring = ptx::shared_storage<Ring<Element>>();
  typename Ring<Element>::Cursor at;
  for (int32_t first = work.keys.begin; first < work.keys.end; first += work.stride) {
    ATTENTILE_NO_UNROLL
    for (int part = 0; part < 2; ++part, at.advance()) {
      ring.pipeline.wait_empty(at);
      auto& target = ring.tiles[at.stage()].main;
      if (part == 1 && params.transposes_v) {
        transpose_values<Element>(params, work, first, loader, target);
        ring.hand_over_stores(at);
        continue;
      }
      const RowInput source{part == 0 ? params.k : params.v, params.head_dim};
      const int32_t key = first + loader * kShare + ptx::lane_index() % kShare;
      tile::gather_rows<kShare>(target, loader * kShare,
                                key < work.keys.end ? source.row(work.batch, key, 0) : nullptr,
                                2 * source.columns);
      hand_over_copies(ring.pipeline.full(at));
    }
  }
}

template <class Element>
ATTENTILE_DEVICE void attend(const TwoSegmentParams& params, const SegmentWork& work, int warp) {
  constexpr SoftmaxScale kScale = SoftmaxScale::of(1);
  const TwoSegmentRows& all = params.rows;
  WideRows<Element, kStages> rows(ptx::shared_storage<Ring<Element>>(), warp);
  int32_t own[kThreadRows];
  float biases[kThreadRows];
  ATTENTILE_UNROLL
  for (int index = 0; index < kThreadRows; ++index) {
    own[index] = lesser(work.rows.begin + rows.row(index), work.rows.end - 1);
    biases[index] = all.window_bias(work.batch, own[index]);
    rows.load_query(index, {all.query<Element>(work.batch, own[index]), params.head_dim}, {});
  }
  rows.clear();
  for (int32_t first = work.keys.begin; first < work.keys.end; first += work.stride) {
    WideScores scores;
    rows.wait();
    rows.find_dots(scores, false);
    rows.release();
    const int32_t ends[] = {all.keys_end(own[0]), all.keys_end(own[1])};
    const int32_t first_key = first + tile::first_column();
    scores.for_each([&](float& score, int index, int slot) {
      const int32_t key = first_key + tile::slot_offset(slot);
      score = ptx::fma(score, params.scale, key >= all.window_begin() ? biases[index] : 0.0F);
      if (key >= ends[index]) score = -kInfinity;
    });
    rows.weigh(scores, kScale);
    rows.wait();
    rows.add_values();
    rows.release();
  }

  ATTENTILE_UNROLL
  for (int index = 0; index < kThreadRows; ++index) {
    const bool exists = rows.row(index) < work.rows.size();
    const int columns = exists ? params.head_dim : 0;
    const RowSums sums{rows.softmax.reference(index), rows.softmax.sum(index)};
    if (params.splits.value() > 1) {
      const int64_t row = params.part_row(work.batch, own[index], work.split);
      if (exists && rows.leads()) params.part_sums[row] = sums;
      rows.store_sums(params.part_values + row * params.head_dim, columns, index);
    } else {
      const float scale = all.finish<tile::FastMath>(work.batch, own[index], sums.reference,
                                                     sums.sum, exists && rows.leads());
      rows.store(all.output<Element>(work.batch, own[index]), columns, index, scale);
    }
  }
}

template <class Element>
ATTENTILE_KERNEL(kThreads)
void two_segment_attention(const ATTENTILE_GRID_CONSTANT TwoSegmentParams params) {
  const int warp = tile::warp_index();
  if (ptx::thread_index() == 0) ptx::shared_storage<Ring<Element>>().init(kLoaders);
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const SegmentWork work(params);
  if (warp < kLoaders) return load<Element>(params, work, warp);
  attend<Element>(params, work, warp - kLoaders);
}

// A block takes a row, with four channels to a thread.
template <class Element>
ATTENTILE_KERNEL(kMaxTwoSegmentDim / 4)
void merge_segment_parts(const ATTENTILE_GRID_CONSTANT TwoSegmentParams params) {
  constexpr int kInFlight = 8;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int32_t batch = ptx::block_index() / params.rows.count();
  const int32_t row = ptx::block_index() % params.rows.count();
  const int column = 4 * ptx::thread_index();
  PartSums all;
  for (int32_t first = 0; first < params.splits.value(); first += kInFlight) {
    all = join({all, join_some<kInFlight>(params.splits.value() - first, [&](int part) -> PartSums {
                  const int64_t at = params.part_row(batch, row, first + part);
                  const float* values = params.part_values + at * params.head_dim + column;
                  return {params.part_sums[at], *reinterpret_cast<const FourColumns*>(values)};
                })});
  }
  const float scale =
      params.rows.finish<tile::FastMath>(batch, row, all.sums.reference, all.sums.sum, column == 0);
  auto* const pairs = reinterpret_cast<uint32_t*>(params.rows.output<Element>(batch, row) + column);
  pairs[0] = ptx::pack<Element>(all.values.at[0] * scale, all.values.at[1] * scale);
  pairs[1] = ptx::pack<Element>(all.values.at[2] * scale, all.values.at[3] * scale);
}

template <class Element>
Status launch_both(ptx::Launch launch, const TwoSegmentParams& params) {
  launch.threads = kThreads;
  launch.shared_bytes = sizeof(Ring<Element>);
  ATTENTILE_TRY(ptx::launch<two_segment_attention<Element>>(launch, params));
  if (params.splits.value() == 1) return {};
  launch.blocks = int64_t{params.batch} * params.rows.count();
  launch.threads = params.head_dim / 4;
  launch.shared_bytes = 0;
  return ptx::launch<merge_segment_parts<Element>>(launch, params);
}

}  // namespace

Status launch_two_segment(ptx::Launch launch, attentile_dtype dtype,
                          const TwoSegmentParams& params) {
  return dtype == ATTENTILE_DTYPE_BF16 ? launch_both<Bf16>(launch, params)
                                       : launch_both<Fp16>(launch, params);
}

}  // namespace attentile::gpu::portable
