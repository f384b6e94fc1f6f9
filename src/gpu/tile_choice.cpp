#include "gpu/tile_choice.h"

#include <cinttypes>
#include <cstdlib>

#include "core/validate.h"

namespace attentile::gpu {
namespace {

// With batch_invariant, this sequence chooses the kernel and the packing for every batch.
constexpr Sequence kStandIn = batched_sequence(0, 4096, 4096);

// The queries or the keys.
struct Side {
  bool packed;
  int64_t tokens;
  int64_t bound;

  // A length that stands for the whole batch. Of packed ones only the mean and a bound are known.
  int32_t typical(int64_t batch) const {
    const int64_t mean = ceil_div(tokens, greater<int64_t>(batch, 1));
    return static_cast<int32_t>(packed ? lesser(bound, 2 * mean) : bound);
  }
};

Tiling make_tiling(const AttentionProblem& problem, const ptx::DeviceInfo& device, int tile_rows,
                   RowAxis axis, const Sequence& sequence) {
  // Each half of the chip keeps its own copy of what it reads, two sections are in flight at once,
  // and the rows' own tensors stream through.
  constexpr int kSectionsInL2 = 7;
  const auto k_heads = static_cast<int32_t>(problem.k_heads);
  const auto group = static_cast<int32_t>(greater<int64_t>(problem.q_heads / k_heads, 1));
  const bool has_diagonal = problem.causal != 0 || problem.window_left >= 0 ||
                            problem.window_right >= 0 || problem.chunk > 0 ||
                            has_custom_mask(problem);
  const int64_t section_tokens =
      device.l2_bytes / kSectionsInL2 / (2 * (problem.head_dim + problem.value_dim));

  if (axis == RowAxis::kQueries) {
    // Heads with masks of their own see different blocks, and odd groups would split a mask's.
    const bool packs =
        !has_custom_mask(problem) || (problem.custom_per_head == 0 && problem.mask_block_size == 0);
    const RowTiling rows =
        choose_row_tiling(tile_rows, packs ? group : 1, sequence.queries, has_diagonal);
    return {.rows = rows,
            .units_per_sequence = Divisor(k_heads * group / rows.heads.value()),
            .units_per_k_head = Divisor(group / rows.heads.value()),
            .section_keys = static_cast<int32_t>(section_tokens),
            .last_section_keys = static_cast<int32_t>(section_tokens * (has_diagonal ? 3 : 1)),
            .rows_are_keys = false,
            .paired = false,
            .band = Band(problem)};
  }
  // A tile of keys meets the whole group's queries, so works are few and long. The last section is
  // sized by its tiles: a few for each multiprocessor.
  const int64_t wave_tokens = int64_t{device.multiprocessors} * tile_rows;
  const int64_t levelling_tokens = 4 * wave_tokens;
  // Longest first over two waves, a block that ends a long tile takes a short one, as if paired.
  const int64_t own_tokens = has_custom_mask(problem) ? 2 * wave_tokens : section_tokens / group;
  return {.rows = {Divisor(1), Divisor(tile_rows)},
          .units_per_sequence = Divisor(k_heads),
          .units_per_k_head = Divisor(1),
          .section_keys = static_cast<int32_t>(own_tokens),
          .last_section_keys =
              static_cast<int32_t>(greater(own_tokens, has_diagonal ? levelling_tokens : 0)),
          .rows_are_keys = true,
          .paired = false,
          .band = Band::transposed(problem)};
}

int64_t count_works(int64_t batch, const Side& rows, const Tiling& tiling) {
  const int64_t tile_tokens = tiling.rows.tokens.value();
  int64_t tiles = batch * ceil_div(rows.bound, tile_tokens);
  if (rows.packed) tiles = lesser(tiles, rows.tokens / tile_tokens + batch);
  return lesser<int64_t>(tiles, INT32_MAX) * tiling.units_per_sequence.value();
}

// Pairs are dealt out in advance, so their lengths must be known and their waves nearly full.
void pair_if_it_pays(const AttentionProblem& problem, int multiprocessors, TiledProblem& tiled) {
  constexpr double kFullWaves = 0.92;
  const bool is_triangle = problem.causal != 0 && problem.window_left < 0 && problem.chunk == 0;
  if (!is_triangle || has_device_lengths(problem) || may_skip_blocks(problem)) return;
  const int64_t pairs =
      problem.batch * problem.k_heads *
      ceil_div(tiled.tiling.rows.tile_count(static_cast<int32_t>(problem.k_tokens)), 2);
  const auto places = static_cast<double>(round_up<int64_t>(pairs, multiprocessors));
  if (static_cast<double>(pairs) < kFullWaves * places) return;
  tiled.tiling.paired = true;
  tiled.works = pairs;
  tiled.uneven = false;
}

// Samples a few tiles.
void estimate(int64_t batch, const TileShape& shape, const Sequence& sequence, int multiprocessors,
              TiledProblem& tiled) {
  constexpr int32_t kSamples = 8;
  constexpr double kColumnsPerStep = 16;  // what a step and a work cost beyond their columns
  constexpr double kColumnsPerWork = 48;
  const Tiling& tiling = tiled.tiling;
  const int32_t tiles = tiling.rows.tile_count(sequence.queries);
  const int32_t samples = lesser(tiles, kSamples);
  int32_t longest = 0;
  int64_t all_blocks = 0;
  for (int32_t sample = 0; sample < samples; ++sample) {
    const auto tile = static_cast<int32_t>(int64_t{tiles} * (2 * sample + 1) / (2 * samples));
    const int32_t blocks = tiling.work(sequence, {0, tile}, shape.columns).blocks.count;
    longest = greater(longest, blocks);
    all_blocks += blocks;
  }
  const double mean_blocks = static_cast<double>(all_blocks) / samples;
  const double works = static_cast<double>(batch) * tiles * tiling.units_per_sequence.value();
  const auto time_of = [&](double blocks) {
    // More rows hide more of the softmax, and each column that is loaded serves more of them.
    const double rows = shape.rows * (shape.rows > 128 ? 0.85 : shape.rows < 128 ? 1.4 : 1);
    return rows * (blocks * (shape.columns + kColumnsPerStep) + kColumnsPerWork);
  };
  tiled.uneven = mean_blocks < longest;
  tiled.mean_columns = mean_blocks * shape.columns;
  tiled.time = greater(time_of(longest), time_of(mean_blocks) * works / multiprocessors);
}

}  // namespace

bool needs_general_kernel(const AttentionProblem& problem) {
  // The other kernels mask q·k and find its largest before scaling it, and divide by the scale.
  constexpr float kSmallestScale = 1e-20F;
  constexpr float kLargestScale = 1e20F;
  return problem.scale < kSmallestScale || problem.scale > kLargestScale || problem.softcap > 0 ||
         problem.dropout > 0 || problem.mask_dtype != ATTENTILE_DTYPE_NONE ||
         has_input(problem, ATTENTILE_INPUT_ALIBI_SLOPES | ATTENTILE_INPUT_KEY_MASK |
                                ATTENTILE_INPUT_KEY_BIAS);
}

bool can_serve(const TileShape& shape, const AttentionProblem& problem) {
  if (shape.custom != has_custom_mask(problem) && (shape.custom || !shape.general)) return false;
  if (shape.custom && problem.mask_block_size != 0 && shape.rows != 128) return false;
  return shape.dtype == problem.dtype && shape.head_dim >= problem.head_dim &&
         shape.value_dim >= problem.value_dim && (shape.general || !needs_general_kernel(problem));
}

TiledProblem tile_problem(const AttentionProblem& problem, const ptx::DeviceInfo& device,
                          const TileShape& shape, RowAxis axis, Footprint footprint) {
  const Side queries{packed_q(problem), problem.q_tokens, problem.max_seqlen_q};
  const Side keys{packed_k(problem), problem.k_tokens, problem.max_seqlen_k};
  const Side& rows = axis == RowAxis::kQueries ? queries : keys;
  const Side& columns = axis == RowAxis::kQueries ? keys : queries;
  const Sequence sequence =
      batched_sequence(0, greater(rows.typical(problem.batch), 1), columns.typical(problem.batch));
  TiledProblem tiled{};
  tiled.axis = axis;
  const bool invariant = problem.batch_invariant != 0;
  tiled.resident = footprint.resident_blocks(device, problem.sm_margin);
  ptx::DeviceInfo places = device;
  places.multiprocessors *= tiled.resident;
  tiled.tiling = make_tiling(problem, places, shape.rows, axis, invariant ? kStandIn : sequence);
  const bool has_rows = axis == RowAxis::kKeys || problem.q_heads > 0;
  tiled.works = has_rows ? count_works(problem.batch, rows, tiled.tiling) : 0;
  estimate(problem.batch, shape, sequence, device.multiprocessors, tiled);
  if (invariant) {
    TiledProblem stand_in = tiled;
    estimate(1, shape, kStandIn, 1, stand_in);
    tiled.time = stand_in.time;
  }
  if (axis == RowAxis::kKeys) pair_if_it_pays(problem, places.multiprocessors, tiled);
  return tiled;
}

TiledProblem tile_with(const AttentionProblem& problem, const ptx::DeviceInfo& device,
                       RowTiling rows) {
  const auto units =
      narrow(greater<int64_t>(problem.q_heads / problem.k_heads, 1)) / rows.heads.value();
  TiledProblem tiled{};
  tiled.axis = RowAxis::kQueries;
  tiled.tiling = make_tiling(problem, device, 1, tiled.axis, kStandIn);
  tiled.tiling.rows = rows;
  tiled.tiling.units_per_k_head = Divisor(units);
  tiled.tiling.units_per_sequence = Divisor(narrow(problem.k_heads) * units);
  const Side queries{packed_q(problem), problem.q_tokens, problem.max_seqlen_q};
  tiled.works = problem.q_heads > 0 ? count_works(problem.batch, queries, tiled.tiling) : 0;
  return tiled;
}

bool is_allowed_by_pin(std::string_view name) {
  const char* pinned = std::getenv("ATTENTILE_GPU_KERNEL");
  return pinned == nullptr || name.ends_with(pinned);
}

Status no_kernel_for(const AttentionProblem& problem) {
  const bool pinned = std::getenv("ATTENTILE_GPU_KERNEL") != nullptr;
  return unsupported("no %s kernel in this build%s serves %s with head sizes %" PRId64
                     " and %" PRId64 " and these options",
                     backend_name(problem.backend),
                     pinned ? " that ATTENTILE_GPU_KERNEL names" : "", dtype_name(problem.dtype),
                     problem.head_dim, problem.value_dim);
}

Status check_work_count(const TiledProblem& tiled) {
  if (tiled.works < kTokenLimit) return {};
  return unsupported("the problem has %" PRId64 " tiles; one call takes under 2^30", tiled.works);
}

Status check_mask_cells(const AttentionProblem& problem) {
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const double rows = real(problem.q_heads) * real(problem.q_tokens);
  const double scores = real(problem.batch) * rows * real(problem.k_tokens);
  if (!has_custom_mask(problem) || (scores < 0x1p56 && rows < 0x1p34)) return {};
  return unsupported("the problem has %.3g scores, too many for a custom mask; split it", scores);
}

}  // namespace attentile::gpu
