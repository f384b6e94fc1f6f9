// The gradients of the sinks, the key bias and an additive mask. Each element has one owner, which
// adds its terms in a fixed order and then writes it, even if there were none.
#include <cstdint>

#include "gpu/backward_support.h"
#include "gpu/logit_gradients.h"
#include "ptx/driver.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::gpu {
namespace {

constexpr int kThreads = 384;
constexpr int kWarps = kThreads / tile::kWarpThreads;
constexpr int kTileQueries = LogitTile::kQueries;
constexpr int kTileKeys = LogitTile::kKeys;

struct Scratch {
  float partial_sums[kWarps][kTileKeys];

  ATTENTILE_DEVICE float total(int column) const {
    float sum = 0;
    for (const auto& of_warp : partial_sums) sum += of_warp[column];
    return sum;
  }
};

// Adds up the lanes whose indices agree modulo `period`, a power of two.
ATTENTILE_DEVICE float sum_over_lanes(float value, int period) {
  ATTENTILE_UNROLL
  for (int distance = period; distance < tile::kWarpThreads; distance *= 2) {
    value += ptx::shuffle_xor(value, distance);
  }
  return value;
}

struct SinkParams {
  const RowStatistics* statistics;
  int64_t head_rows;
  int32_t heads;
  const float* sinks;
  float* d_sinks;
};

// A block owns a head.
ATTENTILE_KERNEL(kThreads) void write_d_sinks(const ATTENTILE_GRID_CONSTANT SinkParams params) {
  constexpr int kLoadsInFlight = 8;
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  auto& scratch = ptx::shared_storage<Scratch>();
  const int warp = tile::warp_index();
  for (int32_t head = ptx::block_index(); head < params.heads; head += ptx::block_count()) {
    const RowStatistics* statistics = params.statistics + head * params.head_rows;
    const float sink = params.sinks[head];
    float sum = 0;
    for (int64_t first = ptx::thread_index(); first < params.head_rows;
         first += int64_t{kLoadsInFlight} * kThreads) {
      ATTENTILE_UNROLL
      for (int64_t i = 0; i < kLoadsInFlight; ++i) {
        const int64_t row = first + i * kThreads;
        const RowStatistics loaded = statistics[lesser(row, params.head_rows - 1)];
        const float term = ptx::exp2_saturated((sink - loaded.lse) * kLog2E) * loaded.delta;
        sum -= row < params.head_rows ? term : 0.0F;
      }
    }
    sum = sum_over_lanes(sum, 1);
    if (ptx::lane_index() == 0) scratch.partial_sums[warp][0] = sum;
    ptx::sync_block();
    if (ptx::thread_index() == 0) params.d_sinks[head] = scratch.total(0);
    ptx::sync_block();
  }
}

// An axis of a bias, which has the problem's own extent or is shared by all along it.
struct Axis {
  int32_t extent;
  int32_t problem_extent;

  ATTENTILE_HOST_DEVICE bool is_shared() const { return extent != problem_extent; }

  ATTENTILE_DEVICE Range summed_into(int32_t index) const {
    return is_shared() ? Range{0, problem_extent} : Range{index, index + 1};
  }
};

// A bias is any term of the logits. The key bias is one that all heads and queries share; if it is
// packed, then all sequences do too, each at keys of its own.
struct BiasParams {
  LogitInputs inputs;
  CustomMask custom_mask;
  Band band_from_keys;
  Lengths queries;
  Lengths keys;
  attentile_output gradient;
  Axis batch;
  Axis heads;
  Axis tokens;

  ATTENTILE_HOST_DEVICE int64_t key_tiles() const { return ceil_div(keys.tokens, kTileKeys); }
  ATTENTILE_HOST_DEVICE int64_t query_tiles() const {
    return ceil_div(tokens.extent, kTileQueries);
  }
  ATTENTILE_HOST_DEVICE int64_t tiles() const {
    return key_tiles() * query_tiles() * heads.extent * batch.extent;
  }
};

// A tile of the gradient, in the bias's own indices.
struct BiasTile {
  int32_t batch;
  int32_t head;
  int32_t first_token;
  int32_t first_key;

