// NSA's choice of blocks. For each round of tokens, one kernel weighs the entries (nsa_weigher.h),
// and in a second a warp takes each token's best blocks.
#include <cstdint>

#include "gpu/nsa_params.h"
#include "ptx/driver.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/scan.h"

namespace attentile::gpu {
namespace {

constexpr int kListThreads = 256;
constexpr int kListWarps = kListThreads / tile::kWarpThreads;
// As a launch bound, this keeps the registers few enough for several blocks.
constexpr int kResidentThreads = 1024;

struct ChosenBlocks {
  int32_t by_importance[kListWarps][kMostListedBlocks];
  int32_t ascending[kListWarps][kMostListedBlocks];
};

struct Candidate {
  int32_t order;  // its importance's bits, so that NaN has a place too
  int32_t block;

  ATTENTILE_DEVICE Candidate of_lane(int lane) const {
    return {ptx::shuffle(order, lane), ptx::shuffle(block, lane)};
  }
};

// The best `count` blocks, at most 32, of those that `previous` beats. Lane i gets the i-th. Blocks
// come in ascending order, so of two equal ones the first stays ahead.
ATTENTILE_DEVICE Candidate next_best(const BlockRanking& ranking, const float* weights,
                                     int32_t seen, Range ranked, int count, Candidate previous) {
  constexpr int kInFlight = 4;
  const int lane = ptx::lane_index();
  Candidate own{-1, -1};
  int32_t threshold = -1;
  for (int32_t first = ranked.begin; first < ranked.end; first += kInFlight * tile::kWarpThreads) {
    float importances[kInFlight];
    ranking.importances(weights, seen, first + lane, tile::kWarpThreads, importances);
    ATTENTILE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int32_t base = first + i * tile::kWarpThreads;
      auto order = static_cast<int32_t>(ptx::bits_of(importances[i]) & INT32_MAX);
      const bool is_left =
          order < previous.order || (order == previous.order && base + lane > previous.block);
      if (!is_left || base + lane >= ranked.end) order = -1;
      for (uint32_t better = ptx::ballot(order > threshold); better != 0;
           better = ptx::ballot(order > threshold)) {
        const int source = tile::lowest_bit(better);
        const Candidate entering{ptx::shuffle(order, source), base + source};
        const Candidate ahead = own.of_lane(greater(lane - 1, 0));
        if (own.order < entering.order)
          own = lane > 0 && ahead.order < entering.order ? ahead : entering;
        threshold = ptx::shuffle(own.order, count - 1);
        if (lane == source) order = -1;
      }
    }
  }
  return own;
}

ATTENTILE_DEVICE void write_list(const SelectParams& params, SideRow row, int32_t k_head,
                                 int32_t place, int32_t block, float importance) {
  const auto at = [&](const attentile_output& tensor) {
    return offset_of(tensor.strides, row.slab, row.token, k_head) + place;
  };
  const auto& [size, blocks, scores] = params.outputs;
  static_cast<int32_t*>(blocks.data)[at(blocks)] = block;
  if (scores.data != nullptr) static_cast<float*>(scores.data)[at(scores)] = importance;
}

ATTENTILE_KERNEL(kResidentThreads)
void choose_blocks(const ATTENTILE_GRID_CONSTANT SelectParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int warp = tile::warp_index();
  const int lane = ptx::lane_index();
  const int32_t index = ptx::block_index() * kListWarps + warp;
  const int32_t in_tile = index % params.tiles.tile_tokens();
  const int32_t tile = index / params.tiles.tile_tokens() % params.round_tiles;
  const int32_t k_head = index / params.tiles.tile_tokens() / params.round_tiles;
  const auto [batch, first_token] = params.tiles.tile(params.first_tile + tile);
  const Sequence sequence = params.sequences[batch];
  const int32_t token = first_token + in_tile;
  if (k_head >= params.k_heads || token >= sequence.queries) return;

  const float* weights = params.weights_of(k_head, tile, in_tile);
  const int32_t seen = params.group > 0 ? params.sequences.keys_end(sequence, token) : 0;
  const BlockChoice choice = params.ranking.choice(params.sequences.band.position(sequence, token));
  int32_t* const chosen = ptx::shared_storage<ChosenBlocks>().by_importance[warp];
  int32_t* const ascending = ptx::shared_storage<ChosenBlocks>().ascending[warp];
  Candidate previous{INT32_MAX, -1};
  for (int32_t done = 0; done < choice.wanted; done += tile::kWarpThreads) {
    const int count = lesser(choice.wanted - done, tile::kWarpThreads);
    const Candidate own = next_best(params.ranking, weights, seen, choice.ranked, count, previous);
    chosen[done + lane] = own.block;
    previous = own.of_lane(count - 1);
  }
  ptx::sync_warp();
  for (int32_t own = lane; own < choice.wanted; own += tile::kWarpThreads) {
    int32_t rank = 0;
    for (int32_t other = 0; other < choice.wanted; ++other)
      rank += chosen[other] < chosen[own] ? 1 : 0;
    ascending[rank] = chosen[own];
  }
  ptx::sync_warp();
  for (int32_t place = lane; place < params.ranking.count(); place += tile::kWarpThreads) {
    const int32_t block = choice.block(place, [&](int32_t rank) { return ascending[rank]; });
    const bool is_scored = block >= 0 && params.outputs.scores.data != nullptr;
    write_list(params, {batch, sequence.q_slab, token}, k_head, place, block,
               is_scored ? params.ranking.importance(weights, seen, block) : -kInfinity);
  }
}

// Empties every list where some tokens may belong to no sequence.
ATTENTILE_KERNEL(kResidentThreads)
void clear_lists(const ATTENTILE_GRID_CONSTANT SelectParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const Sequences& sequences = params.sequences;
  const Lengths& queries = sequences.queries;
  const int32_t thread = ptx::block_index() * kListThreads + ptx::thread_index();
  const int32_t threads = ptx::block_count() * kListThreads;
  for (int32_t batch = thread; batch < sequences.batch; batch += threads) {
    const uint32_t errors = sequences.errors_of(batch);
    if (errors != 0 && params.error_flag != nullptr) ptx::atomic_or(params.error_flag, errors);
  }
  if (queries.starts == nullptr && queries.used == nullptr) return;
  const int32_t count = params.ranking.count();
  const int32_t slabs = queries.starts != nullptr ? 1 : sequences.batch;
  for (int32_t item = thread; item < slabs * queries.tokens * params.k_heads * count;
       item += threads) {
    const int32_t token = item / count / params.k_heads;
    write_list(params, {0, token / queries.tokens, token % queries.tokens},
               item / count % params.k_heads, item % count, -1, -kInfinity);
  }
}

}  // namespace

Status launch_list_clearing(ptx::Launch launch, const SelectParams& params) {
  launch.threads = kListThreads;
  return ptx::launch<clear_lists>(launch, params);
}

Status launch_select_round(ptx::Launch launch, const Kernels& kernels, NsaVariant variant,
                           const SelectParams& params) {
  const int64_t units = int64_t{params.round_tiles} * params.k_heads;
  launch.blocks = units * ceil_div(params.row_floats, kWeighedEntries);
  if (launch.blocks > 0 && params.group > 0)
    ATTENTILE_TRY(kernels.weigher(launch, variant, params));
  launch.blocks = ceil_div<int64_t>(units * params.tiles.tile_tokens(), kListWarps);
  launch.threads = kListThreads;
  launch.shared_bytes = sizeof(ChosenBlocks);
  return ptx::launch<choose_blocks>(launch, params);
}

}  // namespace attentile::gpu
