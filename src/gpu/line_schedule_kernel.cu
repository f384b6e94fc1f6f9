// Makes a decode schedule: where each sequence ends on the line of core/splitting.h.
#include <cstdint>

#include "gpu/decode_params.h"
#include "gpu/line.h"
#include "ptx/driver.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / tile::kWarpThreads;

struct Params {
  Splitting splitting;
  int32_t* schedule;
};

struct WarpTotals {
  int32_t of[kWarps];
};

ATTENTILE_KERNEL(kThreads) void make_line_schedule(const ATTENTILE_GRID_CONSTANT Params params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  auto& totals = ptx::shared_storage<WarpTotals>();
  const Splitting& splitting = params.splitting;
  const int warp = tile::warp_index();
  int32_t before = 0;
  for (int32_t first = 0; first < splitting.batch; first += kThreads) {
    const int32_t index = first + ptx::thread_index();
    uint32_t errors = 0;  // attention reports them
    int32_t end =
        before + tile::running_sum(index < splitting.batch
                                       ? splitting.width(splitting.sequence(index, errors))
                                       : 0);
    if (ptx::lane_index() == tile::kWarpThreads - 1) totals.of[warp] = end - before;
    ptx::sync_block();
    for (int other = 0; other < kWarps; ++other) {
      if (other < warp) end += totals.of[other];
      before += totals.of[other];
    }
    if (index < splitting.batch) params.schedule[index] = end;
    ptx::sync_block();
  }
}

}  // namespace

Status launch_line_schedule(ptx::Launch launch, const Splitting& splitting, int32_t* schedule) {
  launch.blocks = 1;
  launch.threads = kThreads;
  launch.shared_bytes = sizeof(WarpTotals);
  return ptx::launch<make_line_schedule>(launch, Params{splitting, schedule});
}

}  // namespace attentile::gpu
