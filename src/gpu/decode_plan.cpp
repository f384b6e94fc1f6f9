#include "gpu/decode_plan.h"

#include <cinttypes>
#include <numeric>

#include "gpu/tile_choice.h"
#include "ptx/driver.h"

namespace attentile::gpu {
namespace {

// These few multiprocessors may stay idle, where that spares cuts or shares reads.
constexpr double kFullMachine = 0.95;

// Shorter runs of keys cost TMA more instructions than cp.async.
constexpr int64_t kShortestRun = 8;

bool can_serve(const DecodeShape& shape, const AttentionProblem& problem) {
  if (shape.dtype != problem.dtype || shape.fp8 != has_fp8_cache(problem)) return false;
  if (shape.width > kMostNarrowWidth) return is_wide(problem);
  return !is_wide(problem) && shape.width >= greater(problem.head_dim, problem.value_dim);
}

// Blocks that read the same keys at the same time find them in L2.
int32_t choose_team(int64_t sequence_units, int multiprocessors) {
  constexpr int32_t kLargestTeam = 8;
  for (int32_t team = kLargestTeam; team > 1; --team) {
    const int32_t busy = multiprocessors / team * team;
    if (sequence_units % team == 0 && busy >= kFullMachine * multiprocessors) return team;
  }
  return 1;
}

// Prefers a number of teams whose shares end where passes of equal length do.
int32_t choose_teams(int64_t passes, int32_t team, int multiprocessors) {
  const int32_t most = lesser(multiprocessors / team, kMaxSplits);
  for (int32_t teams = most; teams * team >= kFullMachine * multiprocessors; --teams) {
    if (passes % teams == 0 || teams % passes == 0) return teams;
  }
  return most;
}

FixedParts choose_fixed_parts(const AttentionProblem& problem, int64_t most_blocks) {
  constexpr int32_t kMostInvariantParts = 128;
  const bool wide = is_wide(problem);
  FixedParts fixed{};
  fixed.row_allowance = 2048;
  if (problem.num_splits > 0 || most_blocks == 1) {
    fixed.most = greater(problem.num_splits, 1);
  } else if (problem.batch_invariant != 0) {
    fixed.most = kMostInvariantParts;
    fixed.growth = wide || has_fp8_cache(problem) ? 32 : 8;
  }
  return fixed;
}

}  // namespace

DecodePlan::DecodePlan(const AttentionProblem& problem, const DecodeKernel& kernel,
                       int multiprocessors, int32_t most_queries)
    : problem_(problem),
      kernel_(kernel),
      multiprocessors_(multiprocessors),
      splitting_(make_units(problem, kernel.shape.rows, most_queries)) {
  const int64_t batch = greater<int64_t>(problem.batch, 1);
  const int64_t most_blocks =
      greater<int64_t>(ceil_div<int64_t>(problem.max_seqlen_k, kernel.shape.keys), 1);
  splitting_.block_keys = Divisor(kernel.shape.keys);
  splitting_.least_width = 1;
  splitting_.most_width = narrow(kTokenLimit / greater<int64_t>(batch, kSelfScheduledBatch));
  splitting_.fixed = choose_fixed_parts(problem, most_blocks);
  splitting_.short_pass = batch > kSelfScheduledBatch ? 8 : 0;

  const auto units_of = [&](int64_t queries) {
    return splitting_.units(
        narrow(clamped<int64_t>(queries, 1, greater(splitting_.most_queries, 1))));
  };
  // Where query counts may differ, only a team that fits a single query keeps all its blocks busy.
  const bool is_ragged = has_input(problem, ATTENTILE_INPUT_SEQLENS_Q) ||
                         (packed_q(problem) && problem.q_tokens != batch * splitting_.most_queries);
  const int64_t typical_units = units_of(is_ragged ? 1 : splitting_.most_queries);
  const int32_t team = choose_team(typical_units, multiprocessors);
  const int64_t most_passes = batch * ceil_div(units_of(problem.max_seqlen_q), team);
  const int64_t teams = choose_teams(batch * typical_units / team, team, multiprocessors);
  splitting_.team = Divisor(team);
  splitting_.teams = Divisor(narrow(lesser(teams, lesser(most_passes, teams) * most_blocks)));

  // A lone sequence has nothing to balance, and the merge can place fixed parts while it waits.
  if (batch == 1 && cuts_at_shares() && splitting_.teams.value() % most_passes == 0) {
    splitting_.fixed.most = narrow(splitting_.teams.value() / most_passes);
    splitting_.fixed.row_allowance = blocks() * kernel.shape.rows;
  }

  merge_.clears_unused_rows = has_query_lengths(problem) && most_queries >= problem.max_seqlen_q;
  use_clusters_if_they_fit(most_blocks);
  plan_parts(most_blocks);
  if (cluster_parts_ > 1) merge_.tasks = 0;
  if (problem.batch > kSelfScheduledBatch) {
    schedule_offset_ = workspace_.add(problem.batch * sizeof(int32_t));
  }
}

// Few short sequences are bound by latency. If each unit can have a cluster with a block for each
// of its parts, the clusters merge them and spare a launch.
void DecodePlan::use_clusters_if_they_fit(int64_t most_blocks) {
  // Two launches must fit side by side, or the second cannot start early.
  constexpr double kClusterRoom = 0.4;
  FixedParts& fixed = splitting_.fixed;
  if (!is_hopper(problem_.backend) || is_wide(problem_) || problem_.batch > kSelfScheduledBatch ||
      has_query_lengths(problem_)) {
    return;
  }
  const bool is_automatic = problem_.num_splits == 0;
  const int64_t parts =
      is_automatic ? ceil_div<int64_t>(most_blocks, 2) : lesser<int64_t>(fixed.most, most_blocks);
  const int64_t units = splitting_.units(splitting_.most_queries);
  const int64_t blocks = problem_.batch * units * parts;
  if (parts < 2 || parts > kReadsInFlight || blocks == 0 ||
      static_cast<double>(blocks) > kClusterRoom * multiprocessors_) {
    return;
  }
  if (is_automatic && problem_.batch_invariant == 0) fixed.most = narrow(parts);
  cluster_parts_ = narrow(parts);
  splitting_.team = Divisor(1);
  splitting_.teams = Divisor(narrow(blocks));
  splitting_.least_width = splitting_.most_width = narrow(units * parts);
}

// Makes room for the parts' sums, and shares their merging out.
void DecodePlan::plan_parts(int64_t most_blocks) {
  FixedParts& fixed = splitting_.fixed;
  const int64_t head_rows = int64_t{splitting_.most_queries} * splitting_.group.value();
  int64_t all_rows = 0;
  if (cuts_at_shares()) {
    part_rows_ = narrow(lesser<int64_t>(head_rows, kernel_.shape.rows));
    merge_.tasks = splitting_.teams.value() > 1 ? 2 * blocks() : 0;
    all_rows = int64_t{merge_.tasks} * part_rows_;
    cut_units_offset_ = workspace_.add(size_t{2} * blocks() * sizeof(CutUnit));
  } else if (const int64_t parts = lesser<int64_t>(fixed.most, most_blocks); parts > 1) {
    fixed.sequence_rows =
        narrow(lesser<int64_t>(fixed.row_allowance, parts * head_rows * problem_.k_heads));
    all_rows = problem_.batch * fixed.sequence_rows;
    // A sequence with more rows has no room for two parts.
    const int64_t cut_rows = lesser<int64_t>(head_rows, fixed.row_allowance / 2 / problem_.k_heads);
    const int64_t units = ceil_div<int64_t>(cut_rows, kernel_.shape.rows) * problem_.k_heads;
    const int64_t all_units = problem_.batch * units;
    merge_.sequence_units = Divisor(narrow(greater<int64_t>(units, 1)));
    merge_.fractions = Divisor(
        narrow(clamped<int64_t>(2 * multiprocessors_ / greater<int64_t>(all_units, 1), 1, parts)));
    merge_.tasks = narrow(all_units * merge_.fractions.value());
  }
  sums_offset_ = workspace_.add(all_rows * sizeof(RowSums));
  values_offset_ = workspace_.add(all_rows * problem_.value_dim * sizeof(float));
}

std::string DecodePlan::describe() const {
  const auto number = [](int64_t value) { return std::to_string(value); };
  const int32_t most = splitting_.fixed.most;
  const std::string splits = cuts_at_shares()              ? "balanced"
                             : splitting_.fixed.growth > 0 ? "invariant"
                                                           : number(most);
  return std::string("kernel=") + kernel_.name + " tile=" + number(kernel_.shape.rows) + "x" +
         number(kernel_.shape.keys) + " packed_heads=" + number(splitting_.group.value()) +
         " team=" + number(splitting_.team.value()) + " blocks=" + number(blocks()) +
         " splits=" + splits + (cluster_parts_ > 1 ? ",in_clusters" : "");
}

Status DecodePlan::map_sources(DecodeParams& params) const {
  if (!is_hopper(problem_.backend)) return {};
  const bool paged = is_paged(problem_);
  const int64_t run_keys = paged ? std::gcd<int64_t>(problem_.page_size, 32) : 32;
  const int64_t tokens = paged ? problem_.page_size : problem_.k_tokens;
  const int64_t slabs = paged ? problem_.pages : (packed_k(problem_) ? tokens : problem_.batch);
  const bool widens_in_place = is_wide(problem_) && has_fp8_cache(problem_);
  if (run_keys < kShortestRun || tokens < run_keys || slabs == 0 || widens_in_place) return {};
  params.run_keys = narrow(run_keys);
  const auto map = [&](const RowSource& source, int32_t row_bytes, ptx::TensorMap& target) {
    const auto wide = [](int64_t value) { return static_cast<uint64_t>(value); };
    const Strides& strides = source.strides;
    return ptx::encode_tensor_map(
        {source.data,
         {wide(row_bytes / 2), wide(problem_.k_heads), wide(tokens), wide(slabs)},
         {wide(strides.head), wide(strides.token), wide(strides.batch)},
         {64, 1, static_cast<uint32_t>(run_keys), 1}},
        target);
  };
  // Past a map's end, the extra columns are zeros.
  const bool extra_is_apart = has_latent_queries(problem_) && problem_.head_dim > 0;
  params.extra_column = extra_is_apart ? 0 : kernel_.shape.width;
  const int32_t k_bytes = params.k.row_bytes + (extra_is_apart ? 0 : params.k_extra.row_bytes);
  ATTENTILE_TRY(map(params.k, k_bytes, params.k_map));
  if (extra_is_apart) return map(params.k_extra, params.k_extra.row_bytes, params.second_map);
  if (!params.values_are_keys) return map(params.v, params.v.row_bytes, params.second_map);
  params.second_map = params.k_map;
  return {};
}

Status DecodePlan::make_schedule(const AttentionTensors& tensors, int32_t* schedule,
                                 const Stream& stream) const {
  ptx::DeviceScope scope;
  ATTENTILE_TRY(scope.enter(problem_.device));
  return launch_line_schedule(base_launch(problem_, multiprocessors_, stream),
                              with_lengths(splitting_, problem_, tensors), schedule);
}

Status DecodePlan::run(const AttentionTensors& tensors, void* workspace,
                       const Stream& stream) const {
  if (problem_.q_heads == 0) return {};
  ATTENTILE_TRY(check_forward_layouts(problem_, tensors));
  ptx::DeviceScope scope;
  ATTENTILE_TRY(scope.enter(problem_.device));
  ptx::Launch launch = base_launch(problem_, multiprocessors_, stream);

  DecodeParams params = make_decode_params(problem_, tensors, splitting_, kernel_.shape.width);
  // Keys that nobody reads again soon had better not push the tables and the parts' sums out of L2.
  // A pair of blocks stays close enough in step; a larger team drifts apart.
  const bool reads_once = splitting_.units(splitting_.most_queries) <= 2 * problem_.k_heads;
  params.eviction = reads_once ? ptx::Eviction::kFirst : ptx::Eviction::kNormal;
  ATTENTILE_TRY(map_sources(params));
  if (cuts_at_shares()) params.cut_units = part_of<CutUnit>(workspace, cut_units_offset_);
  params.part_rows = part_rows_;
  params.cluster_parts = cluster_parts_;
  params.results.part_sums = part_of<RowSums>(workspace, sums_offset_);
  params.results.part_values = part_of<float>(workspace, values_offset_);
  if (problem_.batch > kSelfScheduledBatch) {
    params.schedule = tensors.schedule;
    if (params.schedule == nullptr) {
      auto* const own = part_of<int32_t>(workspace, schedule_offset_);
      ATTENTILE_TRY(launch_line_schedule(launch, params.splitting, own));
      params.schedule = own;
    }
  }
  if (problem_.batch > 0) {
    launch.blocks = blocks();
    ATTENTILE_TRY(kernel_.launch(launch, params));
  }

  MergeParams merge = merge_;
  if (problem_.batch == 0) merge.tasks = 0;
  if (merge.tasks == 0 && !merge.clears_unused_rows) return {};
  merge.splitting = params.splitting;
  merge.cut_units = params.cut_units;
  if (cuts_at_shares() && splitting_.teams.remainder(splitting_.batch) == 0) {
    merge.schedule = params.schedule;
    merge.team_sequences = splitting_.teams.quotient(splitting_.batch);
  }
  merge.results = params.results;
  launch.blocks = merge.tasks > 0 ? lesser(merge.tasks, 4 * multiprocessors_) : multiprocessors_;
  return launch_merge_parts(launch, problem_.dtype, merge);
}

Status choose_decode_kernel(const AttentionProblem& problem, const ptx::DeviceInfo& device,
                            const DecodeKernel*& chosen) {
  chosen = nullptr;
  for (const DecodeKernel* kernel : kernels_of(problem.backend).decode) {
    if (!can_serve(kernel->shape, problem) || !kernel->footprint.fits(device)) continue;
    if (chosen == nullptr || kernel->shape.width < chosen->shape.width) chosen = kernel;
  }
  return chosen != nullptr ? Status() : no_kernel_for(problem);
}

Status plan_decode(const AttentionProblem& problem, const ptx::DeviceInfo& device,
                   int32_t most_queries, std::unique_ptr<DecodePlan>& plan) {
  if (has_latent_queries(problem) && problem.head_dim > kExtraColumns) {
    return unsupported("head_dim is %" PRId64 "; with q_latent the %s back end takes at most %d",
                       problem.head_dim, backend_name(problem.backend), kExtraColumns);
  }
  const int64_t rows = lesser<int64_t>(most_queries, problem.max_seqlen_q) * problem.q_heads;
  const bool has_fixed_parts = problem.batch_invariant != 0 || problem.num_splits > 1;
  if (rows >= kTokenLimit / 2 || (has_fixed_parts && problem.batch >= kTokenLimit / 2048)) {
    return unsupported("the problem has %" PRId64 " sequences of up to %" PRId64
                       " rows, which is more than one decode call takes",
                       problem.batch, rows);
  }
  const DecodeKernel* kernel = nullptr;
  ATTENTILE_TRY(choose_decode_kernel(problem, device, kernel));
  const int resident = kernel->footprint.resident_blocks(device, problem.sm_margin);
  plan = std::make_unique<DecodePlan>(problem, *kernel, device.multiprocessors * resident,
                                      most_queries);
  return {};
}

}  // namespace attentile::gpu
