// The plans of the indexer and of top-k.
#include "gpu/planners.h"

#include <cinttypes>
#include <cstdint>
#include <memory>
#include <numeric>
#include <string>

#include "gpu/indexer_params.h"
#include "gpu/plan_parts.h"
#include "ptx/driver.h"

namespace attentile::gpu {
namespace {

// The 128-byte swizzle repeats every eight rows.
constexpr int64_t kPageMultiple = 8;
constexpr int64_t kMostWorkspaceBytes = int64_t{255} << 20U;

// The narrowest product that holds a sequence's tokens.
IndexTiling choose_tiling(const IndexerProblem& problem) {
  const int32_t token_columns = problem.heads <= kSetHeads ? kSetHeads : 2 * kSetHeads;
  int32_t columns = 64;
  while (columns < 256 && columns < problem.tokens * token_columns) columns *= 2;
  return {columns, columns / token_columns, columns < problem.tokens * token_columns};
}

// Splits rows while there are multiprocessors to spare, and long slices to shorten.
int32_t count_row_blocks(attentile_backend backend, int64_t rows, int32_t longest,
                         int multiprocessors) {
  if (!is_hopper(backend)) return 1;
  int32_t blocks = 1;
  while (blocks < kMostRowBlocks && 2 * blocks * rows <= multiprocessors &&
         longest > blocks * kTopkTileScores) {
    blocks *= 2;
  }
  return blocks;
}

template <class Problem>
Status run_topk(const TopkCall& call, bool ranges_are_ready, const Problem& problem,
                int multiprocessors, const Stream& stream) {
  if (call.rows.empty()) return {};
  ptx::DeviceScope scope;
  ATTENTILE_TRY(scope.enter(problem.device));
  const int32_t blocks =
      count_row_blocks(problem.backend, call.rows.size(), call.ranges.longest, multiprocessors);
  return launch_topk(
      {.blocks = 0, .threads = 0, .overlaps_previous = true, .stream = stream.cuda_stream},
      {call, blocks, ranges_are_ready});
}

class Indexer final : public IndexerBackendPlan {
 public:
  Indexer(const IndexerProblem& problem, const IndexTiling& tiling, int multiprocessors)
      : IndexerBackendPlan(problem, {.most_bytes = kMostWorkspaceBytes,
                                     .rows_in_wave = kTopkBlocksOnMultiprocessor * multiprocessors,
                                     .rows_in_tile = tiling.group_tokens()}),
        tiling_(tiling),
        multiprocessors_(multiprocessors) {}

  std::string describe() const override {
    return describe_backend(problem().backend) +
           " kernel=indexer columns=" + std::to_string(tiling_.columns) +
           " group_tokens=" + std::to_string(tiling_.group_tokens()) +
           " chunk_rows=" + std::to_string(chunk_rows());
  }

 private:
  bool paged() const { return problem().page_size > 0; }

  Status score(const LogitsCall& call, const Stream& stream) const override {
    const IndexKeys& keys = call.keys;
    ATTENTILE_TRY(check_layout("q", call.q, 1));
    ATTENTILE_TRY(check_layout("k", keys.codes, {keys.page_stride, keys.key_stride, 0}, 1));
    ATTENTILE_TRY(check_layout("k_scale", keys.scales, Strides{}));
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));

    const Divisor sequence_groups(ceil_div(narrow(problem().tokens), tiling_.group_tokens()));
    const auto group_of = [&](int32_t row) {
      const RowPlace at = call.ranges.place(row);
      return at.batch * sequence_groups.value() + at.token / tiling_.group_tokens();
    };
    IndexerParams params{
        .key_map = {},
        .call = call,
        .tiling = tiling_,
        .sequence_groups = sequence_groups,
        .groups = {group_of(call.rows.begin), group_of(call.rows.end - 1) + 1},
        .box_keys = std::gcd(narrow(problem().page_size), kIndexStageKeys),
        .has_keys = (paged() ? problem().pages : problem().k_tokens) > 0,
        // Keys that are read once should not push the logits out of L2.
        .eviction = sequence_groups.value() == 1 ? ptx::Eviction::kFirst : ptx::Eviction::kNormal,
        .small_inputs = {}};
    if (call.rows.begin == 0) list_small_inputs(params);
    if (params.has_keys && is_hopper(problem().backend)) ATTENTILE_TRY(map_keys(params));
    return kernels_of(problem().backend)
        .indexer({.blocks = multiprocessors_,
                  .threads = 0,
                  .overlaps_previous = true,
                  .stream = stream.cuda_stream},
                 params);
  }

