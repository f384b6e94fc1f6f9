// The indexer's logits on mma.sync. A block holds its group's queries in shared memory. Each warp
// reads 32 keys at a time straight into registers, and meets every token's heads with them.
//
// A lane takes 32 neighbouring channels of keys and queries alike, since their order changes no
// sum.
#include <cstdint>

#include "gpu/indexer_fill.h"
#include "gpu/indexer_params.h"
#include "gpu/indexer_walk.h"
#include "portable/products.h"
#include "ptx/async_copy.h"
#include "ptx/driver.h"
#include "ptx/gather.h"
#include "ptx/global.h"
#include "ptx/mma8.h"
#include "ptx/reduce.h"

namespace attentile::gpu::portable {
namespace {

constexpr int kWarps = kIndexStageKeys / kWarpThreads;
constexpr int kThreads = kWarps * kWarpThreads;
constexpr int kResidentBlocks = 3;
constexpr int kMostColumns = kIndexConsumers * 256;
constexpr int kLaneKeys = 4;

using Walk = IndexWalk<kThreads>;

struct Shared {
  tile::SharedTile<uint16_t, kMostColumns, tile::kPanelColumns> queries;  // by token and head
  float weights[kMostColumns];
  Walk::Shared walk;
};

class GroupScorer {
 public:
  ATTENTILE_DEVICE GroupScorer(const IndexerParams& params, const IndexWork& work)
      : call_(params.call),
        work_(work),
        tokens_(
            lesser(params.tiling.group_tokens(), call_.ranges.tokens.value() - work.first.token)),
        token_columns_(round_up(call_.heads, 8)) {}

  ATTENTILE_DEVICE void run() {
    ptx::sync_block();
    load_queries();
    ptx::sync_block();
    for (int32_t first = work_.keys.begin + tile::warp_index() * kWarpThreads;
         first < work_.keys.end; first += kIndexStageKeys) {
      load_keys(first);
      ATTENTILE_NO_UNROLL
      for (int token = 0; token < tokens_; ++token) score(token, first);
    }
  }

 private:
  ATTENTILE_DEVICE static Shared& shared() { return ptx::shared_storage<Shared>(); }
  ATTENTILE_DEVICE RowPlace place(int token) const {
    return {work_.first.batch, work_.first.token + token};
  }

  ATTENTILE_DEVICE void load_queries() const {
    const int chunk = ptx::thread_index() % 8;
    for (int column = ptx::thread_index() / 8; column < tokens_ * token_columns_;
         column += kThreads / 8) {
      const RowPlace at = place(column / token_columns_);
      const int head = column % token_columns_;
      const bool exists = head < call_.heads;
      ptx::copy_async(shared().queries.chunk(column, chunk),
                      reinterpret_cast<uintptr_t>(call_.query(at, exists ? head : 0)) + 16 * chunk,
                      exists);
      if (chunk == 0) shared().weights[column] = exists ? call_.weights.row(at)[head] : 0;
    }
    ptx::wait_for_copies();
  }

  // A quad's keys are eight apart, and each lane finds and finishes one of them.
  ATTENTILE_DEVICE void load_keys(int32_t first) {
    const IndexKeys& keys = call_.keys;
    const int32_t key = first + row_in_warp(tile::lane_in_quad());
    const bool is_wanted = key < work_.keys.end;
    const KeyPlace at = is_wanted ? keys.table.locate(work_.first.batch, key) : KeyPlace{};
    is_present_ = is_wanted && keys.table.holds(at);
    if (is_wanted && !is_present_ && call_.error_flag != nullptr) {
      ptx::atomic_or(call_.error_flag, ATTENTILE_BAD_PAGE_TABLE);
    }
    const uintptr_t own = is_present_ ? reinterpret_cast<uintptr_t>(keys.codes_at(at)) : 0;
    scale_ = is_present_ ? *keys.scale_at(at) : 0;
    ATTENTILE_UNROLL
    for (int i = 0; i < kLaneKeys; ++i) {
      const uintptr_t codes = ptx::shuffle(own, (ptx::lane_index() & ~3) + i);
      ptx::load_if(codes != 0, keys_[i][0].words, codes + 32 * tile::lane_in_quad());
      ptx::load_if(codes != 0, keys_[i][1].words, codes + 32 * tile::lane_in_quad() + 16);
    }
  }

  ATTENTILE_DEVICE void add_heads(int first_column, float (&sums)[kLaneKeys]) const {
    const int row = first_column + ptx::lane_index() / 4;
    const tile::Chunk queries[] = {*shared().queries.chunk(row, 2 * tile::lane_in_quad()),
                                   *shared().queries.chunk(row, 2 * tile::lane_in_quad() + 1)};
    const float* weights = &shared().weights[first_column + tile::first_column()];
    ATTENTILE_UNROLL
    for (int upper = 0; upper < kLaneKeys; upper += 2) {
      float dots[4]{};
      ATTENTILE_UNROLL
      for (int step = 0; step < 4; ++step) {
        const auto pair = [step](const tile::Chunk(&chunks)[2]) {
          return &chunks[step / 2].words[step % 2 * 2];
        };
        const uint32_t* top = pair(keys_[upper]);
        const uint32_t* bottom = pair(keys_[upper + 1]);
        ptx::mma8(dots, {top[0], bottom[0], top[1], bottom[1]},
                  {pair(queries)[0], pair(queries)[1]});
      }
      ATTENTILE_UNROLL
      for (int i = 0; i < 4; ++i) {
        sums[upper + i / 2] =
            ptx::fma(weights[i % 2], ptx::max_or_nan(dots[i], 0), sums[upper + i / 2]);
      }
    }
  }

  ATTENTILE_DEVICE void score(int token, int32_t first) const {
    uint32_t ignored = 0;
    const Range keys = call_.scored(place(token), ignored);
    if (!ptx::any_lane(!keys.intersect({first, first + kWarpThreads}).empty())) return;
    float sums[kLaneKeys]{};
    for (int head = 0; head < token_columns_; head += 8) {
      add_heads(token * token_columns_ + head, sums);
    }
    float own = 0;
    ATTENTILE_UNROLL
    for (int i = 0; i < kLaneKeys; ++i) {
      const float sum = tile::quad_sum(sums[i]);
      if (tile::lane_in_quad() == i) own = sum;
    }
    const int32_t key = first + row_in_warp(tile::lane_in_quad());
    if (!keys.intersect(work_.keys).contains(key)) return;
    call_.out.row(place(token))[call_.columns(keys).begin + key - keys.begin] =
        is_present_ ? own * scale_ : -kInfinity;
  }

  const LogitsCall& call_;
  const IndexWork& work_;
  int32_t tokens_;
  int32_t token_columns_;
  tile::Chunk keys_[kLaneKeys][2]{};
  float scale_ = 0;  // of the lane's own key
  bool is_present_ = false;
};

ATTENTILE_KERNEL(kResidentBlocks* kThreads)
void indexer_logits(const ATTENTILE_GRID_CONSTANT IndexerParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (params.call.filled_columns > 0) fill_outside_ranges<kWarps>(params.call, tile::warp_index());
  Walk walk(params, ptx::shared_storage<Shared>().walk);
  for (IndexWork work{}; walk.next(work);) GroupScorer(params, work).run();
}

}  // namespace

Status launch_indexer(ptx::Launch launch, const IndexerParams& params) {
  launch.blocks *= kResidentBlocks;
  launch.threads = kThreads;
  launch.shared_bytes = sizeof(Shared);
  return ptx::launch<indexer_logits>(launch, params);
}

}  // namespace attentile::gpu::portable
