// NSA's mean pooling, forward and backward. A thread sums one chunk of a row. Memory bounds it.
#include <cstdint>
#include <memory>
#include <string>

#include "portable/chunk.h"
#include "portable/elementwise.h"
#include "portable/grid.h"
#include "portable/pooling.h"

namespace attentile::gpu::portable {
namespace {

template <class Element, int kChannels>
ATTENTILE_DEVICE Floats<kChannels> sum_sources(const MeanPooling& pooling, const PooledRow& row,
                                               int64_t within, uint32_t& errors) {
  constexpr int kInFlight = 4;
  Floats<kChannels> sums{};
  ATTENTILE_NO_UNROLL
  for (int32_t first = row.sources.begin; first < row.sources.end; first += kInFlight) {
    Chunk<Element, kChannels> terms[kInFlight]{};
    ATTENTILE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int64_t offset =
          first + i < row.sources.end ? pooling.source_offset(row, first + i, errors) : -1;
      if (offset >= 0)
        terms[i] = load_chunk<Element, kChannels>(pooling.source.data, offset + within);
    }
    ATTENTILE_UNROLL
    for (int i = 0; i < kInFlight * kChannels; ++i) {
      sums.at[i % kChannels] += ptx::to_float(terms[i / kChannels].at[i % kChannels]);
    }
  }
  ATTENTILE_UNROLL
  for (float& sum : sums.at) sum *= pooling.factor;
  return sums;
}

template <class Element, int kChannels>
ATTENTILE_KERNEL(kMultiprocessorThreads)
void pool(const ATTENTILE_GRID_CONSTANT MeanPooling pooling) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int32_t chunks = pooling.dim / kChannels;
  const int32_t row_items = pooling.heads * chunks;
  uint32_t errors = 0;
  for (int64_t sequence = grid_thread(); sequence < pooling.batch; sequence += grid_threads()) {
    errors |= pooling.errors_of(static_cast<int32_t>(sequence));
  }
  for (int64_t item = grid_thread(); item < int64_t{pooling.rows} * row_items;
       item += grid_threads()) {
    const PooledRow row = pooling.row(static_cast<int32_t>(item / row_items), errors);
    if (!row.is_written) continue;
    const auto in_row = static_cast<int32_t>(item % row_items);
    const int32_t head = in_row / chunks;
    const int32_t channel = in_row % chunks * kChannels;
    const Floats<kChannels> means = sum_sources<Element, kChannels>(
        pooling, row, head * pooling.source.strides.head + channel, errors);
    store_chunk(pooling.target.data,
                offset_of(pooling.target.strides, row.place.slab, row.place.token, head) + channel,
                rounded<Element>(means));
  }
  if (errors != 0 && pooling.error_flag != nullptr) ptx::atomic_or(pooling.error_flag, errors);
}

template <class Element>
Status launch_typed(ptx::Launch launch, attentile_dtype dtype, const MeanPooling& pooling) {
  constexpr int64_t kBlocksToAMultiprocessor = 64;
  const bool is_wide = pooling.dim % kWideChunk == 0 && allows_wide_chunks(pooling.source, dtype) &&
                       allows_wide_chunks(pooling.target, dtype);
  const int64_t items =
      int64_t{pooling.rows} * pooling.heads * (pooling.dim / (is_wide ? kWideChunk : 1));
  launch.blocks = clamped<int64_t>(ceil_div<int64_t>(items, kThreads), 1,
                                   launch.blocks * kBlocksToAMultiprocessor);
  launch.threads = kThreads;
  return is_wide ? ptx::launch<pool<Element, kWideChunk>>(launch, pooling)
                 : ptx::launch<pool<Element, 1>>(launch, pooling);
}

class Plan final : public PoolPlan {
 public:
  Plan(const PoolProblem& problem, const Grid& grid) : PoolPlan(problem), grid_(grid) {}

  std::string describe() const override { return describe_plan(problem().backend, "nsa_compress"); }

  Status run(const MeanPooling& pooling, const Stream& stream) const override {
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));
    ptx::Launch launch = grid_.launch(0, stream);
    launch.blocks = grid_.resident_threads() / kMultiprocessorThreads;
    return launch_pooling(launch, problem().dtype, pooling);
  }

 private:
  Grid grid_;
};

}  // namespace

Status launch_pooling(ptx::Launch launch, attentile_dtype dtype, const MeanPooling& pooling) {
  if (dtype == ATTENTILE_DTYPE_BF16) return launch_typed<Bf16>(launch, dtype, pooling);
  if (dtype == ATTENTILE_DTYPE_FP16) return launch_typed<Fp16>(launch, dtype, pooling);
  return launch_typed<float>(launch, dtype, pooling);
}

Status plan_pooling(const PoolProblem& problem, std::unique_ptr<PoolPlan>& plan) {
  Grid grid;
  ATTENTILE_TRY(grid.fit(problem.backend, problem.device));
  plan = std::make_unique<Plan>(problem, grid);
  return {};
}

}  // namespace attentile::gpu::portable
