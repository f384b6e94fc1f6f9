// The warps of NSA's selection kernels that each hold 16 rows: their output, or their d_q.
#pragma once

#include <cstdint>

#include "gpu/nsa_params.h"
#include "gpu/nsa_walk.h"
#include "gpu/weights.h"
#include "ptx/global.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/load.h"
#include "tile/masking.h"
#include "tile/softmax.h"
#include "tile/store.h"
#include "tile/warp_product.h"

namespace attentile::gpu {

// `Own` starts a work, visits each kKeys of the spans that the warp wants, and finishes the work.
template <class Shape, int kKeys, class Own>
class SelectionRows {
 public:
  using Shared = SelectionShared<Shape>;

  ATTENTILE_DEVICE void run() {
    Own& own = static_cast<Own&>(*this);
    wait();
    SelectionWork next = take_work();
    while (ptx::any_lane(!next.tokens.empty())) {
      ptx::sync_warp();
      if (ptx::elect_one()) shared_.works[warp_] = next;
      ptx::sync_warp();
      own.start();
      for (uint32_t warps = wait(); (warps & SelectionStep::kOpensWork) == 0; warps = wait()) {
        if ((warps >> warp_ & 1U) != 0) visit_span((warps & SelectionStep::kIsPlain) != 0);
        release();
      }
      next = take_work();
      own.finish();
    }
  }

 protected:
  using Element = typename Shape::Element;
  using Scores = tile::Accumulator<kKeys>;

  struct Row : RowIndex {
    bool exists;
  };

  ATTENTILE_DEVICE const SelectionWork& work() const { return shared_.works[warp_]; }

  // One that the work does not use stands in for its last token.
  ATTENTILE_DEVICE Row own_row(int row) const {
    const RowIndex in_tile =
        params_.schedule.tiling.rows.row(warp_ * tile::kWarpRows + ptx::lane_index() / 4 + 8 * row);
    const int32_t token = work().tokens.begin + in_tile.token;
    const bool exists = Range{0, work().tokens.end}.contains(token);
    return {{exists ? token : work().tokens.end - 1, work().head + in_tile.head}, exists};
  }

  template <class Value, class Tensor>
  ATTENTILE_DEVICE Value* row_in(const Tensor& tensor, const Row& row) const {
    return static_cast<Value*>(tensor.data) +
           offset_of(tensor.strides, work().sequence.q_slab, row.token, row.head);
  }

  template <int kColumns>
  ATTENTILE_DEVICE tile::LoadedRow<kColumns> request(const RowInput& source, const Row& row) const {
    return {row_in<const Element>(source.tensor, row), row.exists ? source.columns : 0};
  }

  template <int kColumns>
  ATTENTILE_DEVICE void load(tile::Operand<Element, kColumns>& target,
                             const RowInput& source) const {
    auto upper = request<kColumns>(source, own_row(0));
    auto lower = request<kColumns>(source, own_row(1));
    upper.place(target, 0);
    lower.place(target, 1);
  }

  ATTENTILE_DEVICE auto& keys() { return shared_.k[at_.stage()]; }
  ATTENTILE_DEVICE auto& values() { return shared_.v[at_.stage()]; }

  // Those from row `first` of the tile, with hidden ones at -inf.
  ATTENTILE_DEVICE void score(Scores& scores, int first, uint32_t hidden) {
    scores.clear();
    tile::warp_a_bt<false>(scores, queries_, keys(), first);
    if (!ptx::any_lane(hidden != 0)) return;
    scores.for_each([&](float& score, int row, int slot) {
      if ((hidden >> first / 4 & 1U << (kRowSlots * row + slot)) != 0) score = -kInfinity;
    });
  }

  const SelectionParams& params_;
  tile::Operand<Element, Shape::kHeadDim> queries_;

 private:
  friend Own;
  static constexpr int kRowSlots = Shared::kKeys / 4;

