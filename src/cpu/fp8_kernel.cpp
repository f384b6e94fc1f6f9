// One tile of fp8_attention. Every 8-bit number is exact in FP32, so the tile widens them and uses
// attention's products.
#include "cpu/fp8_kernel.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <optional>

#include "cpu/convert.h"
#include "cpu/fp8_weights.h"
#include "cpu/mask.h"
#include "cpu/products.h"
#include "cpu/simd.h"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

// Strips of this width divide a span.
constexpr int32_t kVectors = 2;
constexpr int32_t kWidth = kVectors * kLanes;
constexpr int32_t kStep = kProductStep<kWidth>;

void widen_dot_row(const Fp8Call& call, const QuantisedRows& rows, int32_t slab, int32_t token,
                   int32_t head, float* destination) {
  if (has_int8_dots(call.method)) {
    widen(rows.row<int8_t>(slab, token, head), rows.channels, destination);
  } else {
    widen(rows.row<Fp8>(slab, token, head), rows.channels, 1, destination);
  }
}

// One block of keys. Those that round it up to the products' step are dead.
struct Block {
  Block(const Fp8Call& call, const Sequence& sequence, Range range, float* storage)
      : range(range),
        keys{storage, call.layout.key_stride},
        values{keys[call.layout.block_keys], call.layout.value_stride} {
    terms.fill(-kInfinity);
    for (int32_t key = 0; key < range.size(); ++key) {
      terms[key] = key_term(call.score, sequence, range.begin + key);
    }
  }

  bool is_dead() const {
    return std::ranges::all_of(terms, [](float term) { return term == -kInfinity; });
  }

  void read(const Fp8Call& call, int32_t slab, int32_t head) {
    const QuantisedTensors& copies = call.copies;
    for (int32_t key = 0; key < range.size(); ++key) {
      const int32_t token = range.begin + key;
      steps[key] = copies.k.step(slab, token, head);
      widen_dot_row(call, copies.k, slab, token, head, keys[key]);
      widen(copies.v.row<Fp8>(slab, token, head), copies.v.channels, 1, values[key]);
    }
    for (int32_t key = range.size(); key < round_up(range.size(), kStep); ++key) {
      std::fill_n(keys[key], keys.stride, 0.0F);
      std::fill_n(values[key], values.stride, 0.0F);
    }
  }

  Range range;
  Matrix keys;
  Matrix values;
  std::array<float, kSpanTokens> terms;
  std::array<float, kSpanTokens> steps{};
};

// What taking K's mean away took from each of a query's logits.
double smoothing_shift(const Fp8Call& call, const Sequence& sequence, RowIndex row,
                       const ChannelScale* scales) {
  const attentile_input& q = call.tensors.q;
  const int32_t channels = narrow(call.problem.head_dim);
  std::array<float, kMaxFp8Dim> query;
  read_row(q, call.problem.dtype, offset_of(q.strides, sequence.q_slab, row.token, row.head),
           channels, query.data());
  double dot = 0;  // which finite input cannot overflow
  for (int32_t at = 0; at < channels; ++at) dot += double{query[at]} * scales[at].k_mean;
  return dot * call.score.scale;
}

// `sum` adds the row's weights, and `totals` its weighted values, with the channels kWidth apart.
void write_row(const Fp8Call& call, const Sequence& sequence, RowIndex row, float reference,
               float sum, const float* totals) {
  const ChannelScale* scales =
      call.copies.scales_of(sequence.batch, row.head / group_size(call.problem));
  const bool is_empty = sum == 0;
  float keys_lse = -kInfinity;
  if (!is_empty) {
    const double log2_sum = double{reference} - WeightRange::of(call.method).peak + std::log2(sum);
    const double lse = std::numbers::ln2 * log2_sum + smoothing_shift(call, sequence, row, scales);
    keys_lse = static_cast<float>(clamped<double>(lse, -FLT_MAX, FLT_MAX));
  }
  const RowResult result = finish_row<Math>(keys_lse, is_empty ? 0 : 1, call.score.sink(row.head));

  const attentile_output& out = call.tensors.out;
  const attentile_output& lse = call.tensors.lse;
  const auto offset = [&](const Strides& strides) {
    return offset_of(strides, sequence.q_slab, row.token, row.head);
  };
  with_element_type(call.problem.out_dtype, [&]<class Element>(Element zero) {
    Element* output = static_cast<Element*>(out.data) + offset(out.strides);
    for (int32_t at = 0; at < call.problem.value_dim; ++at) {
      const float mean = scales[at].v_step * (totals[at * kWidth] / sum) + scales[at].v_centre;
      const float bounded = clamped(mean, -kLargestFinite<Element>, kLargestFinite<Element>);
      output[at] = is_empty ? zero : from_float<Element>(bounded * result.output_scale);
    }
  });
  if (lse.data != nullptr) static_cast<float*>(lse.data)[offset(lse.strides)] = result.lse;
}

