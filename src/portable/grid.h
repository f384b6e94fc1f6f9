// How an elementwise kernel is launched, and how its threads share the work.
#pragma once

#include <cstdint>
#include <string>

#include "core/numeric.h"
#include "core/problem.h"
#include "core/status.h"
#include "gpu/device.h"
#include "ptx/driver.h"
#include "ptx/thread.h"

namespace attentile::gpu::portable {

inline constexpr int kThreads = 256;

// As the kernels' launch bound, this keeps their registers few enough for so many threads.
inline constexpr int kMultiprocessorThreads = 1024;

ATTENTILE_DEVICE int64_t grid_thread() {
  return int64_t{ptx::block_index()} * kThreads + ptx::thread_index();
}

ATTENTILE_DEVICE int64_t grid_threads() { return int64_t{ptx::block_count()} * kThreads; }

class Grid {
 public:
  // Refuses a card that the kernels are not built for.
  Status fit(attentile_backend backend, int32_t device) {
    ptx::DeviceInfo info{};
    ATTENTILE_TRY(admit_device(backend, device, info));
    resident_threads_ = int64_t{info.multiprocessors} * kMultiprocessorThreads;
    return {};
  }

  int64_t resident_threads() const { return resident_threads_; }

  // Past a few waves of blocks, a thread takes several items.
  ptx::Launch launch(int64_t items, const Stream& stream) const {
    return {.blocks = ceil_div<int64_t>(lesser(items, kWaves * resident_threads_), kThreads),
            .threads = kThreads,
            .overlaps_previous = true,
            .stream = stream.cuda_stream};
  }

 private:
  static constexpr int kWaves = 16;

  int64_t resident_threads_ = 0;
};

inline std::string describe_plan(attentile_backend backend, const char* kernel) {
  return describe_backend(backend) + " kernel=" + kernel;
}

}  // namespace attentile::gpu::portable
