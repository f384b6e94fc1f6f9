// merge_states on the GPU, a thread to a chunk of the output. It is bound by memory.
#include <cstdint>
#include <memory>
#include <string>

#include "core/merge.h"
#include "portable/chunk.h"
#include "portable/elementwise.h"
#include "portable/grid.h"
#include "ptx/driver.h"
#include "ptx/math.h"
#include "ptx/thread.h"

namespace attentile::gpu::portable {
namespace {

struct Params {
  MergeProblem problem;
  MergeTensors tensors;
  int64_t row_chunks;
  int64_t chunks;
};

template <int kChannels>
ATTENTILE_DEVICE void store_as(attentile_dtype dtype, void* data, int64_t offset,
                               const Floats<kChannels>& values) {
  if (dtype == ATTENTILE_DTYPE_BF16) return store_chunk(data, offset, rounded<Bf16>(values));
  if (dtype == ATTENTILE_DTYPE_FP16) return store_chunk(data, offset, rounded<Fp16>(values));
  store_chunk(data, offset, values);
}

template <class Element, int kChannels>
ATTENTILE_KERNEL(kMultiprocessorThreads)
void merge_states(const ATTENTILE_GRID_CONSTANT Params params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const MergeProblem& problem = params.problem;
  const MergeTensors& tensors = params.tensors;
  for (int64_t chunk = grid_thread(); chunk < params.chunks; chunk += grid_threads()) {
    const MergeRow row(problem, tensors, chunk / params.row_chunks);
    const int64_t channel = chunk % params.row_chunks * kChannels;
    const int64_t first = row.offset(tensors.outs) + channel;
    const float largest = row.largest_lse(problem.parts);

    // An empty part is loaded too, so that no load waits for a branch.
    Floats<kChannels> sums{};
    float total = 0;
    for (int64_t part = 0; part < problem.parts; ++part) {
      const auto values = widened(load_chunk<Element, kChannels>(
          tensors.outs.data, first + part * tensors.outs_part_stride));
      const float lse = row.lse(part);
      const bool empty = is_empty_part(lse);
      const float weight = empty ? 0 : ptx::exp2((lse - largest) * kLog2E);
      total += weight;
      ATTENTILE_UNROLL
      for (int i = 0; i < kChannels; ++i) sums.at[i] += weight * (empty ? 0 : values.at[i]);
    }

    const float factor = total == 0 ? 0 : ptx::reciprocal(total);
    ATTENTILE_UNROLL
    for (float& sum : sums.at) sum *= factor;
    store_as(problem.out_dtype, tensors.out.data, row.offset(tensors.out) + channel, sums);
    if (channel == 0 && tensors.lse.data != nullptr) {
      static_cast<float*>(tensors.lse.data)[row.offset(tensors.lse)] =
          largest + ptx::log2(total) * kLn2;
    }
  }
}

class Plan final : public MergePlan {
 public:
  Plan(const MergeProblem& problem, const Grid& grid) : MergePlan(problem), grid_(grid) {}

  std::string describe() const override { return describe_plan(problem().backend, "merge_states"); }

  Status run(const MergeTensors& tensors, const Stream& stream) const override {
    if (row_count(problem()) == 0) return {};
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));
    const bool wide = problem().value_dim % kWideChunk == 0 &&
                      allows_wide_chunks(tensors.outs, problem().dtype, tensors.outs_part_stride) &&
                      allows_wide_chunks(tensors.out, problem().out_dtype);
    return wide ? launch<kWideChunk>(tensors, stream) : launch<1>(tensors, stream);
  }

 private:
  template <int kChannels>
  Status launch(const MergeTensors& tensors, const Stream& stream) const {
    const int64_t row_chunks = problem().value_dim / kChannels;
    const Params params{problem(), tensors, row_chunks, row_count(problem()) * row_chunks};
    const ptx::Launch launch = grid_.launch(params.chunks, stream);
    switch (problem().dtype) {
      case ATTENTILE_DTYPE_BF16:
        return ptx::launch<merge_states<Bf16, kChannels>>(launch, params);
      case ATTENTILE_DTYPE_FP16:
        return ptx::launch<merge_states<Fp16, kChannels>>(launch, params);
      default:
        return ptx::launch<merge_states<float, kChannels>>(launch, params);
    }
  }

  Grid grid_;
};

}  // namespace

Status plan_merge(const MergeProblem& problem, std::unique_ptr<MergePlan>& plan) {
  Grid grid;
  ATTENTILE_TRY(grid.fit(problem.backend, problem.device));
  plan = std::make_unique<Plan>(problem, grid);
  return {};
}

}  // namespace attentile::gpu::portable
