// The CPU plan: checks the lengths, and deals tiles out to the caller's threads. Tiles follow from
// the shapes alone and one thread computes each, so the thread count never changes a result.
#include "cpu/attention.h"

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <string>

#include "core/validate.h"
#include "cpu/instruction_sets.h"
#include "cpu/kernel.h"

namespace attentile::cpu {
namespace {

// Numbers a run's tiles by sequence, then head, so that neighbours read the same keys.
class TileCursor {
 public:
  explicit TileCursor(const Call& call)
      : tiling_(call.tiling),
        queries_(query_lengths(call.problem, call.tensors)),
        keys_(key_lengths(call.problem, call.tensors)),
        batch_size_(call.problem.batch),
        head_groups_(call.problem.q_heads / call.tiling.heads.value()) {}

  // Empty beyond the last tile. `index` never decreases from one call to the next.
  std::optional<Tile> seek(int64_t index) {
    for (; batch_ < batch_size_; ++batch_) {
      const Extent queries = queries_.extent(batch_);
      const int32_t tiles = tiling_.tile_count(queries.length);
      const int64_t within = index - tiles_before_;
      if (within < tiles * head_groups_) {
        const Range tokens =
            tiling_.tile_tokens(queries.length, static_cast<int32_t>(within % tiles));
        return Tile{make_sequence(batch_, queries, keys_.extent(batch_)),
                    tokens.intersect({0, queries.length}),
                    static_cast<int32_t>(within / tiles) * tiling_.heads.value()};
      }
      tiles_before_ += tiles * head_groups_;
    }
    return std::nullopt;
  }

  int64_t count() {
    seek(INT64_MAX);
    return tiles_before_;
  }

 private:
  RowTiling tiling_;
  Lengths queries_;
  Lengths keys_;
  int64_t batch_size_;
  int64_t head_groups_;
  int32_t batch_ = 0;
  int64_t tiles_before_ = 0;
};

struct Work {
  const Call& call;
  Kernel* kernel;
  float* scratch;
  std::atomic<int64_t> next_tile = 0;
};

void run_task(void* argument, int32_t task) {
  Work& work = *static_cast<Work*>(argument);
  float* scratch = work.scratch + int64_t{task} * work.call.layout.size;
  TileCursor cursor(work.call);
  while (const auto tile = cursor.seek(work.next_tile.fetch_add(1, std::memory_order_relaxed))) {
    work.kernel(work.call, *tile, scratch);
  }
}

Status check_lengths(const AttentionProblem& problem, const AttentionTensors& tensors) {
  const Lengths queries = query_lengths(problem, tensors);
  const Lengths keys = key_lengths(problem, tensors);
  uint32_t errors = 0;
  for (int32_t batch = 0; batch < problem.batch; ++batch) {
    errors |= queries.extent(batch).errors | keys.extent(batch).errors;
  }
  return check_error_bits(errors);
}

void clear_rows(const AttentionProblem& problem, const AttentionTensors& tensors, int32_t slab,
                Range tokens) {
  const int64_t bytes = element_bytes(problem.dtype);
  auto* out = static_cast<std::byte*>(tensors.out.data);
  auto* lse = static_cast<float*>(tensors.lse.data);
  for (int32_t token = tokens.begin; token < tokens.end; ++token) {
    for (int32_t head = 0; head < problem.q_heads; ++head) {
      std::memset(out + offset_of(tensors.out.strides, slab, token, head) * bytes, 0,
                  problem.value_dim * bytes);
      if (lse != nullptr) lse[offset_of(tensors.lse.strides, slab, token, head)] = -kInfinity;
    }
  }
}

// Rows that belong to no sequence are in no tile.
void clear_unused_rows(const AttentionProblem& problem, const AttentionTensors& tensors) {
  const Lengths queries = query_lengths(problem, tensors);
  for (int32_t batch = 0; batch < problem.batch; ++batch) {
    const Extent extent = queries.extent(batch);
    clear_rows(problem, tensors, extent.slab, {extent.length, extent.owned});
  }
  if (packed_q(problem)) {
    const Range span = queries.packed_span(static_cast<int32_t>(problem.batch));
    clear_rows(problem, tensors, 0, {0, span.begin});
    clear_rows(problem, tensors, 0, {span.end, queries.tokens});
  }
}

// Packs as many heads as fit, which is the choice for one query. The kernel's cost follows the rows
// in use, so a partial tile wastes nothing, and fewer tokens waste less on a mask's diagonal.
RowTiling choose_tiling(const AttentionProblem& problem) {
  const auto group_size = static_cast<int32_t>(problem.q_heads / problem.k_heads);
  return choose_row_tiling(kTileRows, group_size, /*queries=*/1, /*has_diagonal=*/false);
}

int32_t most_rows(const AttentionProblem& problem, const RowTiling& tiling) {
  return tiling.heads.value() *
         lesser(tiling.tokens.value(), static_cast<int32_t>(problem.max_seqlen_q));
}

class Plan final : public AttentionPlan {
 public:
  Plan(const AttentionProblem& problem, InstructionSet instruction_set)
      : problem_(problem),
        instruction_set_(instruction_set),
        tiling_(choose_tiling(problem)),
        layout_(problem, most_rows(problem, tiling_)) {}

  size_t workspace_bytes() const override { return scratch_bytes() + kCacheLineBytes; }

  std::string describe() const override {
    using std::to_string;
    return std::string("backend=cpu kernel=tiled isa=") + instruction_set_.name +
           " tile=" + to_string(kTileRows) + "x" + to_string(kBlockKeys) +
           " packed_heads=" + to_string(tiling_.heads.value()) +
           " threads=" + to_string(problem_.cpu_threads);
  }

  Status run(const AttentionTensors& tensors, void* workspace,
             const Stream& stream) const override {
    ATTENTILE_TRY(check_lengths(problem_, tensors));
    clear_unused_rows(problem_, tensors);

    size_t bytes = workspace_bytes();
    void* scratch = std::align(kCacheLineBytes, scratch_bytes(), workspace, bytes);
    const Call call{problem_, tensors, Band(problem_), make_score(problem_, tensors),
                    tiling_,  layout_};
    Work work{call, instruction_set_.kernel, static_cast<float*>(scratch)};
    const int64_t tasks = lesser<int64_t>(problem_.cpu_threads, TileCursor(call).count());
    if (tasks > 1 && stream.parallel_for != nullptr) {
      stream.parallel_for(stream.parallel_context, static_cast<int32_t>(tasks), run_task, &work);
    } else {
      run_task(&work, 0);
    }
    return {};
  }

 private:
  size_t scratch_bytes() const { return sizeof(float) * layout_.size * problem_.cpu_threads; }

  AttentionProblem problem_;
  InstructionSet instruction_set_;
  RowTiling tiling_;
  ScratchLayout layout_;
};

}  // namespace

Status plan_attention(const AttentionProblem& problem, std::unique_ptr<AttentionPlan>& plan) {
  InstructionSet instruction_set{};
  ATTENTILE_TRY(select_instruction_set(instruction_set));
  plan = std::make_unique<Plan>(problem, instruction_set);
  return {};
}

}  // namespace attentile::cpu
