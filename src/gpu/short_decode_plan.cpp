#include <cstdlib>

#include "gpu/decode_call.h"
#include "gpu/plan_parts.h"
#include "gpu/short_decode.h"
#include "gpu/tile_choice.h"
#include "ptx/driver.h"

namespace attentile::gpu {
namespace {

bool can_serve(const AttentionProblem& problem) {
  const int64_t rows = problem.max_seqlen_q * (problem.q_heads / problem.k_heads);
  return rows > 0 && rows <= 2 * kShortRows && problem.batch > 0 &&
         problem.batch * problem.q_heads < kTokenLimit / kShortRows &&
         greater(problem.head_dim, problem.value_dim) <= 128 && !is_wide(problem) &&
         !has_query_lengths(problem) && !has_fp8_cache(problem) && !needs_general_kernel(problem) &&
         !has_custom_mask(problem) && !has_input(problem, ATTENTILE_INPUT_TREE_MASK) &&
         problem.batch_invariant == 0 && problem.num_splits == 0 && problem.sm_margin == 0;
}

bool is_turned_off() {
  return std::getenv("ATTENTILE_NO_SHORT_DECODE") != nullptr ||
         std::getenv("ATTENTILE_GPU_KERNEL") != nullptr;
}

}  // namespace

ShortDecodePlan::ShortDecodePlan(const AttentionProblem& problem, const ptx::DeviceInfo& device)
    : problem_(problem),
      splitting_(make_units(problem, kShortRows, kTokenLimit)),
      units_(splitting_.units(splitting_.most_queries)) {
  share_out(device);
  if (parts_ == 1 || in_clusters_) return;
  part_rows_ = unit_rows();
  sums_offset_ = workspace_.add(blocks() * part_rows_ * sizeof(RowSums));
  values_offset_ = workspace_.add(blocks() * part_rows_ * problem.value_dim * sizeof(float));
}

// Tries these in turn until a warp has one round of keys: a small block or a cluster of them, a
// large block or a cluster of those, and large ones all over the card.
void ShortDecodePlan::share_out(const ptx::DeviceInfo& device) {
  const int64_t places = device.multiprocessors / (problem_.batch * units_);
  if (places <= 1) {
    // On a full card, warps without keys only cost time. The join needs one for each four rows.
    const int64_t needed = greater<int64_t>(
        ceil_div<int64_t>(problem_.max_seqlen_k, kShortWarpKeys), ceil_div(unit_rows(), 4));
    if (needed < warps_) warps_ = narrow(greater(needed, places + 1));
    if (places == 0 || needed <= warps_) return;
  }
  const auto take = [&](int64_t warps, int64_t most_parts) {
    warps_ = narrow(lesser<int64_t>(warps, device.shared_bytes / short_warp_bytes(width())));
    const auto wanted = ceil_div<int64_t>(problem_.max_seqlen_k, int64_t{warps_} * kShortWarpKeys);
    parts_ = narrow(greater<int64_t>(lesser(wanted, most_parts), 1));
  };
  const int64_t cluster = is_hopper(problem_.backend) ? lesser<int64_t>(places, kReadsInFlight) : 1;
  take(kMostShortWarps / 2, cluster);
  if (parts_ == 2) take(kMostShortWarps, 1);
  // Clusters of large blocks cannot have every multiprocessor, since each lies within one GPC.
  if (rounds() > 1) take(kMostShortWarps, cluster > 2 ? lesser(cluster, places * 3 / 4) : cluster);
  in_clusters_ = parts_ > 1;
  if (rounds() <= 1 || parts_ == places) return;
  // Where no multiprocessor is free for it to start early, the merge kernel costs about a round.
  if (in_clusters_ && places <= kReadsInFlight && rounds() <= rounds_of(places) + 1) return;
  take(kMostShortWarps, lesser<int64_t>(places, kMaxSplits));
  in_clusters_ = false;
}

int64_t ShortDecodePlan::rounds_of(int64_t parts) const {
  return ceil_div(problem_.max_seqlen_k, parts * warps_ * kShortWarpKeys);
}

std::optional<ShortDecodePlan> ShortDecodePlan::find(const AttentionProblem& problem,
                                                     const ptx::DeviceInfo& device) {
  if (!can_serve(problem) || is_turned_off()) return {};
  const ShortDecodePlan plan(problem, device);
  // Nothing balances sequences of different lengths, so in a batch none may take long.
  const bool fills_card_alone = problem.batch == 1 && plan.blocks() <= device.multiprocessors &&
                                plan.blocks() * 10 >= device.multiprocessors * 9 &&
                                plan.warps_ == kMostShortWarps;
  const int most_rounds = plan.warps_ > kMostShortWarps / 2 ? 9 : 2;
  if (plan.rounds() > most_rounds && !fills_card_alone) return {};
  return plan;
}

std::string ShortDecodePlan::describe() const {
  const auto number = [](int64_t value) { return std::to_string(value); };
  return std::string("kernel=short_decode_") + dtype_name(problem_.dtype) + "_d" + number(width()) +
         " tile=" + number(kShortRows) + "x" + number(int64_t{warps_} * kShortWarpKeys) +
         " packed_heads=" + number(splitting_.group.value()) + " blocks=" + number(blocks()) +
         " splits=" + number(parts_) + (in_clusters_ ? ",in_clusters" : "");
}

Status ShortDecodePlan::run(const AttentionTensors& tensors, void* workspace,
                            const Stream& stream) const {
  ATTENTILE_TRY(check_forward_layouts(problem_, tensors));
  ptx::DeviceScope scope;
  ATTENTILE_TRY(scope.enter(problem_.device));
  ShortDecodeParams params{make_decode_params(problem_, tensors, splitting_, width()),
                           Divisor(units_), Divisor(parts_), warps_};
  params.cluster_parts = in_clusters_ ? parts_ : 1;
  const ptx::Launch launch = base_launch(problem_, narrow(blocks()), stream);
  if (part_rows_ == 0) return launch_short_decode(launch, problem_.dtype, width(), params);

  params.part_rows = part_rows_;
  params.results.part_sums = part_of<RowSums>(workspace, sums_offset_);
  params.results.part_values = part_of<float>(workspace, values_offset_);
  ATTENTILE_TRY(launch_short_decode(launch, problem_.dtype, width(), params));
  MergeParams merge{};
  merge.splitting = params.splitting;
  merge.task_rows = part_rows_;
  merge.fractions = params.parts;
  merge.sequence_units = params.units;
  merge.tasks = narrow(blocks());
  merge.results = params.results;
  return launch_merge_parts(launch, problem_.dtype, merge);
}

}  // namespace attentile::gpu
