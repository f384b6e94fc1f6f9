// Shares a forward problem's sequences among the forward, decode and 8-bit kernels.
#include <cstdlib>
#include <memory>
#include <optional>
#include <string>

#include "gpu/decode_plan.h"
#include "gpu/forward_plan.h"
#include "gpu/plan_parts.h"
#include "gpu/planners.h"
#include "gpu/short_decode.h"
#include "gpu/widened_plan.h"

namespace attentile::gpu {
namespace {

constexpr int32_t kLongestDraft = 16;

// For 16-bit keys without pages, which either kernel loads as fast. The forward kernel needs no
// second launch, and is the quicker from 64 rows up, unless it has too few tiles.
bool decoding_pays(const AttentionProblem& problem, int multiprocessors) {
  constexpr int64_t kFewKeys = 256;
  constexpr int64_t kFewRows = 32;
  if (problem.max_seqlen_q > kLongestDraft || problem.max_seqlen_k <= kFewKeys) return false;
  const int64_t rows = problem.max_seqlen_q * (problem.q_heads / problem.k_heads);
  const int64_t tiles = problem.batch * problem.k_heads;
  if (problem.max_seqlen_k <= 2 * kFewKeys && tiles < multiprocessors) return false;
  return rows <= kFewRows || tiles < multiprocessors / 5;
}

// The most queries of a sequence that goes to a decode kernel.
int32_t decoded_queries(const AttentionProblem& problem, int multiprocessors) {
  if (is_wide(problem) || has_input(problem, ATTENTILE_INPUT_TREE_MASK)) return kTokenLimit;
  if (problem.dropout > 0 || has_custom_mask(problem)) return 0;
  if (std::getenv("ATTENTILE_GPU_KERNEL") != nullptr) return 0;
  if (is_paged(problem) || has_fp8_cache(problem) || problem.batch_invariant != 0 ||
      problem.num_splits > 1) {
    return kLongestDraft;
  }
  return decoding_pays(problem, multiprocessors) ? kLongestDraft : 0;
}

// Whether K and V are worth rearranging for the 8-bit kernel. That takes many queries, and a
// workspace as large as they are, which a call on a big cache does not expect.
bool rearranging_pays(const AttentionProblem& problem) {
  constexpr int64_t kFewRows = 128;
  constexpr double kModestBytes = 0x1p30;
  const int64_t queries =
      packed_q(problem) ? problem.q_tokens / greater<int64_t>(problem.batch, 1) : problem.q_tokens;
  const int64_t typical = lesser(queries, problem.max_seqlen_q);
  const int64_t rows = typical * (problem.q_heads / problem.k_heads);
  const int64_t keys = packed_k(problem) ? problem.k_tokens / greater<int64_t>(problem.batch, 1)
                                         : problem.max_seqlen_k;
  const double bytes =
      static_cast<double>(problem.batch * keys) *
      static_cast<double>(problem.k_heads * (problem.head_dim + problem.value_dim));
  return typical > kLongestDraft && rows > kFewRows && (bytes <= kModestBytes || keys <= 2 * rows);
}

bool suits_fp8_kernel(const AttentionProblem& problem) {
  return has_fp8_queries(problem) && rearranging_pays(problem) && !is_wide(problem) &&
         problem.softcap == 0 && problem.mask_dtype == ATTENTILE_DTYPE_NONE &&
         problem.batch_invariant == 0 && problem.num_splits <= 1 &&
         !has_input(problem, ATTENTILE_INPUT_PAGE_TABLE | ATTENTILE_INPUT_TREE_MASK |
                                 ATTENTILE_INPUT_ALIBI_SLOPES | ATTENTILE_INPUT_KEY_BIAS);
}

class SharedOutPlan final : public AttentionPlan {
 public:
  SharedOutPlan(const AttentionProblem& problem, const ptx::DeviceInfo& device)
      : problem_(problem), device_(device) {}

  Status choose_kernels() {
    if (has_fp8_queries(problem_)) {
      Fp8Problem problem{problem_, {}};
      problem.method.qk_dtype = ATTENTILE_DTYPE_FP8_E4M3;
      problem.method.repair_tau = -1;
      return plan_fp8_attention(problem, fp8_);
    }
    short_decode_ = ShortDecodePlan::find(problem_, device_);
    if (short_decode_) return {};
    int32_t decoded = decoded_queries(problem_, device_.multiprocessors);
    const bool has_longer = decoded == 0 || problem_.max_seqlen_q > decoded;
    if (has_longer) {
      if (!has_query_lengths(problem_)) decoded = 0;
      ATTENTILE_TRY(plan_forward(problem_, device_, decoded, forward_));
    }
    return decoded > 0 ? plan_decode(problem_, device_, decoded, decode_) : Status();
  }

  size_t workspace_bytes() const override {
    if (fp8_) return fp8_->workspace_bytes();
    if (short_decode_) return short_decode_->workspace_bytes();
    // The two run one after the other, so they share it.
    return greater(forward_ ? forward_->workspace_bytes() : 0,
                   decode_ ? decode_->workspace_bytes() : 0);
  }

  std::string describe() const override {
    if (fp8_) return fp8_->describe();
    if (short_decode_) return describe_backend(problem_.backend) + " " + short_decode_->describe();
    if (!forward_) return describe_backend(problem_.backend) + " " + decode_->describe();
    return forward_->describe() + (decode_ ? "; for few queries, " + decode_->describe() : "");
  }

  Status run(const AttentionTensors& tensors, void* workspace,
             const Stream& stream) const override {
    if (fp8_) return fp8_->run(tensors, workspace, stream);
    if (short_decode_) return short_decode_->run(tensors, workspace, stream);
    if (forward_) ATTENTILE_TRY(forward_->run(tensors, workspace, stream));
    return decode_ ? decode_->run(tensors, workspace, stream) : Status();
  }

  Status make_schedule(const AttentionTensors& tensors, int32_t* schedule,
                       const Stream& stream) const override {
    if (decode_) return decode_->make_schedule(tensors, schedule, stream);
    // This plan reads no schedule, but another may.
    const AttentionProblem problem = widened_problem(problem_);
    const DecodeKernel* kernel = nullptr;
    ATTENTILE_TRY(choose_decode_kernel(problem, device_, kernel));
    return DecodePlan(problem, *kernel, device_.multiprocessors, kLongestDraft)
        .make_schedule(tensors, schedule, stream);
  }

 private:
  AttentionProblem problem_;
  ptx::DeviceInfo device_;
  std::unique_ptr<ForwardPlan> forward_;
  std::unique_ptr<DecodePlan> decode_;
  // Each of these takes the place of both.
  std::optional<ShortDecodePlan> short_decode_;
  std::unique_ptr<Fp8Plan> fp8_;
};

}  // namespace

Status plan_attention(const AttentionProblem& problem, std::unique_ptr<AttentionPlan>& plan) {
  ptx::DeviceInfo device{};
  ATTENTILE_TRY(admit_problem(problem, device));
  const bool widens =
      (has_fp8_queries(problem) || has_fp8_output(problem)) && !suits_fp8_kernel(problem);
  auto made = std::make_unique<SharedOutPlan>(widens ? widened_problem(problem) : problem, device);
  ATTENTILE_TRY(made->choose_kernels());
  plan = std::move(made);
  if (widens) plan = widened_plan(problem, device.multiprocessors, std::move(plan));
  return {};
}

}  // namespace attentile::gpu