  ATTENTILE_DEVICE SelectionRows(const SelectionParams& params, Shared& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  ATTENTILE_DEVICE const SelectionStep& step() const { return shared_.steps[at_.stage()]; }

  ATTENTILE_DEVICE uint32_t wait() {
    shared_.pipeline.wait_full(at_);
    return ptx::shuffle(step().warps, 0);
  }

  ATTENTILE_DEVICE void release() {
    shared_.pipeline.release(at_);
    at_.advance();
  }

  ATTENTILE_DEVICE SelectionWork take_work() {
    const SelectionWork next = step().work;
    release();
    return next;
  }

  ATTENTILE_DEVICE void visit_span(bool is_plain) {
    const uint32_t hidden = is_plain ? 0 : ~visible_slots();
    ATTENTILE_NO_UNROLL
    for (int first = 0; first < params_.spans.keys(); first += kKeys) {
      static_cast<Own&>(*this).visit(first, hidden);
    }
  }

  // Where a warp has several tokens, each quad searches its rows' lists.
  ATTENTILE_DEVICE bool lists_block(const Row& row, int32_t keys_end) const {
    if (params_.schedule.tiling.rows.heads.value() % tile::kWarpRows == 0) return true;
    bool found = false;
    ATTENTILE_NO_UNROLL
    for (int32_t place = tile::lane_in_quad(); place < params_.lists.count().value(); place += 4) {
      found |= params_.lists.block(work().sequence.q_slab, row.token, work().k_head, place,
                                   keys_end) == step().block;
    }
    return (ptx::ballot(found) >> (ptx::lane_index() & ~3) & 15U) != 0;
  }

  // A bit for each of the thread's slots of the span: 16 of its first row, then 16 of its second.
  ATTENTILE_DEVICE uint32_t visible_slots() const {
    uint32_t visible = 0;
    ATTENTILE_NO_UNROLL
    for (int index = 0; index < tile::kThreadRows; ++index) {
      const Row row = own_row(index);
      const int32_t end = params_.schedule.tiling.band.keys_of(work().sequence, row.token).end;
      const Range seen = step().keys.intersect({0, lists_block(row, end) ? end : 0});
      const auto before = [&](int32_t key) {
        return ptx::low_bits(tile::slots_before(key - step().first_key));
      };
      visible |= (before(seen.end) & ~before(seen.begin)) << kRowSlots * index;
    }
    if ((step().lost[0] | step().lost[1]) == 0) return visible;
    ATTENTILE_NO_UNROLL
    for (int slot = 0; slot < kRowSlots; ++slot) {
      const int key = tile::first_column() + tile::slot_offset(slot);
      visible &= ~((step().lost[key / 32] >> key % 32 & 1U) * (1U << kRowSlots | 1U) << slot);
    }
    return visible;
  }

  Shared& shared_;
  int warp_;
  tile::Cursor<Shared::kStages> at_;
};

template <class Shape, int kKeys = (Shape::kHeadDim > 128  ? 16
                                    : Shape::kHeadDim > 64 ? 32
                                                           : 64)>
class SelectionOutput : public SelectionRows<Shape, kKeys, SelectionOutput<Shape, kKeys>> {
 public:
  static constexpr int kWarps = selection_warps(Shape::kHeadDim, false);

  ATTENTILE_DEVICE SelectionOutput(const SelectionParams& params, SelectionShared<Shape>& shared,
                                   int warp)
      : Base(params, shared, warp) {}

  ATTENTILE_DEVICE void start() {
    this->load(queries_, params_.q);
    softmax_.clear();
    output_.clear();
    largest_[0] = largest_[1] = -kInfinity;
  }

  ATTENTILE_DEVICE void visit(int first, uint32_t hidden) {
    typename Base::Scores scores;
    this->score(scores, first, hidden);
    ATTENTILE_UNROLL
    for (int row = 0; row < tile::kThreadRows; ++row) {
      largest_[row] = ptx::max(largest_[row], tile::thread_max(scores, row));
    }
    softmax_.update(scores, params_.scale);
    if (softmax_.owes_rescale()) softmax_.rescale(output_);
    softmax_.exponentiate(scores, params_.scale);
    tile::Operand<Element, kKeys> weights;
    weights.round_from(scores);
    tile::warp_a_b<false>(output_, weights, this->values(), first);
  }

  ATTENTILE_DEVICE void finish() {
    finish_row(0);
    finish_row(1);
  }

 private:
  using Base = SelectionRows<Shape, kKeys, SelectionOutput>;
  using Base::params_;
  using Base::queries_;
  using typename Base::Element;
  using typename Base::Row;

  ATTENTILE_DEVICE void finish_row(int index) {
    const Row row = this->own_row(index);
    const RowResult result = softmax_.finish(index, -kInfinity, params_.scale);
    store_float(params_.lse, row, result.lse);
    store_float(params_.nsa.max_logits, row,
                tile::quad_max(largest_[index]) * params_.scale.to_logit);
    const bool is_gated = params_.nsa.gates.data != nullptr;
    if (is_gated) join_branches(row, index, result.output_scale);
    store(params_.out, row, index, is_gated ? 1 : result.output_scale);
  }

  ATTENTILE_DEVICE void store_float(const attentile_output& tensor, const Row& row,
                                    float value) const {
    if (tensor.data == nullptr) return;
    ptx::store_if(row.exists && tile::lane_in_quad() == 0,
                  this->template row_in<float>(tensor, row), value);
  }

  ATTENTILE_DEVICE void store(const attentile_output& tensor, const Row& row, int index,
                              float scale) {
    tile::store_row(this->template row_in<Element>(tensor, row), row.exists ? params_.v.columns : 0,
                    output_, index, scale);
  }

  ATTENTILE_DEVICE auto request_branch(const attentile_input& output, const Row& row) const {
    return this->template request<Shape::kValueDim>(
        {output, output.data != nullptr ? params_.v.columns : 0}, row);
  }

  ATTENTILE_DEVICE void join_branches(const Row& row, int index, float output_scale) {
    const attentile_nsa_selection_tensors& nsa = params_.nsa;
    const float* gates = this->template row_in<const float>(nsa.gates, row);
    auto compression = request_branch(nsa.compression_out, row);
    auto window = request_branch(nsa.window_out, row);
    const float factor = output_scale * gates[kSelectionBranch];
    if (nsa.selection_out.data != nullptr) store(nsa.selection_out, row, index, output_scale);
    ATTENTILE_UNROLL
    for (int slot = 0; slot < output_.kSlots; ++slot) output_.at(index, slot) *= factor;
    if (nsa.compression_out.data != nullptr) {
      compression.template add_to<Element>(output_, index, gates[kCompressionBranch]);
    }
    if (nsa.window_out.data != nullptr) {
      window.template add_to<Element>(output_, index, gates[kWindowBranch]);
    }
  }

  tile::OnlineSoftmax softmax_;
  float largest_[tile::kThreadRows];
  tile::Accumulator<Shape::kValueDim> output_;
};

template <class Shape, int kKeys = (Shape::kHeadDim > 64 ? 16 : 32)>
class SelectionQueryGradient
    : public SelectionRows<Shape, kKeys, SelectionQueryGradient<Shape, kKeys>> {
 public:
  static constexpr int kWarps = selection_warps(Shape::kHeadDim, true);

  ATTENTILE_DEVICE SelectionQueryGradient(const SelectionParams& params,
                                          SelectionShared<Shape>& shared, int warp)
      : Base(params, shared, warp) {}

  ATTENTILE_DEVICE void start() {
    const int index = tile::lane_in_quad() % tile::kThreadRows;
    const auto row = this->own_row(index);
    const SelectionStatistics own =
        params_.statistics_of(this->work().sequence.q_slab, row.token, row.head);
    this->load(queries_, params_.q);
    this->load(d_outs_, params_.d_out);
    if (tile::lane_in_quad() == index) statistics(index) = {own.lse, own.delta};
    ptx::sync_warp();
    d_q_.clear();
  }

  ATTENTILE_DEVICE void visit(int first, uint32_t hidden) {
    typename Base::Scores scores;
    typename Base::Scores d_scores;
    d_scores.for_each([&](float& value, int row, int) { value = -statistics(row).delta; });
    tile::warp_a_bt<false>(d_scores, d_outs_, this->values(), first);
    this->score(scores, first, hidden);
    d_scores.for_each([&](float& value, int row, int slot) {
      value *= weight_of(tile::rounded_product(scores.at(row, slot), params_.scale.to_logit),
                         statistics(row).lse);
    });
    tile::Operand<Element, kKeys> rounded;
    rounded.round_from(d_scores);
    tile::warp_a_b<false>(d_q_, rounded, this->keys(), first);
  }

  ATTENTILE_DEVICE void finish() {
    ATTENTILE_UNROLL
    for (int index = 0; index < tile::kThreadRows; ++index) {
      const auto row = this->own_row(index);
      tile::store_row(this->template row_in<Element>(params_.out, row),
                      row.exists ? params_.q.columns : 0, d_q_, index, params_.scale.to_logit);
    }
  }

 private:
  using Base = SelectionRows<Shape, kKeys, SelectionQueryGradient>;
  using Base::params_;
  using Base::queries_;
  using typename Base::Element;

  // The registers are all taken.
  ATTENTILE_DEVICE RowStatistics& statistics(int row) const {
    return this->shared_.statistics[this->warp_][ptx::lane_index() / 4][row];
  }

  tile::Operand<Element, Shape::kValueDim> d_outs_;
  tile::Accumulator<Shape::kHeadDim> d_q_;
};

}  // namespace attentile::gpu
