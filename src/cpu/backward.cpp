// The CPU's backward plan: one pass for d_q, one for d_k and d_v, and one for each further
// gradient. Within a pass no two tasks add to the same element, so every run gives the same bits.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "cpu/attention.h"
#include "cpu/backward_kernel.h"
#include "cpu/convert.h"
#include "cpu/instruction_sets.h"
#include "cpu/run.h"

namespace attentile::cpu {
namespace {

// How many times a tensor holds `tokens` tokens.
int64_t slab_count(const AttentionProblem& problem, bool packed) {
  return packed ? 1 : problem.batch;
}

int64_t key_tile_count(int64_t keys) { return ceil_div<int64_t>(keys, kTileKeys); }

// Empty if the sequence has fewer tiles.
Range tile_keys(const Sequence& sequence, int64_t tile) {
  const auto begin = static_cast<int32_t>(tile * kTileKeys);
  return {begin, lesser(begin + kTileKeys, sequence.keys)};
}

class Passes {
 public:
  Passes(const BackwardCall& call, const BackwardKernels& kernels, const Dealer& dealer)
      : call_(call),
        problem_(call.forward.problem),
        tensors_(call.forward.tensors),
        gradients_(call.gradients),
        kernels_(kernels),
        dealer_(dealer) {}

  void write_query_gradients() const {
    clear({query_lengths(problem_, tensors_), problem_.batch, problem_.q_heads}, gradients_.d_q,
          problem_.head_dim);
    dealer_.deal_query_tiles([&](const Tile& tile, float* scratch) {
      kernels_.write_query_gradients(call_, tile, scratch);
    });
  }

  void write_key_gradients() const {
    const UnusedRows unused{key_lengths(problem_, tensors_), problem_.batch, problem_.k_heads};
    clear(unused, gradients_.d_k, problem_.head_dim);
    clear(unused, gradients_.d_v, problem_.value_dim);
    dealer_.deal(
        [&](const Sequence& sequence) { return key_tile_count(sequence.keys) * problem_.k_heads; },
        [&](const Sequence& sequence, int64_t index, float* scratch) {
          const int64_t tiles = key_tile_count(sequence.keys);
          const auto head = static_cast<int32_t>(index / tiles);
          kernels_.write_key_gradients(call_, {sequence, tile_keys(sequence, index % tiles), head},
                                       scratch);
        });
  }

  void write_sink_gradients() const {
    const auto* lse = static_cast<const float*>(tensors_.lse.data);
    for (int32_t head = 0; head < problem_.q_heads; ++head) {
      double sum = 0;
      for (int32_t batch = 0; batch < problem_.batch; ++batch) {
        const Sequence sequence = sequence_of(call_.forward, batch);
        for (int32_t query = 0; query < sequence.queries; ++query) {
          const float row_lse = lse[offset_of(tensors_.lse.strides, sequence.q_slab, query, head)];
          if (row_lse == -kInfinity) continue;
          const double weight = std::exp(lesser(tensors_.sinks[head] - row_lse, 0.0F));
          sum -=
              weight * call_.deltas[offset_of(call_.delta_strides, sequence.q_slab, query, head)];
        }
      }
      gradients_.d_sinks[head] = static_cast<float>(sum);
    }
  }

  void write_key_bias_gradient() const {
    const attentile_output& d_key_bias = gradients_.d_key_bias;
    clear_key_rows(d_key_bias, slab_count(problem_, packed_k(problem_)), 1, 1);
    dealer_.deal([](const Sequence& sequence) { return key_tile_count(sequence.keys); },
                 [&](const Sequence& sequence, int64_t tile, float* scratch) {
                   float* sums = floats_at(d_key_bias, sequence.k_slab);
                   add_bias_gradient(sequence, tile, all_key_heads(), {sums, 0, 0}, scratch);
                 });
  }

  // A task takes all sequences and heads that share its part of the mask.
  void write_mask_gradient() const {
    const attentile_output& d_mask = gradients_.d_mask;
    clear_key_rows(d_mask, problem_.mask_batch, problem_.mask_tokens, problem_.mask_heads);
    const int64_t tiles = key_tile_count(problem_.k_tokens);
    const bool shares_heads = problem_.mask_heads == 1;
    const int64_t tasks = shares_heads ? tiles : tiles * problem_.k_heads;
    dealer_.deal(
        [&](const Sequence& first) { return first.batch < problem_.mask_batch ? tasks : 0; },
        [&](const Sequence& first, int64_t index, float* scratch) {
          const auto head = static_cast<int32_t>(index / tiles);
          const Range heads = shares_heads ? all_key_heads() : Range{head, head + 1};
          const BiasGradient sums{floats_at(d_mask, first.batch), d_mask.strides.token,
                                  d_mask.strides.head};
          const int64_t end = problem_.mask_batch == 1 ? problem_.batch : first.batch + 1;
          for (int32_t batch = first.batch; batch < end; ++batch) {
            add_bias_gradient(sequence_of(call_.forward, batch), index % tiles, heads, sums,
                              scratch);
          }
        });
  }

