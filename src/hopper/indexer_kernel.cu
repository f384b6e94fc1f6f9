// The indexer's logits. Keys are the rows of an FP8 product, and pairs of token and head its
// columns.
//
// Roles. Warp 0 loads stages of 128 keys and their scales, by TMA. Warps 1 to 3 write -infinity
// outside the rows' ranges. Two consumer warpgroups load their own queries, hold their head weights
// in registers, and take turns on the tensor cores, so that one's ReLU and weighting run under the
// other's product.
//
// Barriers. A stage is full once each of its boxes has arrived, and empty once all eight consumer
// warps have released it. Named barriers 1 and 2 are the turns; 3 and 4 guard a consumer's queries.
//
// Up to 128 columns it is bound by memory. Beyond, it is bound by the tensor cores and the card's
// power, so each loaded key serves up to 512 columns.
#include <cstdint>

#include "core/numeric.h"
#include "gpu/indexer_fill.h"
#include "gpu/indexer_params.h"
#include "gpu/indexer_walk.h"
#include "ptx/async_copy.h"
#include "ptx/driver.h"
#include "ptx/global.h"
#include "ptx/mbarrier.h"
#include "ptx/reduce.h"
#include "ptx/thread.h"
#include "ptx/tma.h"
#include "ptx/wgmma8.h"
#include "tile/pipeline.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace attentile::gpu::hopper {
namespace {

using tile::kThreadRows;
using tile::kWarpgroupRows;
using tile::kWarpgroupThreads;
using tile::kWarpThreads;

constexpr int kThreads = (1 + kIndexConsumers) * kWarpgroupThreads;
constexpr int kFillingWarps = 3;
constexpr int kStages = 8;
constexpr int kFirstQueryBarrier = 1 + kIndexConsumers;
constexpr int kChunkBytes = sizeof(tile::Chunk);

// The scale that marks a key whose page is outside the pool.
constexpr float kAbsent = -kInfinity;

using Walk = IndexWalk<kThreads>;

// A row of 128 codes is laid out as one of 64 16-bit elements is.
template <int kRows>
using CodeTile = tile::SharedTile<uint16_t, kRows, tile::kPanelColumns>;

template <int kColumns>
struct Shared {
  CodeTile<kIndexStageKeys> keys[kStages];
  CodeTile<kColumns> queries[kIndexConsumers];
  float scales[kStages][kIndexStageKeys];
  tile::Pipeline<kStages> pipeline;
  Walk::Shared walk;
};

// One lane's part of a stage.
ATTENTILE_DEVICE void load_box(const IndexerParams& params, int32_t key, KeyPlace place,
                               void* codes, float* scales, ptx::Mbarrier& barrier) {
  const IndexKeys& keys = params.call.keys;
  const bool present = keys.table.holds(place);
  // Only keys that are not paged can end inside a box, and so off a multiple of 16 bytes.
  const int32_t count = lesser(params.box_keys, params.call.ranges.keys - key);
  const int32_t in_bulk = present ? count & -4 : 0;
  if (in_bulk < count) {
    ATTENTILE_NO_UNROLL
    for (int32_t i = in_bulk; i < count; ++i)
      scales[i] = present ? keys.scale_at(place)[i] : kAbsent;
    ptx::fence_async_proxy();
    if (!present && params.call.error_flag != nullptr) {
      ptx::atomic_or(params.call.error_flag, ATTENTILE_BAD_PAGE_TABLE);
    }
  }
  ptx::mbarrier_arrive_expecting(barrier,
                                 present ? params.box_keys * kIndexChannels + 4 * in_bulk : 0);
  if (present) {
    ptx::tma_load(codes, params.key_map, {0, place.token, place.slab, 0}, barrier, params.eviction);
  }
  if (in_bulk > 0)
    ptx::bulk_load(scales, keys.scale_at(place), 4 * in_bulk, barrier, params.eviction);
}

// A lane to a box, so that one read of the page table serves 32 of them.
template <int kColumns>
ATTENTILE_DEVICE void load_keys(const IndexerParams& params, Shared<kColumns>& shared, Walk walk) {
  const int32_t round_keys = kWarpThreads * params.box_keys;
  tile::Cursor<kStages> at;
  for (IndexWork work{}; walk.next(work);) {
    for (int32_t first = work.keys.begin; first < work.keys.end; first += round_keys) {
      const int32_t key = first + ptx::lane_index() * params.box_keys;
      const bool wanted = key < work.keys.end;
      const KeyPlace place =
          wanted ? params.call.keys.table.locate(work.first.batch, key) : KeyPlace{};
      const int32_t end = lesser(first + round_keys, work.keys.end);
      for (int32_t stage_key = first; stage_key < end; stage_key += kIndexStageKeys) {
        shared.pipeline.wait_empty(at);
        if (const uint32_t row = key - stage_key; row < kIndexStageKeys) {
          if (wanted) {
            load_box(params, key, place, shared.keys[at.stage()].chunks[0][row],
                     &shared.scales[at.stage()][row], shared.pipeline.full(at));
          } else {
            ptx::mbarrier_arrive(shared.pipeline.full(at));
          }
        }
        ptx::sync_warp();
        at.advance();
      }
    }
  }
}

// A thread holds two of every eight columns, so the queries are arranged to give it as many of one
// token's heads as can be. At 256 columns that is all of them, and no shuffle is needed.
template <int kColumns>
class Consumer {
  static constexpr int kSetColumns = kColumns / 2;
  static constexpr int kSetTokens = kSetColumns / kSetHeads;
  static constexpr int kTokenLanes = 4 / kSetTokens;
  static constexpr int kSetSlots = kSetColumns / 4;
  // At every width, head h adds to chain h / 2 % 4, and the chains are joined in one order. So a
  // logit's bits depend on its own query and key alone.
  static constexpr int kChains = 4 / kTokenLanes;

