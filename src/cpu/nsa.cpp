// The CPU's plans of NSA's selection. One thread computes each result, so their number changes
// none.
#include "cpu/nsa.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "core/side_index.h"
#include "core/validate.h"
#include "cpu/convert.h"
#include "cpu/instruction_sets.h"
#include "cpu/run.h"
#include "cpu/tasks.h"

namespace attentile::cpu {
namespace {

// The keys that a token sees of its blocks, in ascending order.
class Spans {
 public:
  Spans(const BlockLists& lists, const Sequences& sequences, const TokenGroup& group) {
    const int32_t end = sequences.keys_end(group.sequence, group.token);
    std::array<int32_t, kMostListedBlocks> room{};
    const std::span blocks = std::span(room).first(lists.count().value());
    for (int32_t place = 0; int32_t& block : blocks) {
      block = lists.block(group.sequence.q_slab, group.token, group.k_head, place++, end);
    }
    std::ranges::sort(blocks);
    for (int32_t previous = -1; const int32_t block : blocks) {
      if (block == previous) continue;
      previous = block;
      const Range keys = lists.keys_of(block).intersect({0, end});
      for (int32_t first = keys.begin; first < keys.end; first += NsaScratch::kKeys) {
        spans_.at(count_++) = keys.intersect({first, first + NsaScratch::kKeys});
      }
    }
  }

  std::span<const Range> all() const { return std::span(spans_).first(count_); }

 private:
  std::array<Range, 2 * kMostListedBlocks> spans_{};
  size_t count_ = 0;
};

bool has_bad_page(const PageTable& table, const Sequence& sequence, Range keys) {
  for (int32_t key = keys.begin; table.entries != nullptr && key < keys.end;) {
    const KeyPlace place = table.locate(sequence.k_slab, key);
    if (!table.holds(place)) return true;
    key += table.page_size.value() - place.token;
  }
  return false;
}

// Each thread has an NsaScratch, and then so many words.
template <class Base>
class ThreadedPlan : public Base {
 public:
  ThreadedPlan(const NsaProblem& problem, InstructionSet instruction_set, const char* kernel,
               int64_t most_tasks, int64_t words)
      : Base(problem),
        instruction_set_(instruction_set),
        kernel_(kernel),
        threads_(clamped<int64_t>(most_tasks, 1, problem.cpu_threads)),
        thread_floats_(sizeof(NsaScratch) / sizeof(float) + round_up<int64_t>(words, kMaxLanes)) {}

  size_t workspace_bytes() const override {
    return threads_ * thread_floats_ * sizeof(float) + kCacheLineBytes;
  }

  std::string describe() const override {
    return std::string("backend=cpu kernel=") + kernel_ + " isa=" + instruction_set_.name;
  }

 protected:
  const NsaKernels& kernels() const { return *instruction_set_.nsa; }

  // Calls work(index, scratch, words) for each index below `count`.
  template <class Work>
  void deal(const Stream& stream, void* workspace, int64_t count, const Work& work) const {
    std::atomic<int64_t> next = 0;
    run_tasks(stream, lesser(threads_, count), [&](int32_t thread) {
      auto* scratch =
          reinterpret_cast<NsaScratch*>(aligned_floats(workspace) + thread * thread_floats_);
      for (int64_t index = next++; index < count; index = next++) {
        work(index, *scratch, reinterpret_cast<float*>(scratch + 1));
      }
    });
  }

  // Calls work(group, scratch, words) for each token in use and each key head.
  template <class Work>
  void deal_groups(const AttentionTensors& tensors, const Stream& stream, void* workspace,
                   const Work& work) const {
    const NsaProblem& problem = this->problem();
    const Sequences sequences(problem, tensors);
    const SideRows rows(sequences.queries, sequences.batch);
    const int64_t tokens =
        problem.batch > 0 ? SideRows::count(packed_q(problem), problem.batch, problem.q_tokens) : 0;
    deal(stream, workspace, tokens * problem.k_heads,
         [&](int64_t index, NsaScratch& scratch, float* words) {
           const SideRow row = rows.row(narrow(index % tokens));
           const int32_t token = row.index_in(sequences.queries.extent(row.batch));
           if (token < 0) return;
           work(TokenGroup{problem, tensors, sequences.pages, sequences[row.batch], token,
                           narrow(index / tokens)},
                scratch, words);
         });
  }

 private:
  InstructionSet instruction_set_;
  const char* kernel_;
  int64_t threads_;
  int64_t thread_floats_;
};

class Select final : public ThreadedPlan<SelectPlan> {
 public:
  Select(const NsaProblem& problem, InstructionSet instruction_set)
      : ThreadedPlan(problem, instruction_set, "nsa_select", INT32_MAX, problem.max_seqlen_k),
        ranking_(problem) {}

