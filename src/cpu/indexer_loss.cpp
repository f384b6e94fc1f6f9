#include "cpu/indexer_loss.h"

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/validate.h"
#include "cpu/convert.h"
#include "cpu/instruction_sets.h"
#include "cpu/result.h"
#include "cpu/run.h"
#include "cpu/tasks.h"

namespace attentile::cpu {
namespace {

constexpr int64_t kChunkBytes = int64_t{16} << 20U;

struct LoneThread {
  using Sum = double;
  static constexpr int32_t kSize = 1;

  static int32_t rank() { return 0; }
  static float max(float value) { return value; }
  static float sum(Sum value) { return static_cast<float>(value); }
};

class Plan final : public LossPlan {
 public:
  Plan(const LossProblem& problem, InstructionSet instruction_set)
      : LossPlan(problem, kChunkBytes, problem.cpu_threads),
        instruction_set_(instruction_set),
        threads_(narrow(clamped<int64_t>(problem.tokens, 1, problem.cpu_threads))) {}

  std::string describe() const override {
    return std::string("backend=cpu kernel=indexer_loss isa=") + instruction_set_.name +
           " chunk_tokens=" + std::to_string(chunk_tokens());
  }

 private:
  size_t scratch_bytes(bool backward) const override {
    return kCacheLineBytes + threads_ * sizeof(LossScratch) +
           (backward ? sum_count() * sizeof(float) : 0);
  }

  int64_t sum_count() const { return problem().k_tokens * kIndexChannels; }

  static LossScratch* thread_memory(void* scratch) {
    return reinterpret_cast<LossScratch*>(aligned_floats(scratch));
  }

  float* key_sums(void* scratch) const {
    return reinterpret_cast<float*>(thread_memory(scratch) + threads_);
  }

  // Calls work(item, memory) for each item, on whichever thread is free.
  template <class Work>
  void share_out(Range items, void* scratch, const Stream& stream, const Work& work) const {
    std::atomic<int32_t> next = items.begin;
    run_tasks(stream, lesser(threads_, items.size()), [&](int32_t thread) {
      for (int32_t item = next++; item < items.end; item = next++) {
        work(item, thread_memory(scratch)[thread]);
      }
    });
  }

  Status compare(const LossCall& call, void* scratch, const Stream& stream) const override {
    std::atomic<uint32_t> errors = 0;
    share_out(call.tokens, scratch, stream, [&](int32_t token, LossScratch& memory) {
      instruction_set_.loss->score({call, problem().dtype, token, memory});
      errors |= compare_distributions<ScalarMath>(call, token, LoneThread{});
    });
    return check_error_bits(errors);
  }

  Status clear_key_sums(const LossCall& /*call*/, void* scratch,
                        const Stream& /*stream*/) const override {
    std::fill_n(key_sums(scratch), sum_count(), 0.0F);
    return {};
  }

  // One thread adds all of a key's terms, in the tokens' order, so any threads give the same bits.
  Status differentiate(const LossCall& call, void* scratch, const Stream& stream) const override {
    const LossKernels& kernels = *instruction_set_.loss;
    share_out(call.tokens, scratch, stream, [&](int32_t token, LossScratch& memory) {
      kernels.differentiate_queries({call, problem().dtype, token, memory});
    });
    share_out({0, threads_}, scratch, stream, [&](int32_t owner, LossScratch& memory) {
      for (int32_t token = call.tokens.begin; token < call.tokens.end; ++token) {
        kernels.differentiate_keys({call, problem().dtype, token, memory}, {owner, threads_},
                                   key_sums(scratch));
      }
    });
    return {};
  }

  Status write_key_sums(const LossCall& call, void* scratch, const Stream& stream) const override {
    with_element_type(problem().dtype, [&]<class Element>(Element) {
      for_each_row(stream, threads_, problem().k_tokens, kIndexChannels, [&](int64_t key) {
        const float* sums = key_sums(scratch) + key * kIndexChannels;
        std::transform(sums, sums + kIndexChannels,
                       row_at<Element>(call.gradients.d_index_k, narrow(key)),
                       [](float sum) { return from_float<Element>(sum); });
      });
    });
    return {};
  }

  InstructionSet instruction_set_;
  int32_t threads_;
};

}  // namespace

Status plan_indexer_loss(const LossProblem& problem, std::unique_ptr<LossPlan>& plan) {
  InstructionSet instruction_set{};
  ATTENTILE_TRY(select_instruction_set(instruction_set));
  plan = std::make_unique<Plan>(problem, instruction_set);
  return {};
}

}  // namespace attentile::cpu
