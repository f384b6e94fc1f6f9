// What a consumer of the 8-bit kernel adds up: each row's weighted values, and its weights.
//
// FP8 tensor cores keep 13 bits of a sum. So theirs takes only a run of blocks, and then joins a
// total in FP32. The totals lie in shared memory, which leaves the registers to a third consumer.
#pragma once

#include <cstdint>

#include "gpu/fp8_images.h"
#include "hopper/fp8_shared.h"
#include "ptx/global.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/bytes.h"
#include "tile/fp8_softmax.h"
#include "tile/product.h"
#include "tile/registers.h"

namespace attentile::gpu::hopper {

template <class Config>
class Fp8Sums {
 public:
  static constexpr int kThreadRows = tile::kThreadRows;
  static constexpr int kWidth = Config::kWidth;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kProducts = Config::kRepairs ? 2 : 1;  // that start() starts

  ATTENTILE_DEVICE Fp8Sums(Fp8Shared<Config>& shared, int warp) : shared_(shared), warp_(warp) {}

  ATTENTILE_DEVICE void clear() {
    has_totals_ = false;
    if constexpr (Config::kRepairs) {
      repairs_.clear();
      repaired_weight_[0] = repaired_weight_[1] = 0;
    }
  }

  // Turns a block into the weights of the next start(), and calls midway() among them. The branch
  // on either side keeps the assembler from moving exponentials past it.
  template <class Midway>
  ATTENTILE_DEVICE void weigh(tile::ScaledScores<kKeys>& block, const tile::Fp8Softmax& softmax,
                              const Fp8Params& params, Midway midway) {
    weigh_words<0, Config::kWordsInTurn>(block, softmax, params.bit_exp);
    midway();
    weigh_words<Config::kWordsInTurn, kKeys / 8>(block, softmax, params.bit_exp);
    if constexpr (Config::kRepairs) {
      softmax.find_residuals(block, weights_, params.repair_tau, repaired_weight_);
      residuals_.round_from(block.scores);
    }
  }

  ATTENTILE_DEVICE void start(uint32_t stage, bool accumulate) {
    tile::start_a_bt(run_, weights_, tile::ByteOperand(shared_.v[stage]), accumulate);
    if constexpr (Config::kRepairs) {
      tile::start_a_b(repairs_, residuals_, shared_.wide_v[0].operand().in_stage(stage), true);
    }
  }

  ATTENTILE_DEVICE void finish() {
    tile::finish<0>(run_);
    if constexpr (Config::kRepairs) repairs_.pin();
  }

  // The totals catch up when they are next read.
  ATTENTILE_DEVICE void rescale(const float (&factor)[kThreadRows]) {
    const auto multiply = [&](float& sum, int row, int) { sum *= factor[row]; };
    run_.for_each(multiply);
    if constexpr (Config::kRepairs) {
      repairs_.for_each(multiply);
      repaired_weight_[0] *= factor[0];
      repaired_weight_[1] *= factor[1];
    }
  }

  // Afterwards the tensor cores' sum must start afresh.
  ATTENTILE_DEVICE void move_to_totals(const tile::Fp8Softmax& softmax) {
    add_totals(softmax);
    const int lane = ptx::lane_index();
    ATTENTILE_UNROLL
    for (int i = 0; i < kWidth / 8; ++i) {
      const float* four = &run_.sums[4 * i];
      shared_.totals[warp_][i][lane] = {{four[0], four[1], four[2], four[3]}};
    }
    const float own_weight = lane % 2 == 0 ? weight(0) : weight(1);
    const float own_offset = lane % 2 == 0 ? softmax.offset(0) : softmax.offset(1);
    total_state_ = lane % 4 < 2 ? own_weight : own_offset;
    has_totals_ = true;
  }

  // The totals of a relay's first leg become those of its second.
  ATTENTILE_DEVICE void hand_over(const Relays& relays, int32_t relay) const {
    tile::FourSlots* const baton = own_part(relays, relay);
    ATTENTILE_UNROLL
    for (int i = 0; i < kWidth / 8; ++i) {
      baton[i * tile::kWarpThreads] = shared_.totals[warp_][i][ptx::lane_index()];
    }
    baton[kWidth / 8 * tile::kWarpThreads].at[0] = total_state_;
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::signal(&relays.signals[relay]);
  }