  Status run(const AttentionTensors& tensors, const SelectOutputs& outputs, void* workspace,
             const Stream& stream) const override {
    ATTENTILE_TRY(check_lengths(problem(), tensors));
    const Sequences sequences(problem(), tensors);
    for (int32_t batch = 0; batch < sequences.batch; ++batch) {
      const Sequence sequence = sequences[batch];
      if (sequence.queries > 0 && has_bad_page(sequences.pages, sequence, {0, sequence.keys})) {
        return check_error_bits(ATTENTILE_BAD_PAGE_TABLE);
      }
    }
    const UnusedRows unused{sequences.queries, sequences.batch, problem().k_heads};
    unused.fill(outputs.blocks, ranking_.count(), int32_t{-1});
    if (outputs.scores.data != nullptr) unused.fill(outputs.scores, ranking_.count(), -kInfinity);
    deal_groups(tensors, stream, workspace,
                [&](const TokenGroup& group, NsaScratch& scratch, float* weights) {
                  const int32_t seen = sequences.keys_end(group.sequence, group.token);
                  kernels().weigh(group, seen, weights, scratch);
                  choose(group, sequences.band.position(group.sequence, group.token), weights, seen,
                         outputs);
                });
    return {};
  }

 private:
  struct Candidate {
    uint32_t order;  // its importance's bits, so that NaN has a place too
    int32_t block;

    bool beats(const Candidate& other) const {
      return order != other.order ? order > other.order : block < other.block;
    }
  };

  void choose(const TokenGroup& group, int64_t position, const float* weights, int32_t seen,
              const SelectOutputs& outputs) const {
    const BlockChoice choice = ranking_.choice(position);
    std::array<Candidate, kMostListedBlocks + 1> heap{};  // with the worst on top
    auto end = heap.begin();
    for (int32_t block = choice.ranked.begin; block < choice.ranked.end; ++block) {
      *end++ = {std::bit_cast<uint32_t>(ranking_.importance(weights, seen, block)) << 1U, block};
      std::ranges::push_heap(heap.begin(), end, &Candidate::beats);
      if (end - heap.begin() > choice.wanted)
        std::ranges::pop_heap(heap.begin(), end--, &Candidate::beats);
    }
    std::ranges::sort(heap.begin(), end, {}, &Candidate::block);
    for (int32_t place = 0; place < ranking_.count(); ++place) {
      const int32_t block = choice.block(place, [&](int32_t index) { return heap[index].block; });
      static_cast<int32_t*>(
          outputs.blocks.data)[group.offset(outputs.blocks.strides, group.k_head) + place] = block;
      if (outputs.scores.data == nullptr) continue;
      static_cast<float*>(
          outputs.scores.data)[group.offset(outputs.scores.strides, group.k_head) + place] =
          block < 0 ? -kInfinity : ranking_.importance(weights, seen, block);
    }
  }

  BlockRanking ranking_;
};

void clear_unused(const UnusedRows& rows, attentile_dtype dtype, const attentile_output& tensor,
                  int64_t channels) {
  if (tensor.data == nullptr) return;
  with_element_type(dtype, [&](auto zero) { rows.fill(tensor, channels, zero); });
}

class Selection final : public ThreadedPlan<SelectionPlan> {
 public:
  Selection(const NsaProblem& problem, InstructionSet instruction_set)
      : ThreadedPlan(problem, instruction_set, "nsa_selection", INT32_MAX, 0) {}

  Status run(const SelectionTensors& tensors, void* workspace,
             const Stream& stream) const override {
    ATTENTILE_TRY(check_lengths(problem(), tensors));
    const Sequences sequences(problem(), tensors);
    const BlockLists lists(problem(), tensors);
    std::atomic<uint32_t> errors = 0;
    const auto check_pages = [&](const TokenGroup& group, NsaScratch&, float*) {
      const Spans spans(lists, sequences, group);
      for (const Range keys : spans.all()) {
        if (has_bad_page(sequences.pages, group.sequence, keys)) errors = ATTENTILE_BAD_PAGE_TABLE;
      }
    };
    if (is_paged(problem())) deal_groups(tensors, stream, workspace, check_pages);
    ATTENTILE_TRY(check_error_bits(errors));

    clear_unused_rows(problem(), tensors);
    const UnusedRows unused{sequences.queries, sequences.batch, problem().q_heads};
    clear_unused(unused, problem().dtype, tensors.nsa.selection_out, problem().value_dim);
    if (tensors.nsa.max_logits.data != nullptr) unused.fill(tensors.nsa.max_logits, 1, -kInfinity);
    deal_groups(tensors, stream, workspace,
                [&](const TokenGroup& group, NsaScratch& scratch, float*) {
                  kernels().attend(group, tensors, Spans(lists, sequences, group).all(), scratch);
                });
    return {};
  }
};

// A thread takes a sequence's key head, and adds its tokens' terms in their order.
class SelectionBackward final : public ThreadedPlan<SelectionBackwardPlan> {
 public:
  SelectionBackward(const NsaProblem& problem, InstructionSet instruction_set)
      : ThreadedPlan(problem, instruction_set, "nsa_selection_backward",
                     problem.batch * problem.k_heads,
                     sum_rows(problem.max_seqlen_k) * (ScratchLayout::padded(problem.head_dim) +
                                                       ScratchLayout::padded(problem.value_dim))) {}

