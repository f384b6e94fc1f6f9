// NSA's selection for the heads of one token, with a head in each lane.
#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <span>

#include "core/score.h"
#include "cpu/nsa.h"
#include "cpu/products.h"
#include "cpu/simd.h"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

constexpr int32_t kHeads = NsaScratch::kHeads;
constexpr int32_t kWidth = NsaScratch::kWidth;
constexpr int32_t kVectors = kHeads / kLanes;

class Strip {
 public:
  Strip(const TokenGroup& group, int32_t first, NsaScratch& scratch)
      : group_(group),
        problem_(group.problem),
        first_head_(group.first_head() + first),
        heads_(lesser(kHeads, group.problem.group() - first)),
        head_dim_(narrow(problem_.head_dim)),
        value_dim_(narrow(problem_.value_dim)),
        scratch_(scratch) {
    for (int32_t head = 0; head < heads_; ++head) {
      read(group.tensors.q, head, head_dim_, scratch.query_rows + head * kWidth);
    }
    transpose(scratch.query_rows, head_dim_, scratch.queries);
  }

  void add_weights(int32_t seen, float* totals) {
    read_lses();
    remake_huge_lses(seen);
    for (int32_t first = 0; first < seen; first += NsaScratch::kKeys) {
      const Range keys{first, lesser(first + NsaScratch::kKeys, seen)};
      find_weights(keys);
      for (int32_t key = 0; key < keys.size(); ++key) {
        const float* weights = scratch_.weights + key * kHeads;
        totals[first + key] += std::accumulate(weights, weights + heads_, 0.0F);
      }
    }
  }

  void attend(const SelectionTensors& tensors, std::span<const Range> spans) {
    Floats highest[kVectors];
    Floats sums[kVectors]{};
    std::fill_n(highest, kVectors, splat(-kInfinity));
    std::fill_n(scratch_.outputs, round_up(value_dim_, kMaxLanes) * kHeads, 0.0F);
    for (const Range keys : spans) {
      find_logits(keys);
      Floats decay[kVectors];
      for (int32_t vector = 0; vector < kVectors; ++vector) {
        const Matrix logits{scratch_.weights + vector * kLanes, kHeads};
        Floats top = highest[vector];
        for (int32_t key = 0; key < keys.size(); ++key) top = maximum(load(logits[key]), top);
        const Floats pivot = top == -kInfinity ? Floats{} : top;
        decay[vector] = Math::exp(highest[vector] - pivot);
        highest[vector] = top;
        sums[vector] *= decay[vector];
        for (int32_t key = 0; key < keys.size(); ++key) {
          const Floats weight = Math::exp(load(logits[key]) - pivot);
          store(logits[key], weight);
          sums[vector] += weight;
        }
      }
      multiply_values<kHeads>(scratch_.weights, read_values(keys), keys.size(), value_dim_, decay,
                              {scratch_.outputs, kHeads});
    }
    for (int32_t head = 0; head < heads_; ++head) {
      write_result(tensors, head, highest[head / kLanes][head % kLanes],
                   sums[head / kLanes][head % kLanes]);
    }
  }

  void differentiate(const SelectionTensors& tensors, const SelectionGradients& gradients,
                     std::span<const Range> spans, const KeySumRows& sums) {
    read_lses();
    read_d_outs(tensors, gradients);
    Floats no_decay[kVectors];
    std::fill_n(no_decay, kVectors, splat(1));
    std::fill_n(scratch_.outputs, round_up(head_dim_, kMaxLanes) * kHeads, 0.0F);
    for (const Range keys : spans) {
      const int32_t count = keys.size();
      find_weights(keys);
      multiply_keys<kHeads>({scratch_.d_outs, kHeads}, read_values(keys), padded(keys), value_dim_,
                            scratch_.d_scores);
      std::fill(scratch_.weights + count * kHeads, scratch_.weights + padded(keys) * kHeads, 0.0F);
      for (int32_t at = 0; at < count * kHeads; at += kLanes) {
        store(scratch_.d_scores + at, load(scratch_.weights + at) * (load(scratch_.d_scores + at) -
                                                                     load(deltas_ + at % kHeads)));
      }
      multiply_values<kHeads>(scratch_.d_scores, {scratch_.keys, kWidth}, count, head_dim_,
                              no_decay, {scratch_.outputs, kHeads});
      multiply_rows<kHeads>(scratch_.d_scores, count, {scratch_.query_rows, kWidth}, heads_,
                            head_dim_, Matrix{sums.keys, sums.key_stride}.from(keys.begin));
      multiply_rows<kHeads>(scratch_.weights, count, {scratch_.d_out_rows, kWidth}, heads_,
                            value_dim_, Matrix{sums.values, sums.value_stride}.from(keys.begin));
    }
    for (int32_t head = 0; head < heads_; ++head) {
      float d_q[kWidth];
      for (int32_t at = 0; at < head_dim_; ++at) d_q[at] = scratch_.outputs[at * kHeads + head];
      write(gradients.d_q, head, head_dim_, d_q, problem_.scale);
    }
  }

