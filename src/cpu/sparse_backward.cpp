// Threads take a round of tokens, and then add those tokens' terms, each to slots of its own and in
// the tokens' order. So every run gives the same bits, with any number of threads.
#include "cpu/sparse_backward.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "cpu/convert.h"
#include "cpu/instruction_sets.h"
#include "cpu/run.h"
#include "cpu/tasks.h"

namespace attentile::cpu {
namespace {

constexpr int32_t kThreadTokens = 2;  // in a round

class Plan final : public SparseBackwardPlan {
 public:
  Plan(const SegmentedProblem& problem, InstructionSet instruction_set)
      : SparseBackwardPlan(problem),
        shape_(problem),
        instruction_set_(instruction_set),
        threads_(clamped(shape_.tokens, 1, problem.cpu_threads)),
        round_tokens_(lesser(shape_.tokens, kThreadTokens * threads_)),
        term_floats_(size_t{1} * round_up(shape_.entries, kSparseKeys) * shape_.head_dim) {
    take<SparseBackwardScratch>(threads_);
    round_at_ = take<TokenTerms>(round_tokens_);
    slots_at_ = take<int32_t>(size_t{1} * round_tokens_ * shape_.entries);
    terms_at_ = take<float>(round_tokens_ * term_floats_);
    sink_terms_at_ = take<float>(size_t{1} * round_tokens_ * shape_.heads);
    sink_sums_at_ = take<double>(shape_.heads);
    sums_at_ = take<float>(size_t{1} * shape_.slots * shape_.head_dim);
  }

  size_t workspace_bytes() const override { return bytes_ + kCacheLineBytes; }

  std::string describe() const override {
    return std::string("backend=cpu kernel=sparse_backward isa=") + instruction_set_.name;
  }

  Status run(const SegmentedTensors& tensors, const SparseGradients& gradients, void* workspace,
             const Stream& stream) const override {
    const SparseBackwardCall call(problem(), tensors, gradients);
    auto* const memory = reinterpret_cast<std::byte*>(aligned_floats(workspace));
    auto* const sums = reinterpret_cast<float*>(memory + sums_at_);
    auto* const sink_sums = reinterpret_cast<double*>(memory + sink_sums_at_);
    const int64_t width = shape_.head_dim;
    for_each_slot(stream, [&](int64_t slot) { std::fill_n(sums + slot * width, width, 0.0F); });
    std::fill_n(sink_sums, shape_.heads, 0.0);

    for (int32_t first = 0; first < shape_.tokens; first += round_tokens_) {
      const std::span<const TokenTerms> round = differentiate(call, first, memory, stream);
      add_terms(round, sums, stream);
      for (const TokenTerms& token : round) {
        for (int32_t head = 0; head < shape_.heads; ++head) sink_sums[head] += token.d_sinks[head];
      }
    }

    with_element_type(shape_.dtype, [&]<class Element>(Element) {
      for_each_slot(stream, [&](int64_t slot) {
        std::transform(sums + slot * width, sums + (slot + 1) * width,
                       std::bit_cast<Element*>(call.d_keys.address(narrow(slot))),
                       from_float<Element>);
      });
    });
    if (gradients.d_sinks != nullptr) std::copy_n(sink_sums, shape_.heads, gradients.d_sinks);
    return {};
  }

 private:
  template <class Item>
  size_t take(size_t count) {
    const size_t offset = bytes_;
    bytes_ += round_up<size_t>(count * sizeof(Item), kCacheLineBytes);
    return offset;
  }

  template <class Work>
  void for_each_slot(const Stream& stream, const Work& work) const {
    for_each_row(stream, problem().cpu_threads, shape_.slots, shape_.head_dim, work);
  }

  std::span<const TokenTerms> differentiate(const SparseBackwardCall& call, int32_t first,
                                            std::byte* memory, const Stream& stream) const {
    const size_t count = lesser(round_tokens_, shape_.tokens - first);
    auto* const scratch = reinterpret_cast<SparseBackwardScratch*>(memory);
    auto* const round = reinterpret_cast<TokenTerms*>(memory + round_at_);
    std::atomic<size_t> next = 0;
    run_tasks(stream, threads_, [&](int32_t thread) {
      for (size_t at = next++; at < count; at = next++) {
        round[at] = {0, reinterpret_cast<int32_t*>(memory + slots_at_) + at * shape_.entries,
                     reinterpret_cast<float*>(memory + terms_at_) + at * term_floats_,
                     reinterpret_cast<float*>(memory + sink_terms_at_) + at * shape_.heads};
        instruction_set_.sparse_backward(call, shape_.place(first + static_cast<int32_t>(at)),
                                         round[at], scratch[thread]);
      }
    });
    return {round, count};
  }

  void add_terms(std::span<const TokenTerms> round, float* sums, const Stream& stream) const {
    const int64_t width = shape_.head_dim;
    const int32_t owners = stream.parallel_for != nullptr ? threads_ : 1;
    run_tasks(stream, owners, [&](int32_t owner) {
      for (const TokenTerms& token : round) {
        for (int32_t entry = 0; entry < token.count; ++entry) {
          if (token.slots[entry] % owners != owner) continue;
          float* const sum = sums + token.slots[entry] * width;
          const float* const term = token.terms + entry * width;
          for (int64_t channel = 0; channel < width; ++channel) sum[channel] += term[channel];
        }
      }
    });
  }

  SparseBackwardShape shape_;
  InstructionSet instruction_set_;
  int32_t threads_;
  int32_t round_tokens_;
  size_t term_floats_;  // of a token
  size_t bytes_ = 0;
  size_t round_at_, slots_at_, terms_at_, sink_terms_at_, sink_sums_at_, sums_at_;
};

}  // namespace

Status plan_sparse_backward(const SegmentedProblem& problem,
                            std::unique_ptr<SparseBackwardPlan>& plan) {
  InstructionSet instruction_set{};
  ATTENTILE_TRY(select_instruction_set(instruction_set));
  plan = std::make_unique<Plan>(problem, instruction_set);
  return {};
}

}  // namespace attentile::cpu
