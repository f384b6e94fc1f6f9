// Follows a decode kernel: joins the parts of the units that were cut, and clears the unused rows.
// The order of a row's additions depends only on how many parts it has.
#include <cstdint>

#include "gpu/decode_params.h"
#include "gpu/decode_results.h"
#include "gpu/guess.h"
#include "gpu/line.h"
#include "gpu/unused_rows.h"
#include "gpu/work_ring.h"
#include "ptx/driver.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/scan.h"

namespace attentile::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / tile::kWarpThreads;

struct Exchange {
  PartSums of[kThreads];
};

// Each thread takes several groups of columns at once.
template <class Element>
ATTENTILE_DEVICE void merge_two(const MergeParams& params, const CutUnit& cut) {
  constexpr int kFours = kReadsInFlight / 2;
  for (int32_t first = cut.fours.begin + ptx::thread_index(); first < cut.fours.end;
       first += kFours * kThreads) {
    PartSums joined[kFours];
    ATTENTILE_UNROLL
    for (int index = 0; index < kFours; ++index) {
      const PartReader read(params.results, cut.parts,
                            lesser(first + index * kThreads, cut.fours.end - 1));
      joined[index] = join({read(0), read(1)});
    }
    ATTENTILE_UNROLL
    for (int index = 0; index < kFours; ++index) {
      const int32_t four = first + index * kThreads;
      if (four < cut.fours.end)
        write_four<Element>(params.splitting, params.results, cut.unit, four, joined[index]);
    }
  }
}

// Joins every `step`th of `count` parts, from `first`; `step` is 2 to the power of `step_bits`.
template <class Read>
ATTENTILE_DEVICE PartSums join_strided(int first, int count, int step_bits, Read read) {
  return join_some<kReadsInFlight>(((count - 1 - first) >> step_bits) + 1,
                                   [&](int index) { return read(first + (index << step_bits)); });
}

// As many threads share a group of columns as it takes to read all its parts at once. Neighbours
// take neighbouring columns, so the sharers meet in shared memory.
template <class Element>
ATTENTILE_DEVICE void merge_many(const MergeParams& params, const CutUnit& cut) {
  static_assert(kThreads == 1 << 8 && kReadsInFlight == 1 << 3 &&
                kMaxSplits <= kReadsInFlight * 32);
  auto& exchange = ptx::shared_storage<Exchange>();
  const int sharer_bits = 32 - ptx::leading_zeros((cut.parts.count - 1) / kReadsInFlight);
  const int block_fours = kThreads >> sharer_bits;
  const int sharer = ptx::thread_index() >> (8 - sharer_bits);
  const int own = ptx::thread_index() & (block_fours - 1);
  for (int32_t first = cut.fours.begin; first < cut.fours.end; first += block_fours) {
    const int32_t four = first + own;
    const bool takes_part = four < cut.fours.end;
    PartSums joined;
    if (takes_part)
      joined = join_strided(sharer, cut.parts.count, sharer_bits,
                            PartReader(params.results, cut.parts, four));
    for (int bits = sharer_bits; bits > 0; bits -= 3) {
      ptx::sync_block();
      exchange.of[ptx::thread_index()] = joined;
      ptx::sync_block();
      const int left_bits = greater(bits - 3, 0);
      if (!takes_part || sharer >= 1 << left_bits) continue;
      joined = join_strided(sharer, 1 << bits, left_bits,
                            [&](int other) { return exchange.of[other * block_fours + own]; });
    }
    if (takes_part && sharer == 0)
      write_four<Element>(params.splitting, params.results, cut.unit, four, joined);
  }
}

// Without cut_units, a task is a fraction of a unit whose parts are fixed.
ATTENTILE_DEVICE CutUnit find_fixed_parts(const MergeParams& params, int32_t task) {
  const Splitting& splitting = params.splitting;
  const int32_t index = params.fractions.quotient(task);
  uint32_t errors = 0;  // the decode kernel reports them
  const Sequence sequence =
      splitting.sequence(params.sequence_units.quotient(index), errors, Peek{});
  if (params.sequence_units.remainder(index) >= splitting.units(sequence.queries)) return {};
  const Unit unit = splitting.unit(sequence, params.sequence_units.remainder(index));
  const int32_t count = params.fractions.value();
  const Range fours = params.results.fraction(unit, params.fractions.remainder(task), count);
  if (const int32_t rows = params.task_rows; rows > 0) {
    return {unit, {index * count * rows, (index * count + 1) * rows, rows, count}, fours};
  }
  const Cut cut = splitting.fixed_cut(unit, splitting.blocks_of(splitting.keys_of(unit)).size());
  return {unit, splitting.fixed_rows(unit, cut), fours};
}

// A share that ends with a sequence cuts nothing there. Its task then need not wait, and so leaves
// its multiprocessor to the next kernel.
ATTENTILE_DEVICE bool is_known_whole(const MergeParams& params, int32_t task) {
  if (params.team_sequences == 0) return false;
  const Splitting& splitting = params.splitting;
  int32_t own_end = 0;
  if (uint32_t errors = 0; params.schedule == nullptr) {
    own_end = tile::running_sum(splitting.width(lane_sequence(splitting, errors, Peek{})));
  }
  const auto end_of_first = [&](int32_t sequences) {
    if (params.schedule != nullptr) return scheduled_end(params.schedule, sequences - 1);
    return sequences > 0 ? ptx::shuffle(own_end, sequences - 1) : 0;
  };
  const int32_t team = splitting.team.quotient(task / 2);
  const Range share = Shares(end_of_first(splitting.batch), splitting.teams).of(team);
  return end_of_first((team + task % 2) * params.team_sequences) ==
         (task % 2 == 0 ? share.begin : share.end);
}

template <class Element>
ATTENTILE_KERNEL(kThreads)
void merge_parts(const ATTENTILE_GRID_CONSTANT MergeParams params) {
  // All kernels before the decode kernel have ended, so the lengths may be read at once.
  ptx::allow_next_kernel();
  const bool fixed = params.cut_units == nullptr;
  for (int32_t task = ptx::block_index(); task < params.tasks; task += ptx::block_count()) {
    if (is_known_whole(params, task)) continue;
    CutUnit cut{};
    if (fixed) cut = find_fixed_parts(params, task);
    ptx::wait_for_previous_kernel();
    if (!fixed) cut = params.cut_units[task];
    if (cut.parts.count == 2) merge_two<Element>(params, cut);
    if (cut.parts.count > 2) merge_many<Element>(params, cut);
  }
  // One block must wait, since this kernel's end stands for that of the decode kernel.
  if (ptx::block_index() == 0 || params.clears_unused_rows) ptx::wait_for_previous_kernel();
  if (params.clears_unused_rows) {
    const Splitting& splitting = params.splitting;
    const DecodeResults& results = params.results;
    const RowOutputs outputs{splitting.group.value() * splitting.k_heads.value(),
                             {results.out, results.value_dim},
                             {},
                             results.lse};
    clear_unused_rows(splitting.queries, splitting.batch, outputs,
                      ptx::block_index() * kWarps + tile::warp_index(),
                      ptx::block_count() * kWarps);
  }
}

}  // namespace

Status launch_merge_parts(ptx::Launch launch, attentile_dtype dtype, const MergeParams& params) {
  launch.threads = kThreads;
  launch.shared_bytes = sizeof(Exchange);
  return dtype == ATTENTILE_DTYPE_BF16 ? ptx::launch<merge_parts<Bf16>>(launch, params)
                                       : ptx::launch<merge_parts<Fp16>>(launch, params);
}

}  // namespace attentile::gpu
