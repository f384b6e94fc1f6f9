// What the plans of attention share: checking lengths, clearing unused rows, and dealing
// tiles out to the caller's threads. Tiles follow from the shapes alone and one thread computes
// each, so the thread count never changes a result.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>

#include "cpu/instruction_sets.h"
#include "cpu/kernel.h"
#include "cpu/tasks.h"

namespace attentile::cpu {

RowTiling choose_tiling(const AttentionProblem& problem);

// The most rows that a tile of this problem has.
int32_t most_rows(const AttentionProblem& problem, const RowTiling& tiling);

std::string describe_plan(const char* kernel, const AttentionProblem& problem,
                          const InstructionSet& instruction_set, const RowTiling& tiling,
                          int32_t tile_rows = kTileRows, int32_t block_keys = kBlockKeys);

Status check_lengths(const AttentionProblem& problem, const AttentionTensors& tensors);

// Gives them output 0 and LSE -inf.
void clear_unused_rows(const AttentionProblem& problem, const AttentionTensors& tensors);

// The workspace from its first whole cache line on, which costs up to kCacheLineBytes.
float* aligned_floats(void* workspace);

inline Call make_call(const AttentionProblem& problem, const AttentionTensors& tensors,
                      const RowTiling& tiling, const ScratchLayout& layout) {
  return {.problem = problem,
          .tensors = tensors,
          .band = Band(problem),
          .score = make_score(problem, tensors),
          .dropout = make_dropout(problem, tensors),
          .page_table = make_page_table(problem, tensors),
          .tree_mask = {tensors.tree_mask},
          .custom_mask = make_custom_mask(problem, tensors),
          .tiling = tiling,
          .layout = layout};
}

inline Sequence sequence_of(const Call& call, int32_t batch) {
  return make_sequence(batch, query_lengths(call.problem, call.tensors).extent(batch),
                       key_lengths(call.problem, call.tensors).extent(batch));
}

// Rows that belong to no sequence are in no tile, so they are filled apart.
struct UnusedRows {
  Lengths lengths;
  int64_t batch_size;
  int64_t heads;

  template <class Element>
  void fill(const attentile_output& tensor, int64_t channels, Element value) const {
    const auto fill_tokens = [&](int32_t slab, Range tokens) {
      for (int32_t token = tokens.begin; token < tokens.end; ++token) {
        for (int64_t head = 0; head < heads; ++head) {
          const int64_t offset = offset_of(tensor.strides, slab, token, head);
          std::fill_n(static_cast<Element*>(tensor.data) + offset, channels, value);
        }
      }
    };
    for (int32_t batch = 0; batch < batch_size; ++batch) {
      const Extent extent = lengths.extent(batch);
      fill_tokens(extent.slab, {extent.length, extent.owned});
    }
    if (lengths.starts != nullptr) {
      const Range span = lengths.packed_span(static_cast<int32_t>(batch_size));
      fill_tokens(0, {0, span.begin});
      fill_tokens(0, {span.end, lengths.tokens});
    }
  }
};

class Dealer {
 public:
  // `scratch` has call.layout.size floats for each of the problem's threads.
  Dealer(const Call& call, const Stream& stream, float* scratch)
      : call_(call), stream_(stream), scratch_(scratch) {}

  // Calls work(sequence, index, scratch) for each index below count(sequence), of each sequence.
  template <class Count, class Work>
  void deal(const Count& count, const Work& work) const {
    int64_t total = 0;
    for (int32_t batch = 0; batch < call_.problem.batch; ++batch) {
      total += count(sequence_of(call_, batch));
    }
    std::atomic<int64_t> next = 0;
    const auto take = [&] { return next.fetch_add(1, std::memory_order_relaxed); };
    run_tasks(stream_, lesser<int64_t>(call_.problem.cpu_threads, total), [&](int32_t task) {
      float* scratch = scratch_ + int64_t{task} * call_.layout.size;
      int64_t index = take();
      int64_t first = 0;
      for (int32_t batch = 0; index < total; ++batch) {
        const Sequence sequence = sequence_of(call_, batch);
        const int64_t end = first + count(sequence);
        for (; index < end; index = take()) work(sequence, index - first, scratch);
        first = end;
      }
    });
  }

  // Calls work(tile, scratch) for each tile of queries: by sequence, then head, so that neighbours
  // read the same keys.
  template <class Work>
  void deal_query_tiles(const Work& work) const {
    const RowTiling& tiling = call_.tiling;
    const int64_t head_groups = call_.problem.q_heads / tiling.heads.value();
    deal(
        [&](const Sequence& sequence) { return tiling.tile_count(sequence.queries) * head_groups; },
        [&](const Sequence& sequence, int64_t index, float* scratch) {
          const int32_t tiles = tiling.tile_count(sequence.queries);
          const Range tokens =
              tiling.tile_tokens(sequence.queries, static_cast<int32_t>(index % tiles));
          const auto first_head = static_cast<int32_t>(index / tiles) * tiling.heads.value();
          work(Tile{sequence, tokens.intersect({0, sequence.queries}), first_head}, scratch);
        });
  }

  // Cuts each sequence's queries or keys, from the first on, into stretches of `size` tokens. Calls
  // work(sequence, head, tokens, scratch) for each, in each head. Last ones come first, since under
  // a causal mask those queries take longest.
  template <class Work>
  void deal_stretches(int32_t Sequence::* length, int32_t size, int64_t heads,
                      const Work& work) const {
    deal([&](const Sequence& sequence) { return ceil_div(sequence.*length, size) * heads; },
         [&](const Sequence& sequence, int64_t index, float* scratch) {
           const int32_t count = ceil_div(sequence.*length, size);
           const int32_t begin = (count - 1 - narrow(index % count)) * size;
           work(sequence, narrow(index / count),
                Range{begin, lesser(begin + size, sequence.*length)}, scratch);
         });
  }

 private:
  const Call& call_;
  const Stream& stream_;
  float* scratch_;
};

}  // namespace attentile::cpu
