// A few rows of a tile, and the gradients of their logits against one block of keys after another:
//
//   weight  = min(exp(logit - lse), 1)
//   d_logit = weight * (dropout's factor * (d_out · v) - delta)
#pragma once

#include <algorithm>
#include <cstdint>

#include "cpu/backward_kernel.h"
#include "cpu/convert.h"
#include "cpu/key_block.h"
#include "cpu/logits.h"
#include "cpu/products.h"
#include "cpu/simd.h"

namespace attentile::cpu::ATTENTILE_ISA {

class BackwardStrip {
 public:
  BackwardStrip(const BackwardCall& call, const Tile& tile, Range rows, float* scratch)
      : call_(call),
        d_out_{scratch + call.layout.outputs + rows.begin * call.layout.value_stride, kFullWidth},
        d_logits_(scratch + call.layout.d_logits),
        capped_(scratch + call.layout.capped),
        logits_(call.forward, tile, rows, scratch) {
    logits_.read_rows(call.gradients.d_out, value_dim(), d_out_);
    const attentile_output& lse = call.forward.tensors.lse;
    std::fill_n(pivots_, kFullWidth, kInfinity);
    for (int32_t row = 0; row < logits_.row_count(); ++row) {
      const float value = static_cast<const float*>(lse.data)[logits_.offset(lse.strides, row)];
      if (value != -kInfinity) pivots_[row] = value;
    }
  }

  const Logits<kFullWidth>& rows() const { return logits_; }

  // Computes the rows' deltas, and stores them for later passes. They are summed in the order that
  // d_out · v is, so that the two cancel exactly in a row whose weight lies on one key.
  void write_deltas(float* scratch) {
    const Matrix out{scratch + call_.layout.output_rows, kFullWidth};
    logits_.read_rows(call_.forward.tensors.out, value_dim(), out);
    for (int32_t row = 0; row < kFullWidth; row += kLanes) {
      Floats sums = {};
      for (int32_t at = 0; at < value_dim(); ++at)
        sums += load(out[at] + row) * load(d_out_[at] + row);
      store(deltas_ + row, sums);
    }
    const attentile_input& d_lse = call_.gradients.d_lse;
    for (int32_t row = 0; row < logits_.row_count(); ++row) {
      if (d_lse.data != nullptr) {
        deltas_[row] -= static_cast<const float*>(d_lse.data)[logits_.offset(d_lse.strides, row)];
      }
      call_.deltas[logits_.offset(call_.delta_strides, row)] = deltas_[row];
    }
  }

  void read_deltas() {
    for (int32_t row = 0; row < logits_.row_count(); ++row) {
      deltas_[row] = call_.deltas[logits_.offset(call_.delta_strides, row)];
    }
  }

  // Copies the rows of q or d_out as [row][channel]. Those without weights may hold NaN, and become
  // zeros.
  void copy_rows(const attentile_input& tensor, int32_t channels, Matrix copy) const {
    with_element_type(call_.forward.problem.dtype, [&]<class Element>(Element) {
      const auto* elements = static_cast<const Element*>(tensor.data);
      for (int32_t row = 0; row < logits_.row_count(); ++row) {
        if (pivots_[row] == kInfinity) {
          std::fill_n(copy[row], copy.stride, 0.0F);
        } else {
          widen(elements + logits_.offset(tensor.strides, row), channels, copy[row]);
        }
      }
    });
  }

  // Computes the weights and the logits' gradients, and returns their keys as Logits::compute does.
  // The next three take those keys, and give [key][kFullWidth].
  Range differentiate(KeyBlock& block) {
    const Range keys = logits_.compute(block, capped_);
    if (keys.empty()) return keys;
    multiply_keys<kFullWidth>(d_out_, block.values(keys.begin), keys.size(), value_dim(),
                              d_logits_);
    if (has_dropout()) logits_.drop(keys, d_logits_);
    const float kept_scale = call_.forward.dropout.kept_scale;
    logits_.transform(keys, [&, d_logits = d_logits_](Floats logits, int32_t key, int32_t vector) {
      const int32_t row = vector * kLanes;
      float* at = d_logits + key * kFullWidth + row;
      const Floats weights = Math::exp(minimum(Floats{}, logits - load(pivots_ + row)));
      // Whatever meets a weight of 0 may be NaN.
      store(at, weights == 0 ? Floats{} : weights * (load(at) * kept_scale - load(deltas_ + row)));
      return weights;
    });
    return keys;
  }

  const float* d_logits() const { return d_logits_; }

  // Takes d_logits back through the softcap, in place. That leaves only the scale to apply.
  float* d_scores(Range keys) {
    const float softcap = call_.forward.score.softcap;
    if (softcap == 0) return d_logits_;
    for (int32_t at = 0; at < keys.size() * kFullWidth; at += kLanes) {
      const Floats tanh = load(capped_ + at) / softcap;
      const Floats d_logits = load(d_logits_ + at);
      store(d_logits_ + at, d_logits == 0 ? Floats{} : d_logits * (1 - tanh * tanh));
    }
    return d_logits_;
  }

  // The weights that dropout keeps, not yet scaled up.
  const float* kept_weights(Range keys) {
    if (has_dropout()) logits_.drop(keys, logits_.data());
    return logits_.data();
  }

 private:
  int32_t value_dim() const { return static_cast<int32_t>(call_.forward.problem.value_dim); }
  bool has_dropout() const { return call_.forward.dropout.seed != nullptr; }

  const BackwardCall& call_;
  Matrix d_out_;  // [channel][row]
  float* d_logits_;
  float* capped_;
  Logits<kFullWidth> logits_;
  float pivots_[kFullWidth];  // the LSE; infinite for a spare row, or one without weights
  float deltas_[kFullWidth] = {};
};

}  // namespace attentile::cpu::ATTENTILE_ISA