  ATTENTILE_DEVICE static BiasTile numbered(const BiasParams& params, int64_t index) {
    const int64_t strip = index / params.key_tiles();
    const int64_t plane = strip / params.query_tiles();
    return {static_cast<int32_t>(plane / params.heads.extent),
            static_cast<int32_t>(plane % params.heads.extent),
            static_cast<int32_t>(strip % params.query_tiles()) * kTileQueries,
            static_cast<int32_t>(index % params.key_tiles()) * kTileKeys};
  }

  ATTENTILE_DEVICE void store(const BiasParams& params, int token_offset, int key_offset,
                              float value) const {
    const int32_t token = first_token + token_offset;
    const int32_t key = first_key + key_offset;
    if (token >= params.tokens.extent || key >= params.keys.tokens) return;
    const int64_t row = offset_of(params.gradient.strides, batch, token, head);
    static_cast<float*>(params.gradient.data)[row + key] = value;
  }
};

// One sequence's part in a tile of the gradient.
struct Share {
  Sequence sequence;
  int32_t first_key;  // of the tile, counted within the sequence
  Range queries;      // covers those that see any of the tile's keys

  ATTENTILE_DEVICE static Share of(const BiasParams& params, const BiasTile& owned, int32_t batch) {
    const Sequence sequence =
        make_sequence(batch, params.queries.extent(batch), params.keys.extent(batch));
    const int32_t first = owned.first_key - (params.keys.starts != nullptr ? sequence.k_slab : 0);
    const Range keys = Range{first, first + kTileKeys}.intersect({0, sequence.keys});
    if (keys.empty()) return {sequence, first, {}};
    const Range queries = params.band_from_keys.keys_of_any(transposed(sequence), keys);
    if (params.tokens.is_shared()) return {sequence, first, queries};
    return {sequence, first,
            queries.intersect({owned.first_token, owned.first_token + kTileQueries})};
  }
};

// Calls visit(share) in order, where it is not empty. Few of many packed sequences meet any one
// tile, so the warp's lanes search together.
template <class Visit>
ATTENTILE_DEVICE void for_each_share(const BiasParams& params, const BiasTile& owned, Visit visit) {
  const Range batches = params.batch.summed_into(owned.batch);
  for (int32_t first = batches.begin; first < batches.end; first += tile::kWarpThreads) {
    const int32_t candidate = first + ptx::lane_index();
    uint32_t found = ptx::ballot(candidate < batches.end &&
                                 !Share::of(params, owned, candidate).queries.empty());
    for (int32_t batch = first; found != 0; ++batch, found >>= 1U) {
      if ((found & 1U) != 0) visit(Share::of(params, owned, batch));
    }
  }
}

// For a bias with a row for each query. A warp owns a tile.
template <class Element>
ATTENTILE_KERNEL(kThreads)
void write_d_bias_by_query(const ATTENTILE_GRID_CONSTANT BiasParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (int64_t index = ptx::block_index() * kWarps + tile::warp_index(); index < params.tiles();
       index += int64_t{ptx::block_count()} * kWarps) {
    const BiasTile owned = BiasTile::numbered(params, index);
    const Range heads = params.heads.summed_into(owned.head);
    LogitTile::Values sums{};
    for_each_share(params, owned, [&](const Share& share) {
      for (int32_t head = heads.begin; head < heads.end; ++head) {
        add_logit_gradients<Element>(sums, params.inputs, params.custom_mask,
                                     {share.sequence, head, owned.first_token, share.first_key});
      }
    });
    sums.for_each([&](float sum, int row, int slot) {
      owned.store(params, LogitTile::query_offset(row), LogitTile::key_offset(slot), sum);
    });
  }
}

// For a bias that the queries share. A block owns a tile, of one row, and its warps take turns at
// the tiles of logits.
template <class Element>
ATTENTILE_KERNEL(kThreads)
void write_d_bias_by_key(const ATTENTILE_GRID_CONSTANT BiasParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  auto& scratch = ptx::shared_storage<Scratch>();
  const int warp = tile::warp_index();
  for (int64_t index = ptx::block_index(); index < params.tiles(); index += ptx::block_count()) {
    const BiasTile owned = BiasTile::numbered(params, index);
    const Range heads = params.heads.summed_into(owned.head);
    LogitTile::Values sums{};
    int32_t turn = warp;  // the warp's next tile, counted from the current head's first
    for_each_share(params, owned, [&](const Share& share) {
      const int32_t query_tiles = ceil_div(share.queries.size(), kTileQueries);
      for (int32_t head = heads.begin; head < heads.end; ++head, turn -= query_tiles) {
        for (; turn < query_tiles; turn += kWarps) {
          const int32_t first_query = share.queries.begin + turn * kTileQueries;
          add_logit_gradients<Element>(sums, params.inputs, params.custom_mask,
                                       {share.sequence, head, first_query, share.first_key});
        }
      }
    });
    ATTENTILE_UNROLL
    for (int slot = 0; slot < LogitTile::Values::kSlots; ++slot) {
      const float sum = sum_over_lanes(sums.at(0, slot) + sums.at(1, slot), 4);
      if (ptx::lane_index() < 4) scratch.partial_sums[warp][LogitTile::key_offset(slot)] = sum;
    }
    ptx::sync_block();
    if (const int column = ptx::thread_index(); column < kTileKeys) {
      owned.store(params, 0, column, scratch.total(column));
    }
    ptx::sync_block();
  }
}

struct BiasExtents {
  int64_t batch, heads, tokens;
};

Status launch_d_bias(ptx::Launch launch, const BackwardCall& call, const attentile_output& gradient,
                     const BiasExtents& extents) {
  const AttentionProblem& problem = call.problem;
  const BiasParams params{.inputs = logit_inputs(call),
                          .custom_mask = make_custom_mask(call.problem, call.tensors),
                          .band_from_keys = Band::transposed(problem),
                          .queries = query_lengths(problem, call.tensors),
                          .keys = key_lengths(problem, call.tensors),
                          .gradient = gradient,
                          .batch = {narrow(extents.batch), narrow(problem.batch)},
                          .heads = {narrow(extents.heads), narrow(problem.q_heads)},
                          .tokens = {narrow(extents.tokens), narrow(problem.q_tokens)}};
  if (params.tiles() == 0) return {};
  const bool is_bf16 = problem.dtype == ATTENTILE_DTYPE_BF16;
  if (params.tokens.is_shared()) {
    launch.blocks = lesser(launch.blocks, params.tiles());
    return is_bf16 ? ptx::launch<write_d_bias_by_key<Bf16>>(launch, params)
                   : ptx::launch<write_d_bias_by_key<Fp16>>(launch, params);
  }
  launch.blocks = lesser(launch.blocks, ceil_div<int64_t>(params.tiles(), kWarps));
  return is_bf16 ? ptx::launch<write_d_bias_by_query<Bf16>>(launch, params)
                 : ptx::launch<write_d_bias_by_query<Fp16>>(launch, params);
}

}  // namespace

