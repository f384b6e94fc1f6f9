#include "gpu/plan_parts.h"

#include <cinttypes>
#include <utility>

#include "ptx/driver.h"

namespace attentile::gpu {
namespace {

constexpr int64_t kChunkElements = 8;  // TMA and the stores move 16 bytes at least

Status check_problem(const AttentionProblem& problem) {
  if (problem.dtype == ATTENTILE_DTYPE_FP32) {
    return unsupported("dtype is fp32; the %s back end takes bf16 or fp16",
                       backend_name(problem.backend));
  }
  if (has_fp8_cache(problem) && (problem.head_dim % 16 != 0 || problem.value_dim % 16 != 0)) {
    return unsupported("head_dim is %" PRId64 " and value_dim %" PRId64
                       "; with an fp8 cache the %s back end takes multiples of 16",
                       problem.head_dim, problem.value_dim, backend_name(problem.backend));
  }
  if (problem.head_dim % kChunkElements != 0 || problem.value_dim % kChunkElements != 0) {
    return unsupported("head_dim is %" PRId64 " and value_dim %" PRId64
                       "; the %s back end takes multiples of 8, so pad them with zeros",
                       problem.head_dim, problem.value_dim, backend_name(problem.backend));
  }
  return {};
}

Status check_margin(const AttentionProblem& problem, const ptx::DeviceInfo& device) {
  if (problem.sm_margin >= device.multiprocessors) {
    return invalid_argument("sm_margin is %d; it must be under the device's %d multiprocessors",
                            problem.sm_margin, device.multiprocessors);
  }
  return {};
}

uint64_t wide(int64_t value) { return static_cast<uint64_t>(value); }

}  // namespace

Status admit_problem(const AttentionProblem& problem, ptx::DeviceInfo& device) {
  ATTENTILE_TRY(check_problem(problem));
  ATTENTILE_TRY(admit_device(problem.backend, problem.device, device));
  ATTENTILE_TRY(check_margin(problem, device));
  device.multiprocessors -= problem.sm_margin;
  return {};
}

Status check_layout(const char* name, const void* data, const Strides& strides, int element_bytes) {
  const int64_t stride_limit = (int64_t{1} << 40) / element_bytes;
  const int64_t all = strides.batch | strides.token | strides.head;
  if (reinterpret_cast<uintptr_t>(data) % 16 == 0 && all % (16 / element_bytes) == 0 &&
      all < stride_limit) {
    return {};
  }
  return unsupported("%s is at %p with strides (%" PRId64 ", %" PRId64 ", %" PRId64
                     "); a GPU takes multiples of 16 bytes, and strides under 2^40 bytes",
                     name, data, strides.batch, strides.token, strides.head);
}

Status check_forward_layouts(const AttentionProblem& problem, const AttentionTensors& tensors) {
  const int cache_bytes = element_bytes(problem.kv_dtype);
  ATTENTILE_TRY(check_layout("q", tensors.q, element_bytes(problem.dtype)));
  if (has_latent_queries(problem)) ATTENTILE_TRY(check_layout("q_latent", tensors.q_latent));
  ATTENTILE_TRY(check_layout("k", tensors.k, cache_bytes));
  ATTENTILE_TRY(check_layout("v", tensors.v, cache_bytes));
  return check_layout("out", tensors.out, element_bytes(problem.out_dtype));
}

ptx::Launch base_launch(const AttentionProblem& problem, int multiprocessors,
                        const Stream& stream) {
  // An early launch would wait on the very multiprocessors that a margin keeps free.
  return {.blocks = multiprocessors,
          .threads = 0,
          .overlaps_previous = problem.sm_margin == 0,
          .stream = stream.cuda_stream};
}

TensorMapper::TensorMapper(const AttentionProblem& problem, RowAxis side, int heads, int tokens,
                           const void* spare)
    : layout_{spare,
              {kChunkElements, 1, 1, 1},
              {},
              {64, static_cast<uint32_t>(heads), static_cast<uint32_t>(tokens), 1}} {
  const bool queries = side == RowAxis::kQueries;
  const int64_t all_heads = queries ? problem.q_heads : problem.k_heads;
  const int64_t all_tokens = queries ? problem.q_tokens : problem.k_tokens;
  const int64_t slabs =
      (queries ? packed_q(problem) : packed_k(problem)) ? all_tokens : problem.batch;
  empty_ = all_heads == 0 || all_tokens == 0 || slabs == 0;
  if (!empty_) layout_.extents = {0, wide(all_heads), wide(all_tokens), wide(slabs)};
}

Status TensorMapper::map(const attentile_input& tensor, int64_t columns,
                         ptx::TensorMap& map) const {
  ptx::TensorLayout layout = layout_;
  if (!empty_) {
    const Strides& strides = tensor.strides;
    layout.data = tensor.data;
    layout.extents[0] = wide(columns);
    layout.stride_bytes = {wide(2 * strides.head), wide(2 * strides.token),
                           wide(2 * strides.batch)};
  }
  return ptx::encode_tensor_map(layout, map);
}

SchedulePlan::SchedulePlan(const AttentionProblem& problem, const TiledProblem& tiled,
                           int multiprocessors, WorkspaceLayout& workspace, int32_t skipped_queries)
    : tiled_(tiled),
      blocks_(lesser<int64_t>(tiled.works, multiprocessors * tiled.resident)),
      skipped_queries_(skipped_queries),
      listed_(has_device_lengths(problem)),
      shared_queue_(listed_ ||
                    (tiled.works > blocks_ && (tiled.uneven || may_skip_blocks(problem)))) {
  if (shared_queue_) {
    offset_ = workspace.add(sizeof(ScheduleHeader) +
                            (listed_ ? problem.batch * sizeof(ListedSequence) : 0));
  }
}

std::string SchedulePlan::describe(const char* kernel, const TileShape& shape) const {
  const auto number = [](int64_t value) { return std::to_string(value); };
  return std::string("kernel=") + kernel + " tile=" + number(shape.rows) + "x" +
         number(shape.columns) + " packed_heads=" + number(tiled_.tiling.rows.heads.value()) +
         " schedule=" + (shared_queue_ ? "dynamic" : "static") +
         (tiled_.tiling.paired ? ",paired" : "") + " blocks=" + number(blocks_);
}

Status SchedulePlan::prepare(const ptx::Launch& launch, const AttentionProblem& problem,
                             const AttentionTensors& tensors, const RowOutputs& outputs,
                             void* workspace, Schedule& schedule) const {
  Lengths rows = query_lengths(problem, tensors);
  Lengths columns = key_lengths(problem, tensors);
  if (tiled_.axis == RowAxis::kKeys) std::swap(rows, columns);
  schedule = {};
  schedule.tiling = tiled_.tiling;
  if (!listed_ && tiled_.works > 0) {
    schedule.queries = rows.tokens;
    schedule.keys = columns.tokens;
    schedule.works = narrow(tiled_.works);
    schedule.order = tiled_.tiling.order(narrow(problem.batch), rows.tokens, columns.tokens);
  }
  if (!shared_queue_) return {};
  schedule.header = part_of<ScheduleHeader>(workspace, offset_);
  if (listed_) {
    schedule.listed = part_of<ListedSequence>(workspace, offset_ + sizeof(ScheduleHeader));
  }
  return launch_schedule(launch,
                         {schedule.header, schedule.listed, narrow(problem.batch), rows, columns,
                          tiled_.tiling, tensors.error_flag, outputs, skipped_queries_});
}

Status MaskSummaryPlan::prepare(const ptx::Launch& launch, const AttentionProblem& problem,
                                const AttentionTensors& tensors, void* workspace,
                                MaskSummary& summary) const {
  summary = shape_;
  if (summary.size() == 0) return {};
  summary.cells = part_of<uint8_t>(workspace, offset_);
  return launch_mask_summary(launch, {summary, tensors.mask, problem.mask_dtype,
                                      narrow(problem.mask_tokens), narrow(problem.k_tokens)});
}

MaskTilesPlan::MaskTilesPlan(const AttentionProblem& problem, const TiledProblem& tiled,
                             int32_t columns, WorkspaceLayout& workspace) {
  if (!has_custom_mask(problem)) return;
  const bool by_keys = shape_.rows_are_keys = tiled.axis == RowAxis::kKeys;
  const Divisor& rows = tiled.tiling.rows.tokens;
  shape_.band = Band(problem);
  shape_.sequence = batched_sequence(0, narrow(problem.q_tokens), narrow(problem.k_tokens));
  shape_.cell_queries = by_keys ? Divisor(columns) : rows;
  shape_.cell_keys = by_keys ? rows : Divisor(columns);

  const Sequence own = by_keys ? transposed(shape_.sequence) : shape_.sequence;
  MaskTiles& tiles = shape_.tiles;
  tiles.batch = problem.custom_per_sequence != 0 ? narrow(problem.batch) : 1;
  tiles.heads = problem.custom_per_head != 0 ? narrow(problem.q_heads) : 1;
  tiles.group = Divisor(by_keys ? narrow(problem.q_heads / problem.k_heads) : 1);
  tiles.units = tiles.group.ceil_quotient(tiles.heads);
  tiles.tiles = rows.ceil_quotient(own.queries);
  tiles.blocks = ceil_div(own.keys, columns);
  tiles.tile_tokens = rows;

  const size_t each_head = wide(tiles.batch) * tiles.tiles;
  cells_ = workspace.add(each_head * tiles.heads * tiles.blocks);
  counted_ = workspace.add(each_head * tiles.units * sizeof(CountedTile));
  ranked_ = workspace.add(each_head * tiles.units * sizeof(CountedTile));
}

Status MaskTilesPlan::prepare(const ptx::Launch& launch, const CustomMask& mask, void* workspace,
                              MaskTiles& tiles) const {
  if (!mask.exists()) return {};
  MaskTilesParams params = shape_;
  params.mask = mask;
  params.tiles.cells = part_of<uint8_t>(workspace, cells_);
  params.tiles.ranked = part_of<CountedTile>(workspace, ranked_);
  params.counted = part_of<CountedTile>(workspace, counted_);
  tiles = params.tiles;
  return launch_mask_tiles(launch, params);
}

}  // namespace attentile::gpu
