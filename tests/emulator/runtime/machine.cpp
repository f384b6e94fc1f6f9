#include "runtime/machine.h"

#include <algorithm>

#include "core/numeric.h"

namespace attentile::emulator {

constinit thread_local Thread* running_thread = nullptr;

Block::Block(int index, int rank, int thread_count, size_t shared_bytes)
    : index(index),
      rank(rank),
      shared(shared_bytes),
      threads(thread_count),
      warps(ceil_div(thread_count, kWarpLanes)),
      tensor_cores(thread_count / kWarpgroupThreads),
      live_warps(static_cast<int>(warps.size())) {
  // A kernel that uses setmaxnreg starts with all that its launch bounds allow.
  constexpr int kRegisterFile = 65536;
  const int registers = std::min(kRegisterFile / thread_count / 8 * 8, 256);
  for (int i = 0; i < thread_count; ++i) {
    Thread& thread = threads[i];
    Warp& warp = warps[i / kWarpLanes];
    thread.block = this;
    thread.warp = &warp;
    thread.index = i;
    warp.threads = &thread - thread.lane();
    warp.live |= thread.lane_bit();
    warp.registers = registers;
  }
}

}  // namespace attentile::emulator
