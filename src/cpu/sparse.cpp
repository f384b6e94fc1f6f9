#include "cpu/sparse.h"

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/validate.h"
#include "cpu/instruction_sets.h"
#include "cpu/run.h"
#include "cpu/tasks.h"

namespace attentile::cpu {
namespace {

class Plan final : public SparsePlan {
 public:
  Plan(const SegmentedProblem& problem, InstructionSet instruction_set)
      : SparsePlan(problem),
        instruction_set_(instruction_set),
        token_tiles_(ceil_div<int64_t>(problem.heads, kSparseHeads)),
        tiles_(problem.batch * problem.tokens * token_tiles_),
        threads_(clamped<int64_t>(tiles_, 1, problem.cpu_threads)) {}

  size_t workspace_bytes() const override {
    return threads_ * sizeof(SparseScratch) + kCacheLineBytes;
  }

  std::string describe() const override {
    return std::string("backend=cpu kernel=sparse isa=") + instruction_set_.name + " splits=1";
  }

  // Lists differ in length, so threads take tiles as they come free.
  Status run(const SegmentedTensors& tensors, void* workspace,
             const Stream& stream) const override {
    const SparseCall call{
        problem(), tensors.q, {problem(), tensors}, {problem(), tensors}, {problem(), tensors}};
    auto* scratch = reinterpret_cast<SparseScratch*>(aligned_floats(workspace));
    std::atomic<int64_t> next = 0;
    std::atomic<uint32_t> errors = call.keys.query_errors(0, 1);
    run_tasks(stream, threads_, [&](int32_t thread) {
      for (int64_t tile = next++; tile < tiles_; tile = next++) {
        const int64_t list = tile / token_tiles_;
        const TokenPlace token{narrow(list / problem().tokens), narrow(list % problem().tokens)};
        const int32_t first = narrow(tile % token_tiles_) * kSparseHeads;
        const Range heads{first, lesser(first + kSparseHeads, narrow(problem().heads))};
        errors |= instruction_set_.sparse(call, token, heads, scratch[thread]);
      }
    });
    return check_error_bits(errors);
  }

 private:
  InstructionSet instruction_set_;
  int64_t token_tiles_;
  int64_t tiles_;
  int64_t threads_;
};

}  // namespace

Status plan_sparse_attention(const SegmentedProblem& problem, std::unique_ptr<SparsePlan>& plan) {
  InstructionSet instruction_set{};
  ATTENTILE_TRY(select_instruction_set(instruction_set));
  plan = std::make_unique<Plan>(problem, instruction_set);
  return {};
}

}  // namespace attentile::cpu