  Status map_keys(IndexerParams& params) const {
    const IndexKeys& keys = params.call.keys;
    const auto wide = [](int64_t value) { return static_cast<uint64_t>(value); };
    constexpr uint32_t kRowElements = kIndexChannels / 2;
    return ptx::encode_tensor_map(
        {.data = keys.codes,
         .extents = {kRowElements, wide(paged() ? problem().page_size : problem().k_tokens),
                     wide(paged() ? problem().pages : 1), 1},
         .stride_bytes = {wide(keys.key_stride), wide(keys.page_stride), 0},
         .box = {kRowElements, static_cast<uint32_t>(params.box_keys), 1, 1}},
        params.key_map);
  }

  void list_small_inputs(IndexerParams& params) const {
    const LogitsCall& call = params.call;
    const PageTable& table = call.keys.table;
    const int64_t batch = problem().batch;
    const int64_t tokens = problem().tokens;
    const int64_t heads = problem().heads;
    const int64_t entries = table.page_size.ceil_quotient(call.ranges.keys);
    ByteSpan* next = params.small_inputs;
    const auto add = [&next]<class Element>(const Element* data, int64_t count) {
      if (data != nullptr) *next++ = {data, count * int64_t{sizeof(Element)}};
    };
    add(call.ranges.starts, batch * tokens);
    add(call.ranges.ends, batch * tokens);
    add(call.ranges.seqlens_k, batch);
    add(table.entries, (batch - 1) * table.batch_stride + entries);
    add(call.query({}, 0),
        offset_of(call.q.strides, batch - 1, tokens - 1, heads - 1) + kIndexChannels);
    add(call.weights.data,
        (batch - 1) * call.weights.batch_stride + (tokens - 1) * call.weights.token_stride + heads);
  }

  Status choose(const TopkCall& call, const Stream& stream) const override {
    const bool follows_logits = workspace_bytes() > 0;
    return run_topk(call, follows_logits, problem(), multiprocessors_, stream);
  }

  IndexTiling tiling_;
  int multiprocessors_;
};

class Topk final : public TopkBackendPlan {
 public:
  Topk(const TopkProblem& problem, int multiprocessors)
      : TopkBackendPlan(problem), multiprocessors_(multiprocessors) {}

  std::string describe() const override {
    const int32_t blocks = count_row_blocks(problem().backend, problem().batch * problem().tokens,
                                            narrow(problem().k_tokens), multiprocessors_);
    return describe_backend(problem().backend) +
           " kernel=topk row_blocks=" + std::to_string(blocks);
  }

  Status run(const TopkTensors& tensors, const Stream& stream) const override {
    return run_topk(make_call(problem(), tensors), false, problem(), multiprocessors_, stream);
  }

 private:
  int multiprocessors_;
};

}  // namespace

Status plan_indexer(const IndexerProblem& problem, std::unique_ptr<IndexerBackendPlan>& plan) {
  if (problem.page_size % kPageMultiple != 0) {
    return unsupported("page_size is %" PRId64 "; the %s back end's indexer takes multiples of 8",
                       problem.page_size, backend_name(problem.backend));
  }
  ptx::DeviceInfo device{};
  ATTENTILE_TRY(admit_device(problem.backend, problem.device, device));
  plan = std::make_unique<Indexer>(problem, choose_tiling(problem), device.multiprocessors);
  return {};
}

Status plan_topk(const TopkProblem& problem, std::unique_ptr<TopkBackendPlan>& plan) {
  ptx::DeviceInfo device{};
  ATTENTILE_TRY(admit_device(problem.backend, problem.device, device));
  plan = std::make_unique<Topk>(problem, device.multiprocessors);
  return {};
}

}  // namespace attentile::gpu
