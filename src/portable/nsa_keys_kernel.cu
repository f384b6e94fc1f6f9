// d_k and d_v of NSA's selection attention, on mma.sync. A block takes one span of 64 keys, with 16
// to a warp, and goes through the rows that read it, whose next 32 it gathers meanwhile.
#include <cstdint>

#include "gpu/device.h"
#include "gpu/nsa_key_work.h"
#include "gpu/weights.h"
#include "portable/products.h"
#include "ptx/driver.h"
#include "tile/gather.h"
#include "tile/softmax.h"
#include "tile/store.h"

namespace attentile::gpu::portable {
namespace {

constexpr int kKeys = BlockSpans::kMostKeys;
constexpr int kWarps = kKeys / kWarpRows;
constexpr int kColumns = 32;

template <class Shape>
struct Shared {
  template <int kRows, int kWidth>
  using Tile = tile::SharedTile<typename Shape::Element, kRows, kWidth>;

  Tile<kKeys, Shape::kHeadDim> keys;
  Tile<kKeys, Shape::kValueDim> values;
  Tile<kColumns, Shape::kHeadDim> queries[2];
  Tile<kColumns, Shape::kValueDim> d_outs[2];
  SelectionStatistics statistics[2][kColumns];
};

template <class Shape>
class KeyGradients {
 public:
  ATTENTILE_DEVICE KeyGradients(const KeyGradientParams& params, const KeyGradientWork& work)
      : params_(params), work_(work) {}

  ATTENTILE_DEVICE void run() {
    if (work_.columns > 0) {
      start_keys();
      start_readers(0, 0);
    }
    for (int32_t first = 0, stage = 0; first < work_.columns; first += kColumns, stage ^= 1) {
      ptx::wait_for_copies();
      ptx::sync_block();
      if (first + kColumns < work_.columns) start_readers(first + kColumns, stage ^ 1);
      add_step(stage);
    }
    d_k_.for_each([&](float& sum, int, int) { sum *= params_.scale; });
    work_.store<Element>(params_, d_k_, params_.d_k, 0, params_.k.columns);
    work_.store<Element>(params_, d_v_, params_.d_v, params_.k.columns, params_.v.columns);
  }

 private:
  using Element = typename Shape::Element;

  ATTENTILE_DEVICE static Shared<Shape>& shared() { return ptx::shared_storage<Shared<Shape>>(); }
  ATTENTILE_DEVICE int first_key() const { return warp_ * kWarpRows; }

  ATTENTILE_DEVICE void start_keys() const {
    const int32_t key = work_.keys.begin + first_key() + ptx::lane_index() % kWarpRows;
    const auto copy = [&](auto& target, const RowInput& source) {
      tile::gather_rows<kWarpRows>(
          target, first_key(),
          key < work_.keys.end ? source.row(work_.sequence.k_slab, key, work_.k_head) : nullptr,
          2 * source.columns);
    };
    copy(shared().keys, params_.k);
    copy(shared().values, params_.v);
  }

  ATTENTILE_DEVICE void start_readers(int32_t first, int stage) const {
    constexpr int kShare = kColumns / kWarps;
    const int32_t token =
        work_.reader(params_, first + warp_ * kShare + ptx::lane_index() % kShare);
    work_.gather_readers<kShare>(params_, first, warp_, token, shared().queries[stage],
                                 shared().d_outs[stage], shared().statistics[stage]);
  }

  ATTENTILE_DEVICE void add_step(int stage) {
    tile::Accumulator<kColumns> weights{};
    tile::Accumulator<kColumns> d_scores{};
    add_a_bt(alone(weights), shared().keys, first_key(), shared().queries[stage], 0);
    add_a_bt(alone(d_scores), shared().values, first_key(), shared().d_outs[stage], 0);
    differentiate_readers(weights, d_scores, shared().statistics[stage],
                          work_.keys.begin + first_key() + row_in_warp(0), params_.scale);
    tile::Operand<Element, kColumns> rounded;
    rounded.round_from(weights);
    add_a_b(alone(d_v_), alone(rounded), shared().d_outs[stage]);
    rounded.round_from(d_scores);
    add_a_b(alone(d_k_), alone(rounded), shared().queries[stage]);
  }

  const KeyGradientParams& params_;
  const KeyGradientWork& work_;
  int warp_ = tile::warp_index();
  tile::Accumulator<Shape::kHeadDim> d_k_{};
  tile::Accumulator<Shape::kValueDim> d_v_{};
};

template <class Shape>
ATTENTILE_KERNEL(kWarps* kWarpThreads)
void write_key_gradients(const ATTENTILE_GRID_CONSTANT KeyGradientParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const KeyGradientWork work = KeyGradientWork::of_block(params);
  if (!ptx::any_lane(work.keys.empty())) KeyGradients<Shape>(params, work).run();
}

}  // namespace

Status launch_key_products(ptx::Launch launch, NsaVariant variant,
                           const KeyGradientParams& params) {
  return variant.dispatch<false>([&]<class Shape>(Shape) {
    static_assert(sizeof(Shared<Shape>) <= kLeastSharedBytes);
    launch.threads = kWarps * kWarpThreads;
    launch.shared_bytes = sizeof(Shared<Shape>);
    return ptx::launch<write_key_gradients<Shape>>(launch, params);
  });
}

}  // namespace attentile::gpu::portable
