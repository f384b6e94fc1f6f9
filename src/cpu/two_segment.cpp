#include "cpu/two_segment.h"

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "cpu/instruction_sets.h"
#include "cpu/run.h"
#include "cpu/tasks.h"

namespace attentile::cpu {
namespace {

constexpr int32_t kTileRows = TwoSegmentScratch::kRows;

class Plan final : public TwoSegmentPlan {
 public:
  Plan(const TwoSegmentProblem& problem, InstructionSet instruction_set)
      : TwoSegmentPlan(problem),
        instruction_set_(instruction_set),
        item_tiles_(ceil_div<int64_t>(problem.tokens * problem.heads, kTileRows)),
        tiles_(problem.batch * item_tiles_),
        threads_(clamped<int64_t>(tiles_, 1, problem.cpu_threads)) {}

  size_t workspace_bytes() const override {
    return threads_ * sizeof(TwoSegmentScratch) + kCacheLineBytes;
  }

  std::string describe() const override {
    return std::string("backend=cpu kernel=two_segment isa=") + instruction_set_.name + " splits=1";
  }

  // Causal tiles differ in length, so threads take tiles as they come free.
  Status run(const TwoSegmentTensors& tensors, void* workspace,
             const Stream& stream) const override {
    const TwoSegmentCall call{problem(), tensors.k, tensors.v, {problem(), tensors}};
    auto* scratch = reinterpret_cast<TwoSegmentScratch*>(aligned_floats(workspace));
    std::atomic<int64_t> next = 0;
    run_tasks(stream, threads_, [&](int32_t thread) {
      for (int64_t tile = next++; tile < tiles_; tile = next++) {
        const int32_t first = narrow(tile % item_tiles_) * kTileRows;
        const Range rows{first, lesser(first + kTileRows, call.rows.count())};
        instruction_set_.two_segment(call, narrow(tile / item_tiles_), rows, scratch[thread]);
      }
    });
    return {};
  }

 private:
  InstructionSet instruction_set_;
  int64_t item_tiles_;
  int64_t tiles_;
  int64_t threads_;
};

}  // namespace

Status plan_two_segment_attention(const TwoSegmentProblem& problem,
                                  std::unique_ptr<TwoSegmentPlan>& plan) {
  InstructionSet instruction_set{};
  ATTENTILE_TRY(select_instruction_set(instruction_set));
  plan = std::make_unique<Plan>(problem, instruction_set);
  return {};
}

}  // namespace attentile::cpu