  ATTENTILE_DEVICE void take_over(const Relays& relays, int32_t relay, tile::Fp8Softmax& softmax) {
    const tile::FourSlots* const baton = own_part(relays, relay);
    total_state_ = baton[kWidth / 8 * tile::kWarpThreads].at[0];
    ATTENTILE_UNROLL
    for (int i = 0; i < kWidth / 8; ++i) {
      shared_.totals[warp_][i][ptx::lane_index()] = baton[i * tile::kWarpThreads];
    }
    has_totals_ = true;
    softmax.resume({state_of(2), state_of(3)});
  }

  // Ends a work: values() and weight() then hold everything.
  ATTENTILE_DEVICE void gather(const tile::Fp8Softmax& softmax) {
    add_totals(softmax);
    if constexpr (Config::kRepairs) {
      repairs_.for_each([&](float& sum, int row, int slot) { run_.at(row, slot) += sum; });
      weight(0) += tile::quad_sum(repaired_weight_[0]);
      weight(1) += tile::quad_sum(repaired_weight_[1]);
    }
  }

  ATTENTILE_DEVICE tile::Accumulator<kWidth>& values() { return run_.template columns<kWidth>(0); }
  ATTENTILE_DEVICE float& weight(int row) { return run_.at(row, kWidth / 4); }

 private:
  template <int kBegin, int kEnd>
  ATTENTILE_DEVICE void weigh_words(tile::ScaledScores<kKeys>& block,
                                    const tile::Fp8Softmax& softmax, bool by_bits) {
    if (by_bits) {
      weights_.template fill<kBegin, kEnd>(
          [&](int row, int slot) { return softmax.weights_by_bits(block, row, slot); });
    } else {
      weights_.template fill<kBegin, kEnd>(
          [&](int row, int slot) { return softmax.weights(block, row, slot); });
    }
  }

  ATTENTILE_DEVICE tile::FourSlots* own_part(const Relays& relays, int32_t relay) const {
    constexpr int kOfWarp = Relays::baton_floats(kWidth) / 4 * tile::kWarpThreads;
    return reinterpret_cast<tile::FourSlots*>(relays.batons) +
           (relay * Config::kConsumerWarps + warp_) * kOfWarp + ptx::lane_index();
  }

  ATTENTILE_DEVICE float state_of(int index) const {
    return ptx::shuffle(total_state_, ptx::lane_index() / 4 * 4 + index);
  }

  ATTENTILE_DEVICE void add_totals(const tile::Fp8Softmax& softmax) {
    if (!has_totals_) return;
    const int lane = ptx::lane_index();
    float factor[kThreadRows];
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      factor[row] = ptx::exp2(softmax.offset(row) - state_of(2 + row));
      weight(row) = ptx::fma(state_of(row), factor[row], weight(row));
    }
    ATTENTILE_UNROLL
    for (int i = 0; i < kWidth / 8; ++i) {
      const tile::FourSlots four = shared_.totals[warp_][i][lane];
      ATTENTILE_UNROLL
      for (int j = 0; j < 4; ++j) {
        run_.sums[4 * i + j] = ptx::fma(four.at[j], factor[j / 2], run_.sums[4 * i + j]);
      }
    }
  }

  Fp8Shared<Config>& shared_;
  int warp_;  // among the consumers'
  tile::Fp8Operand<kKeys> weights_;
  tile::Accumulator<kWidth + kRowsOfOnes> run_;
  bool has_totals_;
  // Registers are short, so a quad's lanes hold one number each: the two rows' total weights, and
  // then the softmax's offsets when the totals were stored.
  float total_state_;

  // What rounding took from the weights. Their BF16 product does not truncate.
  tile::Operand<Bf16, kKeys> residuals_;
  tile::Accumulator<kWidth> repairs_;
  float repaired_weight_[kThreadRows];  // of this thread's residuals only
};

}  // namespace attentile::gpu::hopper