 private:
  static float* floats_at(const attentile_output& tensor, int64_t slab, int64_t token = 0,
                          int64_t head = 0) {
    return static_cast<float*>(tensor.data) + offset_of(tensor.strides, slab, token, head);
  }

  Range all_key_heads() const { return {0, static_cast<int32_t>(problem_.k_heads)}; }

  void clear(const UnusedRows& rows, const attentile_output& tensor, int64_t channels) const {
    with_element_type(problem_.dtype, [&](auto zero) { rows.fill(tensor, channels, zero); });
  }

  // Clears a whole FP32 tensor whose last axis is the keys.
  void clear_key_rows(const attentile_output& tensor, int64_t slabs, int64_t tokens,
                      int64_t heads) const {
    if (problem_.k_tokens == 0) return;
    for (int64_t slab = 0; slab < slabs; ++slab) {
      for (int64_t head = 0; head < heads; ++head) {
        for (int64_t token = 0; token < tokens; ++token) {
          std::fill_n(floats_at(tensor, slab, token, head), problem_.k_tokens, 0.0F);
        }
      }
    }
  }

  void add_bias_gradient(const Sequence& sequence, int64_t tile, Range key_heads, BiasGradient sums,
                         float* scratch) const {
    const Range keys = tile_keys(sequence, tile);
    if (keys.empty()) return;
    for (int32_t head = key_heads.begin; head < key_heads.end; ++head) {
      kernels_.add_bias_gradient(call_, {sequence, keys, head}, sums, scratch);
    }
  }

  const BackwardCall& call_;
  const AttentionProblem& problem_;
  const AttentionTensors& tensors_;
  const AttentionGradients& gradients_;
  const BackwardKernels& kernels_;
  const Dealer& dealer_;
};

// The workspace holds each thread's scratch, and then the deltas as [slab][head][token].
class Plan final : public BackwardPlan {
 public:
  Plan(const AttentionProblem& problem, InstructionSet instruction_set)
      : problem_(problem),
        instruction_set_(instruction_set),
        tiling_(choose_tiling(problem)),
        layout_(problem) {}

  size_t workspace_bytes() const override {
    const int64_t rows = slab_count(problem_, packed_q(problem_)) * slab_rows();
    return sizeof(float) * (scratch_floats() + rows) + kCacheLineBytes;
  }

  std::string describe() const override {
    return describe_plan("tiled_backward", problem_, instruction_set_, tiling_);
  }

  Status run(const AttentionTensors& tensors, const AttentionGradients& gradients, void* workspace,
             const Stream& stream) const override {
    ATTENTILE_TRY(check_lengths(problem_, tensors));
    float* scratch = aligned_floats(workspace);
    const Call forward = make_call(problem_, tensors, tiling_, layout_);
    const BackwardCall call{
        .forward = forward,
        .gradients = gradients,
        .layout = layout_,
        .transposed_band = Band::transposed(problem_),
        .deltas = scratch + scratch_floats(),
        .delta_strides = {packed_q(problem_) ? 1 : slab_rows(), 1, problem_.q_tokens}};
    const Dealer dealer(forward, stream, scratch);
    const Passes passes(call, *instruction_set_.backward, dealer);
    passes.write_query_gradients();  // first, since it also writes the deltas
    passes.write_key_gradients();
    if (wants_gradient(problem_, ATTENTILE_GRADIENT_SINKS)) passes.write_sink_gradients();
    if (wants_gradient(problem_, ATTENTILE_GRADIENT_KEY_BIAS)) passes.write_key_bias_gradient();
    if (wants_gradient(problem_, ATTENTILE_GRADIENT_MASK)) passes.write_mask_gradient();
    return {};
  }

 private:
  int64_t scratch_floats() const { return int64_t{layout_.size} * problem_.cpu_threads; }
  int64_t slab_rows() const { return problem_.q_tokens * problem_.q_heads; }

  AttentionProblem problem_;
  InstructionSet instruction_set_;
  RowTiling tiling_;
  BackwardLayout layout_;
};

}  // namespace

Status plan_backward(const AttentionProblem& problem, std::unique_ptr<BackwardPlan>& plan) {
  const double rows = static_cast<double>(slab_count(problem, packed_q(problem))) *
                      static_cast<double>(problem.q_tokens * problem.q_heads);
  if (rows > 0x1p60) {
    return unsupported("q has %g rows; the backward pass takes at most 2^60", rows);
  }
  InstructionSet instruction_set{};
  ATTENTILE_TRY(select_instruction_set(instruction_set));
  plan = std::make_unique<Plan>(problem, instruction_set);
  return {};
}

}  // namespace attentile::cpu