  struct Column {
    int32_t token;  // among the consumer's
    int32_t head;
  };

  struct Target {
    float* logits;
    int32_t first_key;
    uint32_t keys;
  };

  using Chains = float[kThreadRows][kChains];

 public:
  ATTENTILE_DEVICE Consumer(const IndexerParams& params, Shared<kColumns>& shared, int index)
      : params_(params), shared_(shared), index_(index) {}

  ATTENTILE_DEVICE void run(Walk walk) {
    const bool shares_keys = kColumns == 256 && params_.tiling.shares_keys;
    const int first_row = shares_keys ? 0 : index_ * kWarpgroupRows;
    const int end_row = shares_keys ? kIndexStageKeys : first_row + kWarpgroupRows;
    const tile::Turns<kIndexConsumers> turns(index_);
    tile::Cursor<kStages> at;
    for (IndexWork work{}; walk.next(work);) {
      if (shares_keys) work.first.token += index_ * params_.tiling.consumer_tokens;
      take_tokens(work.first);
      for (int32_t key = work.keys.begin; key < work.keys.end; key += kIndexStageKeys) {
        shared_.pipeline.wait_full(at);
        ATTENTILE_NO_UNROLL
        for (int row = first_row; row < end_row; row += kWarpgroupRows) {
          const float* scales = &shared_.scales[at.stage()][row + tile::thread_row(0)];
          const float own_scales[kThreadRows]{scales[0], scales[8]};
          turns.take();
          start_product(shared_.keys[at.stage()].operand(row));
          turns.pass();
          ptx::wgmma_wait<0>();
          ATTENTILE_UNROLL
          for (float& dot : dots_.sums) ptx::pin(dot);
          if (row + kWarpgroupRows == end_row) shared_.pipeline.release(at);
          write_logits(key + row + tile::thread_row(0), own_scales);
        }
        at.advance();
      }
    }
    turns.end();
  }