// A few queries of a tile, one to a lane, and their sums over one block after another.
class Fp8Strip {
 public:
  // Takes at most kWidth queries. Any spare lanes repeat the last.
  Fp8Strip(const Fp8Call& call, const Tile& tile, Range queries, float* scratch)
      : call_(call),
        tile_(tile),
        tokens_(queries),
        keys_of_any_(call.band.keys_of_any(tile.sequence, queries)),
        queries_(rows_of(scratch + call.layout.queries, call.layout.key_stride)),
        outputs_(rows_of(scratch + call.layout.outputs, call.layout.value_stride)),
        logits_(scratch + call.layout.logits) {
    const QuantisedRows& q = call.copies.q;
    for (int32_t row = 0; row < kWidth; ++row) {
      const int32_t token = lesser(queries.begin + row, queries.end - 1);
      rows_[row] = {token, tile.first_head};
      const Range keys = call.band.keys_of(tile.sequence, token);
      first_key_[row / kLanes][row % kLanes] = keys.begin;
      end_key_[row / kLanes][row % kLanes] = keys.end;
      steps_[row] = q.step(tile.sequence.q_slab, token, tile.first_head);
      float widened[kMaxFp8Dim];
      widen_dot_row(call, q, tile.sequence.q_slab, token, tile.first_head, widened);
      for (int32_t at = 0; at < q.channels; ++at) queries_.data[at * kWidth + row] = widened[at];
    }
    std::fill_n(references_, kVectors, splat(-kInfinity));
    std::fill_n(outputs_.data, kWidth * outputs_.stride, 0.0F);
  }

  void attend(const Block& block) {
    if (block.range.intersect(keys_of_any_).empty()) return;
    const CustomBits custom(call_.custom_mask, tile_.sequence.batch, rows_, block.range);
    if (custom.hides_all()) return;
    const int32_t count = round_up(block.range.size(), kStep);
    multiply_keys<kWidth>(queries_, block.keys, count, call_.copies.k.channels, logits_);
    custom.hide(logits_);
    Floats decay[kVectors];
    for (int32_t vector = 0; vector < kVectors; ++vector) {
      decay[vector] = move_reference(vector, make_logits(vector, block, count));
      sums_[vector] = sums_[vector] * decay[vector] + make_weights(vector, count);
    }
    multiply_values<kWidth>(logits_, block.values, count, call_.copies.v.channels, decay, outputs_);
  }

  void finish() const {
    for (int32_t row = 0; row < tokens_.size(); ++row) {
      write_row(call_, tile_.sequence, {tokens_.begin + row, tile_.first_head},
                references_[row / kLanes][row % kLanes], sums_[row / kLanes][row % kLanes],
                outputs_.data + row);
    }
  }

 private:
  // The strip's share of the tile's rows.
  Matrix rows_of(float* tile_rows, int32_t stride) const {
    return Matrix{tile_rows, stride}.from(tokens_.begin - tile_.queries.begin);
  }

  float* logits_of(int32_t key, int32_t vector) const {
    return logits_ + key * kWidth + vector * kLanes;
  }