 private:
  static int32_t padded(Range keys) { return round_up(keys.size(), kProductStep<kHeads>); }

  int64_t offset(const Strides& strides, int32_t head) const {
    return group_.offset(strides, first_head_ + head);
  }

  template <class Tensor>
  const float* floats(const Tensor& tensor, int32_t head) const {
    return static_cast<const float*>(tensor.data) + offset(tensor.strides, head);
  }

  void write_float(const attentile_output& tensor, int32_t head, float value, int place = 0) const {
    if (tensor.data == nullptr) return;
    static_cast<float*>(tensor.data)[offset(tensor.strides, head) + place] = value;
  }

  template <class Tensor>
  void read(const Tensor& tensor, int32_t head, int32_t channels, float* row) const {
    with_element_type(problem_.dtype, [&]<class Element>(Element) {
      widen(static_cast<const Element*>(tensor.data) + offset(tensor.strides, head), channels, row);
    });
  }

  void write(const attentile_output& tensor, int32_t head, int32_t channels, const float* row,
             float factor) const {
    if (tensor.data == nullptr) return;
    with_element_type(problem_.dtype, [&]<class Element>(Element) {
      Element* target = static_cast<Element*>(tensor.data) + offset(tensor.strides, head);
      for (int32_t at = 0; at < channels; ++at) target[at] = from_float<Element>(row[at] * factor);
    });
  }

  void transpose(const float* rows, int32_t channels, float* columns) const {
    for (int32_t at = 0; at < channels; ++at) {
      for (int32_t head = 0; head < kHeads; ++head) {
        columns[at * kHeads + head] = head < heads_ ? rows[head * kWidth + at] : 0;
      }
    }
  }

  // Zeros round the keys up.
  Matrix read_block(const attentile_input& tensor, Range keys, int32_t channels,
                    Matrix rows) const {
    with_element_type(problem_.dtype, [&]<class Element>(Element) {
      for (int32_t key = 0; key < keys.size(); ++key) {
        const KeyPlace place = group_.pages.locate(group_.sequence.k_slab, keys.begin + key);
        widen(static_cast<const Element*>(tensor.data) +
                  offset_of(tensor.strides, place.slab, place.token, group_.k_head),
              channels, rows[key]);
      }
    });
    std::fill(rows[keys.size()], rows[padded(keys)], 0.0F);
    return rows;
  }

  Matrix read_values(Range keys) const {
    return read_block(group_.tensors.v, keys, value_dim_, {scratch_.values, kWidth});
  }

  void find_logits(Range keys) {
    const Matrix block = read_block(group_.tensors.k, keys, head_dim_, {scratch_.keys, kWidth});
    multiply_keys<kHeads>({scratch_.queries, kHeads}, block, padded(keys), head_dim_,
                          scratch_.weights);
    for (int32_t at = 0; at < keys.size() * kHeads; at += kLanes) {
      store(scratch_.weights + at, load(scratch_.weights + at) * problem_.scale);
    }
  }

  void read_lses() {
    for (int32_t head = 0; head < heads_; ++head) {
      const float lse = *floats(group_.tensors.lse, head);
      lses_[head] = lse == -kInfinity ? kInfinity : lse;
    }
  }

  // The given ones come from sums in another order, whose rounding would show in the weights.
  void remake_huge_lses(int32_t seen) {
    const auto is_huge = [](float lse) { return std::abs(lse) > 1024 && lse != kInfinity; };
    if (std::none_of(lses_, lses_ + heads_, is_huge)) return;
    float sums[kHeads]{};
    float highest[kHeads];
    std::fill_n(highest, kHeads, -FLT_MAX);
    for (int32_t first = 0; first < seen; first += NsaScratch::kKeys) {
      const Range keys{first, lesser(first + NsaScratch::kKeys, seen)};
      find_logits(keys);
      for (int32_t at = 0; at < keys.size() * kHeads; ++at) {
        const int32_t head = at % kHeads;
        const float top = greater(highest[head], scratch_.weights[at]);
        sums[head] =
            sums[head] * std::exp(highest[head] - top) + std::exp(scratch_.weights[at] - top);
        highest[head] = top;
      }
    }
    for (int32_t head = 0; head < heads_; ++head) {
      if (is_huge(lses_[head])) lses_[head] = highest[head] + std::log(sums[head]);
    }
  }

