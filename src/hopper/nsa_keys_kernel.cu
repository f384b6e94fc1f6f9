// d_k and d_v of NSA's selection attention. A block takes one span of 64 keys, and goes through
// the tokens that read it, or through a piece of them where they are many.
//
// Roles. Warpgroup 0 gathers those tokens' rows of Q and dO. The other two take the stages in turn,
// each with sums for all 64 keys, which they join at the end.
//
// Bound. Memory: each (token, block) reads a group's Q and dO. All blocks go from the last token
// back, so that some find them in L2.
#include <cstdint>

#include "gpu/device.h"
#include "gpu/nsa_key_work.h"
#include "gpu/nsa_params.h"
#include "gpu/weights.h"
#include "ptx/async_copy.h"
#include "ptx/driver.h"
#include "ptx/gather.h"
#include "ptx/thread.h"
#include "tile/gather.h"
#include "tile/pipeline.h"
#include "tile/product.h"
#include "tile/softmax.h"
#include "tile/store.h"

namespace attentile::gpu::hopper {
namespace {

template <class Shape>
struct KeyGradientShared {
  template <int kRows, int kColumns>
  using Tile = tile::SharedTile<typename Shape::Element, kRows, kColumns>;
  static constexpr int kKeys = BlockSpans::kMostKeys;
  static constexpr int kColumns = Shape::kHeadDim > 128 ? 32 : 64;  // as registers allow
  static constexpr int kStages = Shape::kHeadDim == 128 ? 4 : 8;    // even, so each has one reader

  struct Ring {
    Tile<kColumns, Shape::kHeadDim> queries[kStages];
    Tile<kColumns, Shape::kValueDim> d_outs[kStages];
  };

  union {
    Ring ring;
    float passed[(Shape::kHeadDim + Shape::kValueDim) / 2][tile::kWarpgroupThreads];
  };
  Tile<kKeys, Shape::kHeadDim> keys;
  Tile<kKeys, Shape::kValueDim> values;
  SelectionStatistics statistics[kStages][kColumns];
  tile::Pipeline<kStages> pipeline;
};

// Each warp fills a quarter of every stage.
template <class Shape>
ATTENTILE_DEVICE void gather_readers(const KeyGradientParams& params, const KeyGradientWork& work,
                                     KeyGradientShared<Shape>& shared, int warp) {
  using Shared = KeyGradientShared<Shape>;
  constexpr int kWarpColumns = Shared::kColumns / 4;
  const int own = warp * kWarpColumns + ptx::lane_index() % kWarpColumns;
  int32_t next = work.reader(params, own);
  tile::Cursor<Shared::kStages> at;
  ATTENTILE_NO_UNROLL
  for (int32_t first = 0; first < work.columns; first += Shared::kColumns, at.advance()) {
    const int32_t token = next;
    next = work.reader(params, first + Shared::kColumns + own);
    shared.pipeline.wait_empty(at);
    work.gather_readers<kWarpColumns>(params, first, warp, token, shared.ring.queries[at.stage()],
                                      shared.ring.d_outs[at.stage()],
                                      shared.statistics[at.stage()]);
    ptx::arrive_after_copies(shared.pipeline.full(at));
  }
  ptx::wait_for_copies();
}

template <class Shape>
class KeyGradientConsumer {
 public:
  using Shared = KeyGradientShared<Shape>;

  ATTENTILE_DEVICE KeyGradientConsumer(const KeyGradientParams& params, Shared& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  // The work is found again for the end, which spares the loop its registers.
  ATTENTILE_DEVICE void run(const KeyGradientWork& work) {
    load_keys(work);
    d_k_.clear();
    d_v_.clear();
    const int32_t own_key = work.keys.begin + tile::thread_row(0);
    if (is_second()) at_.advance();
    ATTENTILE_NO_UNROLL
    for (int32_t left = ptx::shuffle(work.columns, 0) - (is_second() ? kColumns : 0); left > 0;
         left -= 2 * kColumns) {
      step(own_key);
      at_.advance();
      at_.advance();
    }
    sync_both();
    if (is_second()) {
      finish(d_k_, 0, d_v_, Shape::kHeadDim / 2, params_.d_v, params_.k.columns, params_.v.columns,
             1);
    } else {
      finish(d_v_, Shape::kHeadDim / 2, d_k_, 0, params_.d_k, 0, params_.k.columns, params_.scale);
    }
  }

 private:
  using Element = typename Shape::Element;
  static constexpr int kColumns = Shared::kColumns;

  ATTENTILE_DEVICE bool is_second() const { return warp_ >= 4; }
  ATTENTILE_DEVICE static void sync_both() {
    ptx::named_barrier_sync(1, 2 * tile::kWarpgroupThreads);
  }

  ATTENTILE_DEVICE void load_keys(const KeyGradientWork& work) {
    const int32_t key = work.keys.begin + 8 * warp_ + ptx::lane_index() % 8;
    const auto copy = [&](auto& target, const RowInput& source) {
      tile::gather_rows<8>(
          target, 8 * warp_,
          key < work.keys.end ? source.row(work.sequence.k_slab, key, work.k_head) : nullptr,
          2 * source.columns);
    };
    copy(shared_.keys, params_.k);
    copy(shared_.values, params_.v);
    ptx::wait_for_copies();
    ptx::fence_async_proxy();
    sync_both();
  }

  ATTENTILE_DEVICE void step(int32_t own_key) {
    shared_.pipeline.wait_full(at_);
    ptx::fence_async_proxy();
    const auto queries = shared_.ring.queries[0].operand().in_stage(at_.stage());
    const auto d_outs = shared_.ring.d_outs[0].operand().in_stage(at_.stage());
    tile::Accumulator<kColumns> weights;
    tile::Accumulator<kColumns> d_scores;
    ptx::wgmma_fence();
    tile::start_a_bt(weights, shared_.keys.operand(), queries);
    tile::start_a_bt(d_scores, shared_.values.operand(), d_outs);
    tile::finish<0>(weights);
    d_scores.pin();

    differentiate_readers(weights, d_scores, shared_.statistics[at_.stage()], own_key,
                          params_.scale);
    tile::Operand<Element, kColumns> rounded_weights;
    tile::Operand<Element, kColumns> rounded_d_scores;
    rounded_weights.round_from(weights);
    rounded_d_scores.round_from(d_scores);
    ptx::wgmma_fence();
    tile::start_a_b(d_v_, rounded_weights, d_outs, true);
    tile::start_a_b(d_k_, rounded_d_scores, queries, true);
    tile::finish<0>(d_k_);
    d_v_.pin();
    shared_.pipeline.release(at_);
  }

  // Hands one gradient's sums to the other consumer, and completes and writes the other gradient.
  template <int kGiven, int kKept>
  ATTENTILE_DEVICE void finish(tile::Accumulator<kGiven>& given, int given_at,
                               tile::Accumulator<kKept>& kept, int kept_at,
                               const attentile_output& gradient, int first_column, int columns,
                               float scale) {
    const int thread = ptx::thread_index() % tile::kWarpgroupThreads;
    ATTENTILE_UNROLL
    for (int i = 0; i < kGiven / 2; ++i) shared_.passed[given_at + i][thread] = given.sums[i];
    sync_both();
    ATTENTILE_UNROLL
    for (int i = 0; i < kKept / 2; ++i) {
      kept.sums[i] = (kept.sums[i] + shared_.passed[kept_at + i][thread]) * scale;
    }
    KeyGradientWork::of_block(params_).store<Element>(params_, kept, gradient, first_column,
                                                      columns);
  }

  const KeyGradientParams& params_;
  Shared& shared_;
  int warp_;
  tile::Cursor<Shared::kStages> at_;
  tile::Accumulator<Shape::kHeadDim> d_k_;
  tile::Accumulator<Shape::kValueDim> d_v_;
};

template <class Shape>
ATTENTILE_KERNEL(3 * tile::kWarpgroupThreads)
void write_key_gradients(const ATTENTILE_GRID_CONSTANT KeyGradientParams params) {
  auto& shared = ptx::shared_storage<KeyGradientShared<Shape>>();
  const int warp = tile::warp_index();
  if (warp == 0 && ptx::elect_one()) {
    shared.pipeline.init(4, tile::kWarpgroupThreads);
    ptx::fence_mbarrier_init();
  }
  ptx::sync_block();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const KeyGradientWork work = KeyGradientWork::of_block(params);
  if (ptx::any_lane(work.keys.empty())) return;
  if (warp < 4) {
    ptx::shrink_registers<40>();
    gather_readers(params, work, shared, warp);
  } else {
    ptx::grow_registers<232>();
    KeyGradientConsumer<Shape>(params, shared, warp - 4).run(work);
  }
}

}  // namespace

Status launch_key_products(ptx::Launch launch, NsaVariant variant,
                           const KeyGradientParams& params) {
  return variant.dispatch<true>([&]<class Shape>(Shape) {
    static_assert(sizeof(KeyGradientShared<Shape>) <= kMostSharedBytes);
    launch.threads = 3 * tile::kWarpgroupThreads;
    launch.shared_bytes = sizeof(KeyGradientShared<Shape>);
    return ptx::launch<write_key_gradients<Shape>>(launch, params);
  });
}

}  // namespace attentile::gpu::hopper
