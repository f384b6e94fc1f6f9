// Block 0 lists the sequences. The other blocks clear the output rows that no work will write.
#include <cstdint>

#include "gpu/prepare.h"
#include "gpu/unused_rows.h"
#include "ptx/driver.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / tile::kWarpThreads;

// Sequences are sorted by the power of two of their key count. A tally holds a number of sequences
// in its high half and of works in its low half, so that one atomic add reserves both.
struct Scratch {
  static constexpr int kClasses = 33;
  uint64_t tallies[kClasses];
  uint32_t has_bad_offsets;
};

// Whether either cu_seqlens is at fault anywhere. The whole block calls this.
ATTENTILE_DEVICE bool find_bad_offsets(const ScheduleParams& params) {
  uint32_t& found = ptx::shared_storage<Scratch>().has_bad_offsets;
  if (ptx::thread_index() == 0) found = 0;
  ptx::sync_block();
  for (int32_t batch = ptx::thread_index(); batch < params.batch; batch += kThreads) {
    const auto is_bad = [batch](const Lengths& side) {
      return side.starts != nullptr && !side.has_sound_offsets(batch);
    };
    if (is_bad(params.queries) || is_bad(params.keys)) ptx::atomic_or(&found, 1);
  }
  ptx::sync_block();
  return found != 0;
}

// One side's extents, asked for in rising order. After a bad offset, a packed sequence may lie over
// an earlier one. It then counts as empty, so that no row has two writers in either pass.
class ExtentReader {
 public:
  ATTENTILE_DEVICE ExtentReader(const Lengths& side, bool may_overlap)
      : side_(side), may_overlap_(may_overlap && side.starts != nullptr) {}

  ATTENTILE_DEVICE Extent read(int32_t batch) {
    for (; may_overlap_ && scanned_ < batch; ++scanned_) {
      const Extent earlier = side_.extent(scanned_);
      owned_end_ = greater(owned_end_, earlier.slab + earlier.owned);
    }
    Extent extent = side_.extent(batch);
    if (extent.slab < owned_end_) extent.length = 0;
    return extent;
  }

 private:
  const Lengths& side_;
  bool may_overlap_;
  int32_t scanned_ = 0;
  int32_t owned_end_ = 0;
};

// Calls visit(sequence, works) for the thread's share of the sequences that are to be listed.
template <class Visit>
ATTENTILE_DEVICE void for_each_sequence(const ScheduleParams& params, bool may_overlap,
                                        Visit visit) {
  ExtentReader query_side(params.queries, may_overlap);
  ExtentReader key_side(params.keys, may_overlap);
  for (int32_t batch = ptx::thread_index(); batch < params.batch; batch += kThreads) {
    const Extent queries = query_side.read(batch);
    const Extent keys = key_side.read(batch);
    const uint32_t errors = queries.errors | keys.errors;
    if (errors != 0 && params.error_flag != nullptr) ptx::atomic_or(params.error_flag, errors);
    if (queries.length <= params.skipped_queries) continue;
    visit(make_sequence(batch, queries, keys), params.tiling.works_of(queries.length));
  }
}

ATTENTILE_DEVICE void list_sequences(const ScheduleParams& params) {
  auto& tallies = ptx::shared_storage<Scratch>().tallies;
  const bool may_overlap = find_bad_offsets(params);
  const auto reserve = [&](const Sequence& sequence, int32_t works) {
    return ptx::atomic_add(&tallies[ptx::leading_zeros(sequence.keys)],
                           uint64_t{1} << 32U | static_cast<uint32_t>(works));
  };
  if (ptx::thread_index() < Scratch::kClasses) tallies[ptx::thread_index()] = 0;
  ptx::sync_block();
  for_each_sequence(params, may_overlap, reserve);
  ptx::sync_block();
  if (ptx::thread_index() == 0) {
    uint64_t before = 0;
    for (uint64_t& tally : tallies) {
      const uint64_t own = tally;
      tally = before;
      before += own;
    }
    *params.header = {0, static_cast<int32_t>(before >> 32U), static_cast<int32_t>(before)};
  }
  ptx::sync_block();
  for_each_sequence(params, may_overlap, [&](const Sequence& sequence, int32_t works) {
    const uint64_t before = reserve(sequence, works);
    params.listed[before >> 32U] = {sequence, static_cast<int32_t>(before) + works};
  });
}

// After a bad offset, a sequence that counts as empty may still claim rows, so all are cleared.
ATTENTILE_DEVICE void clear_outputs(const ScheduleParams& params, int32_t warp, int32_t warps) {
  if (params.queries.starts != nullptr && find_bad_offsets(params)) {
    clear_rows(params.outputs, 0, {0, params.queries.tokens}, warp, warps);
  } else {
    clear_gaps(params.queries, params.batch, params.outputs, warp, warps);
  }
}

ATTENTILE_KERNEL(kThreads) void make_schedule(const ATTENTILE_GRID_CONSTANT ScheduleParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (params.listed == nullptr) {
    if (ptx::thread_index() == 0) *params.header = {};
  } else if (ptx::block_index() == 0) {
    list_sequences(params);
  } else {
    clear_outputs(params, (ptx::block_index() - 1) * kWarps + tile::warp_index(),
                  (ptx::block_count() - 1) * kWarps);
  }
}

}  // namespace

Status launch_schedule(ptx::Launch launch, const ScheduleParams& params) {
  const bool has_unused_rows = params.queries.starts != nullptr || params.queries.used != nullptr;
  launch.blocks = has_unused_rows ? 1 + launch.blocks : 1;
  launch.threads = kThreads;
  launch.shared_bytes = sizeof(Scratch);
  return ptx::launch<make_schedule>(launch, params);
}

}  // namespace attentile::gpu
