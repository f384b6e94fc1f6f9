#include "hopper/forward_choice.h"

#include <cinttypes>
#include <cstdlib>
#include <string_view>
#include <tuple>

#include "core/validate.h"

namespace attentile::hopper {
namespace {

bool needs_general_kernel(const AttentionProblem& problem) {
  // The other kernels find the largest q·k before scaling it, and divide by the scale.
  constexpr float kSmallestScale = 1e-20F;
  constexpr float kLargestScale = 1e20F;
  return problem.scale < kSmallestScale || problem.scale > kLargestScale || problem.softcap > 0 ||
         problem.mask_dtype != ATTENTILE_DTYPE_NONE ||
         has_input(problem, ATTENTILE_INPUT_ALIBI_SLOPES | ATTENTILE_INPUT_KEY_MASK |
                                ATTENTILE_INPUT_KEY_BIAS);
}

bool can_serve(const ForwardShape& shape, const AttentionProblem& problem) {
  return shape.dtype == problem.dtype && shape.head_dim >= problem.head_dim &&
         shape.value_dim >= problem.value_dim && (shape.general || !needs_general_kernel(problem));
}

// Lengths that stand for the whole batch. Of packed ones only the mean and a bound are known.
Sequence typical_sequence(const AttentionProblem& problem) {
  const auto typical = [&](bool packed, int64_t tokens, int64_t bound) {
    const int64_t mean = ceil_div(tokens, greater<int64_t>(problem.batch, 1));
    return static_cast<int32_t>(packed ? lesser(bound, 2 * mean) : bound);
  };
  return {0, 0, 0, greater(typical(packed_q(problem), problem.q_tokens, problem.max_seqlen_q), 1),
          typical(packed_k(problem), problem.k_tokens, problem.max_seqlen_k)};
}

Tiling make_tiling(const AttentionProblem& problem, const ForwardShape& shape,
                   const ptx::DeviceInfo& device, int32_t queries) {
  const auto heads = static_cast<int32_t>(greater(problem.q_heads, problem.k_heads));
  const auto group = static_cast<int32_t>(heads / problem.k_heads);
  const bool has_diagonal = problem.causal != 0 || problem.window_left >= 0 ||
                            problem.window_right >= 0 || problem.chunk > 0;
  const RowTiling rows = choose_row_tiling(shape.rows, group, queries, has_diagonal);
  // Each half of the chip keeps its own copy of what it reads, two sections are in flight at once,
  // and Q and the output stream through.
  constexpr int kSectionsInL2 = 7;
  const int64_t key_bytes = 2 * (problem.head_dim + problem.value_dim);
  return {.rows = rows,
          .units_per_sequence = Divisor(heads / rows.heads.value()),
          .units_per_k_head = Divisor(group / rows.heads.value()),
          .section_keys = static_cast<int32_t>(device.l2_bytes / kSectionsInL2 / key_bytes),
          .last_section_scale = has_diagonal ? 3 : 1,
          .band = Band(problem)};
}

int64_t count_works(const AttentionProblem& problem, const Tiling& tiling) {
  const int64_t tile_tokens = tiling.rows.tokens.value();
  int64_t tiles = problem.batch * ceil_div(problem.max_seqlen_q, tile_tokens);
  if (packed_q(problem)) tiles = lesser(tiles, problem.q_tokens / tile_tokens + problem.batch);
  return lesser<int64_t>(tiles, INT32_MAX) * tiling.units_per_sequence.value();
}

struct Estimate {
  double time;
  bool uneven;
};

// Samples a few tiles. The unit of time is one row's work on one key.
Estimate estimate(const AttentionProblem& problem, const ForwardShape& shape, const Tiling& tiling,
                  const Sequence& sequence, int multiprocessors) {
  constexpr int32_t kSamples = 8;
  constexpr double kKeysPerStep = 16;  // what a step and a work cost beyond their keys
  constexpr double kKeysPerWork = 48;
  const int32_t tiles = tiling.rows.tile_count(sequence.queries);
  const int32_t samples = lesser(tiles, kSamples);
  int32_t longest = 0;
  double mean_blocks = 0;
  for (int32_t sample = 0; sample < samples; ++sample) {
    const auto tile = static_cast<int32_t>(int64_t{tiles} * (2 * sample + 1) / (2 * samples));
    const int32_t blocks = tiling.work(sequence, {0, tile}, shape.keys).blocks.count;
    longest = greater(longest, blocks);
    mean_blocks += static_cast<double>(blocks) / samples;
  }
  const double works =
      static_cast<double>(problem.batch) * tiles * tiling.units_per_sequence.value();
  const auto time_of = [&](double blocks) {
    // A third consumer hides more of the softmax, and each key that is loaded serves more rows.
    const double rows = shape.rows == 192 ? 0.85 * shape.rows : shape.rows;
    return rows * (blocks * (shape.keys + kKeysPerStep) + kKeysPerWork);
  };
  return {greater(time_of(longest), time_of(mean_blocks) * works / multiprocessors),
          mean_blocks < longest};
}

}  // namespace

Status choose_forward(const AttentionProblem& problem, const ptx::DeviceInfo& device,
                      ForwardChoice& choice) {
  const char* pinned = std::getenv("ATTENTILE_HOPPER_KERNEL");
  const Sequence sequence = typical_sequence(problem);
  choice = {};
  std::tuple<int, bool, double> best_rank;
  for (const ForwardKernel* kernel : forward_kernels()) {
    const ForwardShape& shape = kernel->shape;
    if (!can_serve(shape, problem)) continue;
    if (pinned != nullptr && !std::string_view(kernel->name).ends_with(pinned)) continue;
    const int width = shape.head_dim + shape.value_dim;
    if (choice.kernel != nullptr && width > std::get<0>(best_rank)) continue;
    const Tiling tiling = make_tiling(problem, shape, device, sequence.queries);
    const auto [time, uneven] = estimate(problem, shape, tiling, sequence, device.multiprocessors);
    const std::tuple rank(width, shape.general, time);
    if (choice.kernel == nullptr || rank < best_rank) {
      choice = {kernel, tiling, count_works(problem, tiling), uneven};
      best_rank = rank;
    }
  }
  if (choice.kernel == nullptr) {
    return unsupported("no Hopper kernel in this build%s serves %s with head sizes %" PRId64
                       " and %" PRId64 " and these options",
                       pinned != nullptr ? " that ATTENTILE_HOPPER_KERNEL names" : "",
                       dtype_name(problem.dtype), problem.head_dim, problem.value_dim);
  }
  return {};
}

}  // namespace attentile::hopper