  Status run(const SelectionTensors& tensors, const SelectionGradients& gradients, void* workspace,
             const Stream& stream) const override {
    ATTENTILE_TRY(check_lengths(problem(), tensors));
    const Sequences sequences(problem(), tensors);
    const BlockLists lists(problem(), tensors);
    clear_unused_gradients(sequences, gradients);
    deal(stream, workspace, problem().batch * problem().k_heads,
         [&](int64_t index, NsaScratch& scratch, float* words) {
           TokenGroup group{problem(),
                            tensors,
                            sequences.pages,
                            sequences[narrow(index / problem().k_heads)],
                            0,
                            narrow(index % problem().k_heads)};
           const KeySumRows sums = clear_sums(group.sequence.keys, words);
           for (; group.token < group.sequence.queries; ++group.token) {
             kernels().differentiate(group, tensors, gradients,
                                     Spans(lists, sequences, group).all(), sums, scratch);
           }
           write_sums(group, gradients.d_k, sums.keys, problem().head_dim, problem().scale);
           write_sums(group, gradients.d_v, sums.values, problem().value_dim, 1);
         });
    return {};
  }

 private:
  static int64_t sum_rows(int64_t keys) { return keys + NsaScratch::kHeads; }

  void clear_unused_gradients(const Sequences& sequences,
                              const SelectionGradients& gradients) const {
    const attentile_dtype dtype = problem().dtype;
    const UnusedRows queries{sequences.queries, sequences.batch, problem().q_heads};
    const UnusedRows keys{sequences.keys, sequences.batch, problem().k_heads};
    clear_unused(queries, dtype, gradients.d_q, problem().head_dim);
    clear_unused(queries, ATTENTILE_DTYPE_FP32, gradients.nsa.d_gates, kBranches);
    clear_unused(queries, dtype, gradients.nsa.d_compression_out, problem().value_dim);
    clear_unused(queries, dtype, gradients.nsa.d_window_out, problem().value_dim);
    clear_unused(keys, dtype, gradients.d_k, problem().head_dim);
    clear_unused(keys, dtype, gradients.d_v, problem().value_dim);
  }

  KeySumRows clear_sums(int32_t keys, float* words) const {
    const int32_t key_stride = ScratchLayout::padded(problem().head_dim);
    const int32_t value_stride = ScratchLayout::padded(problem().value_dim);
    std::fill_n(words, sum_rows(keys) * (key_stride + value_stride), 0.0F);
    return {words, words + sum_rows(keys) * key_stride, key_stride, value_stride};
  }

  void write_sums(const TokenGroup& group, const attentile_output& gradient, const float* sums,
                  int64_t channels, float factor) const {
    with_element_type(problem().dtype, [&]<class Element>(Element) {
      for (int32_t key = 0; key < group.sequence.keys; ++key) {
        Element* row = static_cast<Element*>(gradient.data) +
                       offset_of(gradient.strides, group.sequence.k_slab, key, group.k_head);
        for (int64_t at = 0; at < channels; ++at) row[at] = from_float<Element>(sums[at] * factor);
        sums += ScratchLayout::padded(channels);
      }
    });
  }
};

template <class Plan, class Base>
Status make(const NsaProblem& problem, std::unique_ptr<Base>& plan) {
  InstructionSet instruction_set{};
  ATTENTILE_TRY(select_instruction_set(instruction_set));
  plan = std::make_unique<Plan>(problem, instruction_set);
  return {};
}

}  // namespace

Status plan_select(const NsaProblem& problem, std::unique_ptr<SelectPlan>& plan) {
  return make<Select>(problem, plan);
}

Status plan_selection(const NsaProblem& problem, std::unique_ptr<SelectionPlan>& plan) {
  return make<Selection>(problem, plan);
}

Status plan_selection_backward(const NsaProblem& problem,
                               std::unique_ptr<SelectionBackwardPlan>& plan) {
  return make<SelectionBackward>(problem, plan);
}

}  // namespace attentile::cpu
