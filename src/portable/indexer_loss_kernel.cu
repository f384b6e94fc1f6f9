// The indexer's loss on a GPU: the plan, and its two kernels that read no queries or keys.
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/checks.h"
#include "core/indexer_loss.h"
#include "portable/chunk.h"
#include "portable/elementwise.h"
#include "portable/grid.h"
#include "portable/loss_indexer.h"
#include "portable/loss_key_sums.h"
#include "portable/loss_target.h"
#include "portable/loss_walk.h"
#include "ptx/driver.h"
#include "ptx/thread.h"
#include "tile/softmax.h"

namespace attentile::gpu::portable {
namespace {

// For each multiprocessor: 248 MiB on 132 of them, which holds a token each at 240k keys.
constexpr int64_t kChunkBytesEach = int64_t{1920} << 10U;

// A block, as compare_distributions takes it.
struct BlockTeam {
  using Sum = float;
  static constexpr int32_t kSize = 512;

  struct Shared {
    float warps[kSize / tile::kWarpThreads];
  };

  ATTENTILE_DEVICE static int32_t rank() { return ptx::thread_index(); }
  ATTENTILE_DEVICE static float max(float value) { return across_block(value, greater<float>); }
  ATTENTILE_DEVICE static float sum(float value) {
    return across_block(value, [](float a, float b) { return a + b; });
  }

 private:
  template <class Join>
  ATTENTILE_DEVICE static float across_block(float value, Join join) {
    auto& warps = ptx::shared_storage<Shared>().warps;
    value = across_lanes(value, 1, join);
    if (ptx::lane_index() == 0) warps[rank() / tile::kWarpThreads] = value;
    ptx::sync_block();
    // The even and the odd lanes each have all the warps.
    value = across_lanes(warps[ptx::lane_index() / 2], 2, join);
    ptx::sync_block();
    return value;
  }
};

ATTENTILE_KERNEL(BlockTeam::kSize)
void compare_rows(const ATTENTILE_GRID_CONSTANT LossCall call) {
  const uint32_t errors =
      compare_distributions<tile::FastMath>(call, block_token(call), BlockTeam{});
  if (errors != 0 && BlockTeam::rank() == 0 && call.tensors.error_flag != nullptr) {
    ptx::atomic_or(call.tensors.error_flag, errors);
  }
}

ATTENTILE_KERNEL(kThreads) void clear_sums(const ATTENTILE_GRID_CONSTANT KeySumMemory sums) {
  ptx::wait_for_previous_kernel();
  for (int64_t chunk = grid_thread(); chunk < sums.chunks(); chunk += grid_threads()) {
    sums.clear(chunk);
  }
}

template <class Element>
class Plan final : public LossPlan {
 public:
  Plan(const LossProblem& problem, const Grid& grid, int32_t multiprocessors)
      : LossPlan(problem, multiprocessors * kChunkBytesEach, multiprocessors), grid_(grid) {}

  std::string describe() const override {
    return describe_plan(problem().backend, "indexer_loss") +
           " chunk_tokens=" + std::to_string(chunk_tokens());
  }

 private:
  size_t scratch_bytes(bool backward) const override {
    return backward ? KeySumMemory(problem(), nullptr).chunks() * sizeof(tile::Chunk) : 0;
  }

  Status admit(const LossCall& call) const override {
    const auto check = [&](const char* name, const auto& tensor) -> Status {
      if (allows_wide_chunks(tensor, problem().dtype)) return {};
      return unsupported("%s has an address or a stride that is no multiple of 16 bytes", name);
    };
    ATTENTILE_TRY(check("index_q", call.tensors.index_q));
    ATTENTILE_TRY(check("index_k", call.tensors.index_k));
    ATTENTILE_TRY(check("q", call.tensors.q));
    ATTENTILE_TRY(check("k", call.tensors.k));
    ATTENTILE_TRY(check("d_index_q", call.gradients.d_index_q));
    return check("d_index_k", call.gradients.d_index_k);
  }

  Status compare(const LossCall& call, void* /*scratch*/, const Stream& stream) const override {
    const int threads = target_warps(call.heads) * tile::kWarpThreads;
    ATTENTILE_TRY(launch<find_log_masses<Element>>(
        by_token(call, threads, sizeof(TargetShared<Element>), stream), call));
    ATTENTILE_TRY(launch<find_logits<Element>>(
        by_token(call, kLossThreads, sizeof(IndexShared<Element>), stream), call));
    return launch<compare_rows>(by_token(call, BlockTeam::kSize, sizeof(BlockTeam::Shared), stream),
                                call);
  }

  Status clear_key_sums(const LossCall& call, void* scratch, const Stream& stream) const override {
    const KeySumCall params{call, {problem(), scratch}};
    ATTENTILE_TRY(launch<clear_sums>(grid_.launch(params.sums.chunks(), stream), params.sums));
    if (problem().deterministic == 0) return {};
    return launch<bound_key_terms<Element>>(by_token(call, kIndexChannels, 0, stream), params);
  }

  Status differentiate(const LossCall& call, void* scratch, const Stream& stream) const override {
    ATTENTILE_TRY(launch<differentiate_queries<Element>>(
        by_token(call, kLossThreads, sizeof(IndexStages<Element>), stream), call));
    return launch<differentiate_keys<Element>>(
        by_token(call, kLossThreads, sizeof(IndexShared<Element>), stream),
        KeySumCall{call, {problem(), scratch}});
  }

  Status write_key_sums(const LossCall& call, void* scratch, const Stream& stream) const override {
    return launch<round_key_sums<Element>>(
        grid_.launch(problem().k_tokens * kIndexChannels / 2, stream),
        KeySumCall{call, {problem(), scratch}});
  }

  static ptx::Launch by_token(const LossCall& call, int threads, size_t shared_bytes,
                              const Stream& stream) {
    return {.blocks = call.tokens.size(),
            .threads = threads,
            .shared_bytes = shared_bytes,
            .stream = stream.cuda_stream};
  }

  template <auto kKernel, class Params>
  Status launch(const ptx::Launch& shape, const Params& params) const {
    if (shape.blocks == 0) return {};
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));
    return ptx::launch<kKernel>(shape, params);
  }

  Grid grid_;
};

}  // namespace

Status plan_indexer_loss(const LossProblem& problem, std::unique_ptr<LossPlan>& plan) {
  if (problem.dtype == ATTENTILE_DTYPE_FP32) {
    return unsupported("dtype is fp32; on a GPU the indexer's loss takes bf16 or fp16");
  }
  Grid grid;
  ATTENTILE_TRY(grid.fit(problem.backend, problem.device));
  const int32_t multiprocessors = narrow(grid.resident_threads() / kMultiprocessorThreads);
  if (problem.dtype == ATTENTILE_DTYPE_BF16) {
    plan = std::make_unique<Plan<Bf16>>(problem, grid, multiprocessors);
  } else {
    plan = std::make_unique<Plan<Fp16>>(problem, grid, multiprocessors);
  }
  return {};
}

}  // namespace attentile::gpu::portable