  void find_weights(Range keys) {
    find_logits(keys);
    for (int32_t at = 0; at < keys.size() * kHeads; at += kLanes) {
      const Floats exponent = load(scratch_.weights + at) - load(lses_ + at % kHeads);
      store(scratch_.weights + at, Math::exp(minimum(Floats{}, exponent)));
    }
  }

  void write_result(const SelectionTensors& tensors, int32_t head, float highest, float sum) const {
    const RowResult result = finish_row<Math>(highest, sum, -kInfinity);
    write_float(tensors.lse, head, result.lse);
    write_float(tensors.nsa.max_logits, head, highest);
    float row[kWidth];
    for (int32_t at = 0; at < value_dim_; ++at) {
      row[at] = scratch_.outputs[at * kHeads + head] * result.output_scale;
    }
    write(tensors.nsa.selection_out, head, value_dim_, row, 1);
    if (problem_.lists.gated != 0) {
      const float* gates = floats(tensors.nsa.gates, head);
      for (int32_t at = 0; at < value_dim_; ++at) row[at] *= gates[kSelectionBranch];
      add_branch(tensors.nsa.compression_out, head, gates[kCompressionBranch], row);
      add_branch(tensors.nsa.window_out, head, gates[kWindowBranch], row);
    }
    write(tensors.out, head, value_dim_, row, 1);
  }

  void add_branch(const attentile_input& output, int32_t head, float gate, float* row) const {
    if (output.data == nullptr) return;
    float branch[kWidth];
    read(output, head, value_dim_, branch);
    for (int32_t at = 0; at < value_dim_; ++at) row[at] += gate * branch[at];
  }

  template <class Tensor>
  float dot(const Tensor& output, int32_t head, const float* d_out) const {
    if (output.data == nullptr) return 0;
    float row[kWidth];
    read(output, head, value_dim_, row);
    return std::inner_product(row, row + value_dim_, d_out, 0.0F);
  }

  // Also passes d_out through the gates.
  void read_d_outs(const SelectionTensors& tensors, const SelectionGradients& gradients) {
    const attentile_nsa_selection_tensors& nsa = tensors.nsa;
    for (int32_t head = 0; head < heads_; ++head) {
      float* const d_out = scratch_.d_out_rows + head * kWidth;
      read(gradients.d_out, head, value_dim_, d_out);
      deltas_[head] = dot(nsa.selection_out, head, d_out);
      if (problem_.lists.gated != 0) {
        const float* gates = floats(nsa.gates, head);
        const attentile_output& d_gates = gradients.nsa.d_gates;
        write_float(d_gates, head, dot(nsa.compression_out, head, d_out), kCompressionBranch);
        write_float(d_gates, head, deltas_[head], kSelectionBranch);
        write_float(d_gates, head, dot(nsa.window_out, head, d_out), kWindowBranch);
        write(gradients.nsa.d_compression_out, head, value_dim_, d_out, gates[kCompressionBranch]);
        write(gradients.nsa.d_window_out, head, value_dim_, d_out, gates[kWindowBranch]);
        for (int32_t at = 0; at < value_dim_; ++at) d_out[at] *= gates[kSelectionBranch];
        deltas_[head] *= gates[kSelectionBranch];
      }
      if (gradients.d_lse.data != nullptr) deltas_[head] -= *floats(gradients.d_lse, head);
    }
    transpose(scratch_.d_out_rows, value_dim_, scratch_.d_outs);
  }

  const TokenGroup& group_;
  const NsaProblem& problem_;
  int32_t first_head_;
  int32_t heads_;
  int32_t head_dim_;
  int32_t value_dim_;
  NsaScratch& scratch_;
  float lses_[kHeads]{};
  float deltas_[kHeads]{};
};

void weigh(const TokenGroup& group, int32_t seen, float* weights, NsaScratch& scratch) {
  std::fill_n(weights, seen, 0.0F);
  for (int32_t first = 0; first < group.problem.group(); first += kHeads) {
    Strip(group, first, scratch).add_weights(seen, weights);
  }
}

void attend_spans(const TokenGroup& group, const SelectionTensors& tensors,
                  std::span<const Range> spans, NsaScratch& scratch) {
  for (int32_t first = 0; first < group.problem.group(); first += kHeads) {
    Strip(group, first, scratch).attend(tensors, spans);
  }
}

void differentiate_spans(const TokenGroup& group, const SelectionTensors& tensors,
                         const SelectionGradients& gradients, std::span<const Range> spans,
                         const KeySumRows& sums, NsaScratch& scratch) {
  for (int32_t first = 0; first < group.problem.group(); first += kHeads) {
    Strip(group, first, scratch).differentiate(tensors, gradients, spans, sums);
  }
}

}  // namespace

const NsaKernels kNsaKernels{weigh, attend_spans, differentiate_spans};

}  // namespace attentile::cpu::ATTENTILE_ISA
