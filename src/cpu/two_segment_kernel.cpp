// Two-segment attention for some rows of one batch item, with a row in each lane.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cpu/products.h"
#include "cpu/simd.h"
#include "cpu/two_segment.h"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

constexpr int32_t kKeys = TwoSegmentScratch::kKeys;

template <int32_t kWidth>
class TwoSegmentStrip {
 public:
  TwoSegmentStrip(const TwoSegmentCall& call, int32_t batch, Range rows, TwoSegmentScratch& scratch)
      : call_(call),
        batch_(batch),
        rows_(rows),
        channels_(narrow(call.problem.head_dim)),
        scratch_(scratch) {}

  void run() {
    read_queries();
    std::fill_n(scratch_.outputs, channels_ * kWidth, 0.0F);
    std::fill_n(highest_, kVectors, splat(-kInfinity));
    const int32_t end = call_.rows.keys_end(rows_.end - 1);
    for (int32_t first = 0; first < end; first += kKeys) {
      const Range keys{first, lesser(first + kKeys, end)};
      Floats decay[kVectors];
      find_logits(keys);
      update_softmax(keys.size(), decay);
      add_values(keys, decay);
    }
    for (int32_t row = 0; row < rows_.size(); ++row) write_row(row);
  }

 private:
  static constexpr int32_t kVectors = kWidth / kLanes;
  static constexpr int32_t kStep = kProductStep<kWidth>;
  static_assert(kWidth <= TwoSegmentScratch::kRows && kKeys % kStep == 0 && kKeys % kLanes == 0);

  void read_queries() {
    std::fill_n(scratch_.queries, channels_ * kWidth, 0.0F);
    with_element_type(call_.problem.dtype, [&]<class Element>(Element) {
      for (int32_t row = 0; row < rows_.size(); ++row) {
        const auto* q = call_.rows.query<Element>(batch_, rows_.begin + row);
        for (int32_t channel = 0; channel < channels_; ++channel) {
          scratch_.queries[channel * kWidth + row] = to_float(q[channel]);
        }
      }
    });
  }

  // Into the block: each key's channels or, if `transposed`, each channel's keys.
  Matrix read_block(const attentile_input& tensor, Range keys, bool transposed) const {
    const Matrix block{scratch_.block, transposed ? kKeys : channels_};
    const int64_t stride = transposed ? tensor.strides.head : tensor.strides.token;
    with_element_type(call_.problem.dtype, [&]<class Element>(Element) {
      const Element* first = static_cast<const Element*>(tensor.data) +
                             offset_of(tensor.strides, batch_, keys.begin, 0);
      for (int32_t line = 0; line < (transposed ? channels_ : keys.size()); ++line) {
        widen(first + line * stride, transposed ? keys.size() : channels_, block[line]);
      }
    });
    return block;
  }

  void find_logits(Range keys) {
    const Matrix block = read_block(call_.k, keys, false);
    const int32_t padded = round_up(keys.size(), kStep);
    std::fill(block[keys.size()], block[padded], 0.0F);
    multiply_keys<kWidth>({scratch_.queries, kWidth}, block, padded, channels_, scratch_.weights);
    for (int32_t at = 0; at < keys.size() * kWidth; at += kLanes) {
      store(scratch_.weights + at, load(scratch_.weights + at) * call_.problem.scale);
    }
    const int32_t first_of_window = greater(keys.begin, call_.rows.window_begin());
    if (first_of_window >= keys.end) return;
    for (int32_t row = 0; row < rows_.size(); ++row) {
      const float bias = call_.rows.window_bias(batch_, rows_.begin + row);
      const int32_t end = call_.rows.keys_end(rows_.begin + row);
      for (int32_t key = first_of_window; key < keys.end; ++key) {
        float& logit = scratch_.weights[(key - keys.begin) * kWidth + row];
        logit = key < end ? logit + bias : -kInfinity;
      }
    }
  }

  // Turns the logits into weights, and sets `decay` to the factor by which earlier weights shrink.
  void update_softmax(int32_t count, Floats* decay) {
    for (int32_t vector = 0; vector < kVectors; ++vector) {
      const Matrix logits{scratch_.weights + vector * kLanes, kWidth};
      Floats top = highest_[vector];
      for (int32_t key = 0; key < count; ++key) top = maximum(load(logits[key]), top);
      const Floats pivot = top == -kInfinity ? Floats{} : top;
      Floats sum{};
      for (int32_t key = 0; key < count; ++key) {
        const Floats weight = Math::exp(load(logits[key]) - pivot);
        store(logits[key], weight);
        sum += weight;
      }
      decay[vector] = Math::exp(highest_[vector] - pivot);
      sums_[vector] = sums_[vector] * decay[vector] + sum;
      highest_[vector] = top;
    }
  }

  void add_values(Range keys, const Floats* decay) {
    const bool transposed = is_transposed(call_.v);
    const Matrix block = read_block(call_.v, keys, transposed);
    const ptrdiff_t channel_step = transposed ? block.stride : 1;
    const ptrdiff_t key_step = transposed ? 1 : block.stride;
    for (int32_t first = 0; first < channels_; first += kStep) {
      multiply<kStep, kVectors>(
          block.data + first * channel_step, channel_step, key_step, {scratch_.weights, kWidth},
          keys.size(), [&](int32_t channel, int32_t vector, Floats sum) {
            float* output = scratch_.outputs + (first + channel) * kWidth + vector * kLanes;
            store(output, load(output) * decay[vector] + sum);
          });
    }
  }

  void write_row(int32_t row) const {
    const float factor =
        call_.rows.finish<Math>(batch_, rows_.begin + row, highest_[row / kLanes][row % kLanes],
                                sums_[row / kLanes][row % kLanes], true);
    with_element_type(call_.problem.dtype, [&]<class Element>(Element) {
      auto* out = call_.rows.output<Element>(batch_, rows_.begin + row);
      for (int32_t channel = 0; channel < channels_; ++channel) {
        out[channel] = from_float<Element>(scratch_.outputs[channel * kWidth + row] * factor);
      }
    });
  }

  const TwoSegmentCall& call_;
  int32_t batch_;
  Range rows_;
  int32_t channels_;
  TwoSegmentScratch& scratch_;
  Floats highest_[kVectors]{};
  Floats sums_[kVectors]{};
};

}  // namespace

void attend_two_segments(const TwoSegmentCall& call, int32_t batch, Range rows,
                         TwoSegmentScratch& scratch) {
  for (int32_t first = rows.begin; first < rows.end; first += 2 * kLanes) {
    const Range strip{first, lesser(first + 2 * kLanes, rows.end)};
    if (strip.size() > kLanes) {
      TwoSegmentStrip<2 * kLanes>(call, batch, strip, scratch).run();
    } else {
      TwoSegmentStrip<kLanes>(call, batch, strip, scratch).run();
    }
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA
