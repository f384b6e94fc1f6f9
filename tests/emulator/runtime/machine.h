// The state of the threads, warps and blocks of a running cluster.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <vector>

#include "runtime/fiber.h"
#include "runtime/mbarrier.h"
#include "runtime/shared_memory.h"
#include "runtime/tensor_core.h"

namespace attentile::emulator {

inline constexpr int kWarpLanes = 32;
inline constexpr uint32_t kAllLanes = ~0U;

class Cluster;
class Landing;
struct Block;
struct Warp;

// Why a thread is suspended, for the report of a deadlock.
struct Wait {
  const char* instruction = nullptr;
  const MbarrierState* mbarrier = nullptr;
};

// Carried out as late as can be: when its thread waits for it.
struct BulkAddition {
  float* global;
  uint32_t offset;
  uint32_t bytes;
};

struct ChunkCopy {
  const std::byte* source;
  uint32_t bytes;  // zeros follow them
  uint32_t offset;
};

struct Thread {
  Cluster* cluster = nullptr;
  Block* block = nullptr;
  Warp* warp = nullptr;
  Fiber* fiber = nullptr;
  int index = 0;
  Wait wait;
  std::vector<BulkAddition> bulk_additions;
  std::vector<ChunkCopy> copies;  // in flight
  int64_t copies_landed = 0;

  int lane() const { return index & (kWarpLanes - 1); }
  uint32_t lane_bit() const { return 1U << lane(); }
};

struct Warp {
  Thread* threads = nullptr;
  uint32_t live = 0;      // the lanes that have not exited,
  uint32_t ready = 0;     // that can run,
  uint32_t yielded = 0;   // that can run in the warp's next turn,
  uint32_t gathered = 0;  // and that have reached `collective`
  const char* collective = nullptr;
  std::array<void*, kWarpLanes> operands{};
  int registers = 0;
  Landing* latest_landing = nullptr;
};

struct NamedBarrier {
  int expected_threads = 0;
  int arrived_threads = 0;
  std::vector<Warp*> waiters;
};

struct Block {
  Block(int index, int rank, int thread_count, size_t shared_bytes);

  bool exited() const { return live_warps == 0; }

  int index;
  int rank;
  SharedMemory shared;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  std::vector<TensorCore> tensor_cores;  // one for each whole warpgroup
  std::deque<MbarrierState> mbarriers;
  std::array<NamedBarrier, 16> named_barriers;
  int live_warps;
  int spare_registers = 0;  // in the unit of Warp::registers
  std::vector<Thread*> register_waiters;
  int copies_in_flight = 0;  // by TMA
  int64_t chunk_copies_in_flight = 0;
  bool waited_for_previous_kernel = false;
};

extern constinit thread_local Thread* running_thread;

inline Thread& this_thread() { return *running_thread; }

}  // namespace attentile::emulator