  // Turns the products into logits, and returns the highest. That ignores NaN, which reaches the
  // result through the weight.
  Floats make_logits(int32_t vector, const Block& block, int32_t count) {
    Floats highest = splat(-kInfinity);
    for (int32_t key = 0; key < count; ++key) {
      const Floats factors = floats_of([&](int32_t lane) {
        return logit_factor(steps_[vector * kLanes + lane], block.steps[key]);
      });
      const int32_t token = block.range.begin + key;
      const Floats terms = splat(block.terms[key]);
      float* at = logits_of(key, vector);
      const Ints visible = (first_key_[vector] <= token) & (end_key_[vector] > token) &
                           (terms != -kInfinity) & (load(at) != -kInfinity);
      const Floats logits = visible ? factors * load(at) + terms : splat(-kInfinity);
      store(at, logits);
      highest = maximum(logits, highest);
    }
    return highest;
  }

  // Returns the factor by which earlier weights shrink. The headroom is compared with a difference,
  // since added to a huge reference it could round up.
  Floats move_reference(int32_t vector, Floats highest) {
    const Floats rise = highest - references_[vector];
    const Ints moves = rise > WeightRange::of(call_.method).headroom;
    references_[vector] = moves ? highest : references_[vector];
    return moves ? Math::exp2(-rise) : splat(1);
  }

  // Turns the logits into weights, and returns their sum. A repair joins its weight, so that one
  // product serves both.
  Floats make_weights(int32_t vector, int32_t count) {
    const Fp8Method method = call_.method;
    const float peak = WeightRange::of(method).peak;
    const Floats pivot = references_[vector] == -kInfinity ? Floats{} : references_[vector];
    Floats sum{};
    for (int32_t key = 0; key < count; ++key) {
      float* at = logits_of(key, vector);
      const Floats exponents = load(at) - pivot + peak;
      const Floats exact = Math::exp2(exponents);
      Floats weights = method.bit_exp != 0 ? bit_exp(exponents) : rounded_to_e4m3(exact);
      sum += weights;
      if (repairs(method)) {
        const Floats errors = weights >= method.repair_tau ? exact - weights : Floats{};
        sum += errors;
        weights += rounded_to_bf16(errors);
      }
      store(at, weights);
    }
    return sum;
  }

  const Fp8Call& call_;
  const Tile& tile_;
  Range tokens_;
  Range keys_of_any_;
  Matrix queries_;
  Matrix outputs_;
  float* logits_;
  std::array<RowIndex, kWidth> rows_;
  std::array<float, kWidth> steps_;
  Ints first_key_[kVectors] = {};
  Ints end_key_[kVectors] = {};
  Floats references_[kVectors];
  Floats sums_[kVectors] = {};
};

}  // namespace

void attend_fp8(const Fp8Call& call, const Tile& tile, float* scratch) {
  const Sequence& sequence = tile.sequence;
  std::array<std::optional<Fp8Strip>, kSpanTokens / kWidth> strips;
  for (int32_t row = 0; row < tile.queries.size(); row += kWidth) {
    const int32_t token = tile.queries.begin + row;
    strips[row / kWidth].emplace(call, tile, tile.queries.intersect({token, token + kWidth}),
                                 scratch);
  }

  const Range seen = call.band.keys_of_any(sequence, tile.queries);
  const int32_t block_keys = call.layout.block_keys;
  const int32_t blocks = ceil_div(sequence.keys, block_keys);
  const int32_t first = call.method.diagonal_first != 0
                            ? diagonal_block(tile.queries.begin, sequence.queries, blocks)
                            : 0;
  for (int32_t turn = 0; turn < blocks; ++turn) {
    const int32_t begin = (first + turn) % blocks * block_keys;
    const Range keys{begin, lesser(begin + block_keys, sequence.keys)};
    if (keys.intersect(seen).empty()) continue;
    Block block(call, sequence, keys, scratch + call.layout.block);
    if (block.is_dead()) continue;
    block.read(call, sequence.k_slab, tile.first_head / group_size(call.problem));
    for (auto& strip : strips) {
      if (strip) strip->attend(block);
    }
  }
  for (const auto& strip : strips) {
    if (strip) strip->finish();
  }
}

}  // namespace attentile::cpu::ATTENTILE_ISA
