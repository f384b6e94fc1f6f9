// One of the wide kernel's two output warpgroups: weights times a quarter of V from each of its
// halves.
#pragma once

#include <cstdint>

#include "gpu/decode_params.h"
#include "gpu/decode_results.h"
#include "hopper/wide_shared.h"
#include "ptx/thread.h"
#include "tile/pipeline.h"
#include "tile/product.h"
#include "tile/store.h"

namespace attentile::gpu::hopper {

template <class Config>
class WideOutput {
 public:
  using Shared = WideShared<Config>;

  ATTENTILE_DEVICE WideOutput(const DecodeParams& params, Shared& shared, int warpgroup)
      : params_(params), shared_(shared), first_column_(warpgroup * kQuarter) {}

  ATTENTILE_DEVICE void run() {
    shared_.ring.for_each([&](const DecodeWork& work) {
      at_.advance();  // past Q, which the scorer releases for these warps too
      output_[0].clear();
      output_[1].clear();
      for (int32_t left = work.blocks.size();; --left) {
        if (!params_.values_are_keys) pass_tile();
        add_block();
        if (!ptx::any_lane(left > 1)) break;
        release_second_half();
      }
      const float* scales = shared_.output_scales[at_.extra()];
      const float upper = scales[tile::thread_row(0)];
      const float lower = scales[tile::thread_row(1)];
      release_second_half();
      if (!ptx::any_lane(tile::thread_row(0) < work.rows.size())) return;
      store(work, 0, upper);
      store(work, 1, lower);
    });
  }

 private:
  using Element = typename Config::Element;
  static constexpr int kQuarter = Config::kHalf / 2;
  using Values = tile::SharedOperand<Element, Config::kKeys, kQuarter>;

  ATTENTILE_DEVICE Values own_values(int half) const {
    auto& first = shared_.halves[0].template columns<kQuarter>(first_column_);
    return first.operand().in_stage(2 * at_.half(half).stage());
  }

  ATTENTILE_DEVICE void pass_tile() {
    shared_.wait_for(at_);
    shared_.release(at_);
    at_.advance();
  }

  ATTENTILE_DEVICE void release_second_half() {
    shared_.pipeline.release(at_.half(1));
    at_.advance();
  }

  // Releases the first half as early as can be, since the next keys' second half waits for it.
  ATTENTILE_DEVICE void add_block() {
    const auto weights = shared_.extras[0].operand().in_stage(at_.extra());
    const Values values[] = {own_values(0), own_values(1)};
    ptx::mbarrier_wait(shared_.weighted[weighted_at_.stage()], weighted_at_.parity());
    weighted_at_.advance();
    const float* owed = shared_.owed_factors[at_.extra()];
    const float factors[] = {owed[tile::thread_row(0)], owed[tile::thread_row(1)]};
    if (ptx::any_lane(factors[0] != 1 || factors[1] != 1)) {
      ATTENTILE_UNROLL
      for (auto& quarter : output_) {
        quarter.for_each([&](float& value, int row, int) { value *= factors[row]; });
      }
    }
    output_[0].pin();
    output_[1].pin();
    ptx::wgmma_fence();
    ATTENTILE_UNROLL
    for (int half = 0; half < 2; ++half) tile::start_a_b(output_[half], weights, values[half]);
    tile::finish<1>(output_[0]);
    shared_.pipeline.release(at_.half(0));
    tile::finish<0>(output_[1]);
  }

  ATTENTILE_DEVICE void store(const DecodeWork& work, int row, float scale) {
    const DecodeResults& results = params_.results;
    const int index = tile::thread_row(row);
    const int columns = index < work.rows.size() ? results.value_dim - first_column_ : 0;
    if (ptx::any_lane(work.part_row < 0)) {
      Element* const target =
          output_row<Element>(results, work, params_.splitting.row(work, index)) + first_column_;
      tile::store_row(target, columns, output_[0], row, scale);
      tile::store_row(target + Config::kHalf, columns - Config::kHalf, output_[1], row, scale);
    } else {
      float* const target = part_values(results, work.part_row + index) + first_column_;
      tile::store_sums(target, columns, output_[0], row);
      tile::store_sums(target + Config::kHalf, columns - Config::kHalf, output_[1], row);
    }
  }

  const DecodeParams& params_;
  Shared& shared_;
  int first_column_;
  WideCursor at_;
  tile::Cursor<Shared::kExtras> weighted_at_;
  tile::Accumulator<kQuarter> output_[2];
};

}  // namespace attentile::gpu::hopper