 private:
  ATTENTILE_DEVICE bool sets_are_tokens() const { return params_.call.heads <= kSetHeads; }

  ATTENTILE_DEVICE Column column(int set, int slot, int lane_in_quad) const {
    const int token = lane_in_quad / kTokenLanes;
    const int head = slot / 2 * 2 * kTokenLanes + lane_in_quad % kTokenLanes * 2 + slot % 2;
    return sets_are_tokens() ? Column{token + set * kSetTokens, head}
                             : Column{token, head + set * kSetHeads};
  }

  // Tokens and heads that the call lacks are zeros.
  ATTENTILE_DEVICE void take_tokens(RowPlace first) {
    const LogitsCall& call = params_.call;
    const int32_t tokens = call.ranges.tokens.value() - first.token;
    ptx::named_barrier_sync(kFirstQueryBarrier + index_, kWarpgroupThreads);
    const int thread = ptx::thread_index() % kWarpgroupThreads;
    ATTENTILE_NO_UNROLL
    for (uint32_t row = thread / 8; row < kColumns; row += kWarpgroupThreads / 8) {
      const Column own =
          column(row / kSetColumns, row % kSetColumns / 8 * 2 + row % 2, row / 2 % 4);
      const bool exists = own.token < tokens && own.head < call.heads;
      const Fp8* query =
          exists ? call.query({first.batch, first.token + own.token}, own.head) : call.query({}, 0);
      ptx::copy_async(shared_.queries[index_].chunk(row, thread % 8),
                      reinterpret_cast<uintptr_t>(query) + thread % 8 * kChunkBytes, exists);
    }

    ATTENTILE_UNROLL
    for (int set = 0; set < 2; ++set) {
      const Column own = column(set, 0, tile::lane_in_quad());
      const bool exists = own.token < tokens;
      const RowPlace at{first.batch, exists ? first.token + own.token : 0};
      const int32_t heads = exists ? call.heads - own.head : 0;
      const float* weights = call.weights.row(at);
      ATTENTILE_UNROLL
      for (int slot = 0; slot < kSetSlots; ++slot) {
        const int head = column(0, slot, 0).head;
        weights_[set][slot] = head < heads ? weights[own.head + head] : 0;
      }
      uint32_t ignored = 0;
      const bool writes = exists && tile::lane_in_quad() % kTokenLanes == 0;
      const Range keys = writes ? call.scored(at, ignored) : Range{};
      targets_[set] = {keys.empty() ? nullptr : call.out.row(at) + call.columns(keys).begin,
                       keys.begin, static_cast<uint32_t>(keys.size())};
    }

    ptx::wait_for_copies();
    ptx::fence_async_proxy();
    ptx::named_barrier_sync(kFirstQueryBarrier + index_, kWarpgroupThreads);
  }

  template <class Operand>
  ATTENTILE_DEVICE void start_product(Operand keys) {
    const auto queries = shared_.queries[index_].operand();
    ptx::wgmma_fence();
    ATTENTILE_UNROLL
    for (int step = 0; step < 4; ++step) {
      ptx::wgmma_fp8(dots_.sums, keys.columns(step), queries.columns(step), step > 0);
    }
    ptx::wgmma_commit();
  }

  ATTENTILE_DEVICE void write_logits(int32_t key, const float (&scales)[kThreadRows]) {
    Chains chains{};
    ATTENTILE_UNROLL
    for (int set = 0; set < 2; ++set) {
      ATTENTILE_UNROLL
      for (int slot = 0; slot < kSetSlots; ++slot) {
        ATTENTILE_UNROLL
        for (int row = 0; row < kThreadRows; ++row) {
          float& chain = chains[row][slot / 2 % kChains];
          const float dot = dots_.at(row, set * kSetSlots + slot);
          chain = ptx::fma(weights_[set][slot], ptx::max_or_nan(dot, 0), chain);
        }
      }
      if (set == 1 || sets_are_tokens()) drain(chains, targets_[set], key, scales);
    }
  }