Status launch_d_sinks(ptx::Launch launch, const BackwardRows& rows, int32_t heads,
                      const float* sinks, float* d_sinks) {
  if (heads == 0) return {};
  launch.blocks = lesser<int64_t>(launch.blocks, heads);
  launch.threads = kThreads;
  launch.shared_bytes = sizeof(Scratch);
  return ptx::launch<write_d_sinks>(
      launch, SinkParams{rows.statistics, rows.count / heads, heads, sinks, d_sinks});
}

Status launch_optional_gradients(ptx::Launch launch, const BackwardCall& call) {
  const AttentionProblem& problem = call.problem;
  launch.threads = kThreads;
  launch.shared_bytes = sizeof(Scratch);
  if (wants_gradient(problem, ATTENTILE_GRADIENT_SINKS)) {
    ATTENTILE_TRY(launch_d_sinks(launch, call.rows, narrow(problem.q_heads), call.tensors.sinks,
                                 call.gradients.d_sinks));
  }
  if (wants_gradient(problem, ATTENTILE_GRADIENT_KEY_BIAS)) {
    ATTENTILE_TRY(launch_d_bias(launch, call, call.gradients.d_key_bias,
                                {packed_k(problem) ? 1 : problem.batch, 1, 1}));
  }
  if (wants_gradient(problem, ATTENTILE_GRADIENT_MASK)) {
    ATTENTILE_TRY(launch_d_bias(launch, call, call.gradients.d_mask,
                                {problem.mask_batch, problem.mask_heads, problem.mask_tokens}));
  }
  return {};
}

}  // namespace attentile::gpu
