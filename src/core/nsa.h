// Native Sparse Attention's lists of blocks: how they are chosen, and which keys they show.
#pragma once

#include <cstdint>
#include <memory>

#include "attentile/nsa.h"
#include "core/band.h"
#include "core/key_source.h"
#include "core/numeric.h"
#include "core/problem.h"
#include "core/sequence.h"
#include "core/status.h"

namespace attentile {

inline constexpr int32_t kMostListedBlocks = 512;

// A row's gates, in their order.
enum Branch : int { kCompressionBranch, kSelectionBranch, kWindowBranch, kBranches };

struct NsaProblem : AttentionProblem {
  attentile_nsa_lists lists;

  int32_t group() const { return narrow(q_heads / k_heads); }
};

using SelectOutputs = attentile_nsa_select_outputs;

struct SelectionTensors : AttentionTensors {
  attentile_nsa_selection_tensors nsa;
};

struct SelectionGradients : AttentionGradients {
  attentile_nsa_selection_gradients nsa;
};

// Each follows the validation of attention's problem.
Status validate_select(const NsaProblem& problem);
Status validate_selection(const NsaProblem& problem);

Status validate_select(const NsaProblem& problem, AttentionTensors& tensors,
                       SelectOutputs& outputs);
Status validate_selection(const NsaProblem& problem, SelectionTensors& tensors);
// Follows that. Afterwards selection_out is set, gated or not.
Status validate_selection(const NsaProblem& problem, SelectionTensors& tensors,
                          SelectionGradients& gradients);

template <class... Tensors>
class NsaPlan : public BackendPlan {
 public:
  // Each back end has one function of this type for each operator.
  using Planner = Status(const NsaProblem& problem, std::unique_ptr<NsaPlan>& plan);

  explicit NsaPlan(const NsaProblem& problem) : problem_(problem) {}

  const NsaProblem& problem() const { return problem_; }
  virtual Status run(const Tensors&... tensors, void* workspace, const Stream& stream) const = 0;

 private:
  NsaProblem problem_;
};

using SelectPlan = NsaPlan<AttentionTensors, SelectOutputs>;
using SelectionPlan = NsaPlan<SelectionTensors>;
using SelectionBackwardPlan = NsaPlan<SelectionTensors, SelectionGradients>;

// The sequences of a call, and what their queries see by position.
struct Sequences {
  Sequences() = default;
  Sequences(const AttentionProblem& problem, const AttentionTensors& tensors)
      : queries(query_lengths(problem, tensors)),
        keys(key_lengths(problem, tensors)),
        band(problem),
        pages(make_page_table(problem, tensors)),
        batch(narrow(problem.batch)) {}

  ATTENTILE_HOST_DEVICE Sequence operator[](int32_t index) const {
    return make_sequence(index, queries.extent(index), keys.extent(index));
  }

  ATTENTILE_HOST_DEVICE uint32_t errors_of(int32_t index) const {
    return queries.extent(index).errors | keys.extent(index).errors;
  }

  // The query sees every key before this one.
  ATTENTILE_HOST_DEVICE int32_t keys_end(const Sequence& sequence, int32_t query) const {
    return band.keys_of(sequence, query).end;
  }

  Lengths queries;
  Lengths keys;
  Band band;
  PageTable pages;
  int32_t batch;
};

// A token's list is the blocks before `ranked`, the best `wanted` of those, and the rest up to
// `end`.
struct BlockChoice {
  Range ranked;
  int32_t wanted;
  int32_t end;

  ATTENTILE_HOST_DEVICE int32_t count() const { return ranked.begin + wanted + end - ranked.end; }

  // `chosen(index)` gives those of `ranked` in ascending order.
  template <class Chosen>
  ATTENTILE_HOST_DEVICE int32_t block(int32_t place, Chosen chosen) const {
    if (place >= count()) return -1;
    if (place < ranked.begin) return place;
    return place < ranked.begin + wanted ? chosen(place - ranked.begin) : end - count() + place;
  }
};

class BlockRanking {
 public:
  BlockRanking() = default;
  explicit BlockRanking(const NsaProblem& problem)
      : lists_(problem.lists),
        block_size_(problem.lists.block_size),
        block_strides_(narrow(problem.lists.block_size / problem.compression_stride)),
        entry_strides_(narrow(problem.compression_length / problem.compression_stride)) {}

  ATTENTILE_HOST_DEVICE int32_t count() const { return lists_.count; }

  ATTENTILE_HOST_DEVICE BlockChoice choice(int64_t position) const {
    const int32_t end = position < 0 ? 0 : block_size_.quotient(static_cast<int32_t>(position)) + 1;
    const int32_t first = lesser(lists_.first_blocks, end);
    const Range ranked{first, greater(end - lists_.local_blocks, first)};
    const int32_t free = lists_.count - lists_.first_blocks - lists_.local_blocks;
    return {ranked, lesser(free, ranked.size()), end};
  }

  // Each entry's weight, times the strides that it shares with the block. `weights` has `seen`.
  template <int kCount>
  ATTENTILE_HOST_DEVICE void importances(const float* weights, int32_t seen, int32_t first_block,
                                         int32_t block_step, float (&sums)[kCount]) const {
    for (float& sum : sums) sum = 0;
    for (int32_t lead = 1 - entry_strides_; lead < block_strides_; ++lead) {
      const auto shared =
          static_cast<float>(lesser(lead + entry_strides_, block_strides_) - greater(lead, 0));
      for (int i = 0; i < kCount; ++i) {
        const int32_t entry = (first_block + i * block_step) * block_strides_ + lead;
        sums[i] += shared * (Range{0, seen}.contains(entry) ? weights[entry] : 0.0F);
      }
    }
  }

  ATTENTILE_HOST_DEVICE float importance(const float* weights, int32_t seen, int32_t block) const {
    float sum[1];
    importances(weights, seen, block, 0, sum);
    return sum[0];
  }

 private:
  attentile_nsa_lists lists_{};
  Divisor block_size_;
  int32_t block_strides_ = 0;
  int32_t entry_strides_ = 0;
};

// Lists are untrusted, and only this class reads them.
class BlockLists {
 public:
  BlockLists() = default;
  BlockLists(const NsaProblem& problem, const SelectionTensors& tensors)
      : blocks_(tensors.nsa.blocks),
        counts_(tensors.nsa.counts),
        count_(problem.lists.count),
        block_size_(problem.lists.block_size) {}

  ATTENTILE_HOST_DEVICE const Divisor& count() const { return count_; }
  ATTENTILE_HOST_DEVICE const Divisor& block_size() const { return block_size_; }

  ATTENTILE_HOST_DEVICE Range keys_of(int32_t block) const {
    return {block * block_size_.value(), (block + 1) * block_size_.value()};
  }

  // The block at one place of a list, or -1 unless it has a key before `keys_end`.
  ATTENTILE_HOST_DEVICE int32_t block(int32_t slab, int32_t token, int32_t k_head, int32_t place,
                                      int32_t keys_end) const {
    const auto words = [&](const attentile_input& tensor) {
      return static_cast<const int32_t*>(tensor.data) +
             offset_of(tensor.strides, slab, token, k_head);
    };
    const int32_t listed = words(blocks_)[place];
    const bool is_used = counts_.data == nullptr || place < *words(counts_);
    return is_used && Range{0, block_size_.ceil_quotient(keys_end)}.contains(listed) ? listed : -1;
  }

 private:
  attentile_input blocks_{};
  attentile_input counts_{};
  Divisor count_;
  Divisor block_size_;
};

}  // namespace attentile