  ATTENTILE_DEVICE void drain(Chains& chains, const Target& target, int32_t key,
                              const float (&scales)[kThreadRows]) {
    const int32_t offset = key - target.first_key;
    const auto address = reinterpret_cast<uintptr_t>(target.logits) + int64_t{offset} * 4;
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      float (&own)[kChains] = chains[row];
      ATTENTILE_UNROLL
      for (int apart = kChains / 2; apart > 0; apart /= 2) {
        ATTENTILE_UNROLL
        for (int chain = 0; chain < apart; ++chain) own[chain] += own[chain + apart];
      }
      float sum = own[0];
      ATTENTILE_UNROLL
      for (int apart = kTokenLanes / 2; apart > 0; apart /= 2) sum += ptx::shuffle_xor(sum, apart);
      ATTENTILE_UNROLL
      for (float& chain : own) chain = 0;

      ptx::store_if(static_cast<uint32_t>(offset + 8 * row) < target.keys,
                    reinterpret_cast<float*>(address + 8 * row * sizeof(float)),
                    scales[row] == kAbsent ? -kInfinity : sum * scales[row]);
    }
  }

  const IndexerParams& params_;
  Shared<kColumns>& shared_;
  int index_;
  tile::Accumulator<kColumns> dots_{};
  float weights_[2][kSetSlots]{};
  Target targets_[2]{};
};

// A warp to an input, and a lane of the grid to each of its first lines.
ATTENTILE_DEVICE void prefetch_small_inputs(const IndexerParams& params, int warp) {
  constexpr int64_t kLineBytes = 128;
  if (warp >= IndexerParams::kSmallInputs) return;
  const ByteSpan span = params.small_inputs[warp];
  const int64_t offset = (ptx::lane_index() * ptx::block_count() + ptx::block_index()) * kLineBytes;
  if (offset < span.bytes) ptx::prefetch_to_l2(static_cast<const uint8_t*>(span.data) + offset);
}

template <int kColumns>
ATTENTILE_KERNEL(kThreads)
void indexer_logits(const ATTENTILE_GRID_CONSTANT IndexerParams params) {
  constexpr bool kMovesRegisters = kColumns == 256;
  auto& shared = ptx::shared_storage<Shared<kColumns>>();
  const int warp = tile::warp_index();
  if (ptx::thread_index() == kThreads - 1) {
    if (params.has_keys) ptx::prefetch_tensor_map(params.key_map);
    shared.pipeline.init(kIndexConsumers * 4, kIndexStageKeys / params.box_keys);
    ptx::fence_mbarrier_init();
  }
  prefetch_small_inputs(params, warp);
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const Walk walk(params, shared.walk);

  if (warp < 4) {
    if constexpr (kMovesRegisters) ptx::shrink_registers<40>();
    if (warp == 0) {
      load_keys(params, shared, walk);
    } else if (params.call.filled_columns > 0) {
      fill_outside_ranges<kFillingWarps>(params.call, warp - 1);
    }
  } else {
    if constexpr (kMovesRegisters) ptx::grow_registers<232>();
    Consumer<kColumns>(params, shared, warp / 4 - 1).run(walk);
  }
}

template <int kColumns>
Status launch_with(ptx::Launch launch, const IndexerParams& params) {
  launch.threads = kThreads;
  launch.shared_bytes = sizeof(Shared<kColumns>);
  return ptx::launch<indexer_logits<kColumns>>(launch, params);
}

}  // namespace

Status launch_indexer(ptx::Launch launch, const IndexerParams& params) {
  if (params.tiling.columns == 64) return launch_with<64>(launch, params);
  if (params.tiling.columns == 128) return launch_with<128>(launch, params);
  return launch_with<256>(launch, params);
}

}  // namespace attentile::gpu::hopper
