// Runs one cluster. A warp, chosen at random, keeps its turn until none of its lanes can go on,
// which drives warps as far apart as the kernel lets them get. Asynchronous work completes only
// when no thread can run, unless the seed asks for it early.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "ptx/driver.h"
#include "runtime/machine.h"

namespace attentile::emulator {

class Chance {
 public:
  explicit Chance(uint32_t seed) : seed_(seed), engine_(seed) {}

  size_t below(size_t count) { return engine_() % count; }

  // Never for seeds 0, 3, 6...; always for 1, 4, 7...; and half the time for the rest.
  bool completes_early() { return seed_ % 3 == 2 ? below(2) == 0 : seed_ % 3 == 1; }

 private:
  uint32_t seed_;
  std::mt19937 engine_;
};

class AsyncWork {
 public:
  virtual ~AsyncWork() = default;
  virtual bool holds_up_a_thread() const = 0;
  virtual void complete() = 0;
};

class Cluster {
 public:
  Cluster(Kernel kernel, const ptx::Launch& launch, int first_block, Chance& chance);

  // Throws Fault.
  void run();

  const ptx::Launch& launch() const { return launch_; }
  Chance& chance() { return chance_; }

  // Faults, in the name of `user`, unless the block exists and still runs.
  Block& block_of_rank(int rank, const char* user);

  void wake(Warp& warp, uint32_t lanes);
  void wake(Thread& thread) { wake(*thread.warp, thread.lane_bit()); }

  // Stops the running thread until it is woken, which it may be already.
  void suspend(Thread& self, Wait wait);

  // Stops the running thread until its warp's next turn.
  void yield(Thread& self);

  void defer(std::unique_ptr<AsyncWork> work) { in_flight_.push_back(std::move(work)); }

  // The cluster's barrier, which does not wait for threads that have exited.
  void sync(Thread& self);

 private:
  static void thread_main();
  void retire(Thread& self);
  void open_barrier_if_full();
  bool begin_turn();
  Fiber& next_fiber();
  void complete_some_work();

  Kernel kernel_;
  const ptx::Launch& launch_;
  Chance& chance_;
  std::deque<Block> blocks_;
  Fiber host_;
  std::vector<Warp*> runnable_;
  Warp* turn_ = nullptr;
  bool lanes_descend_ = false;
  std::vector<std::unique_ptr<AsyncWork>> in_flight_;
  std::vector<Thread*> barrier_waiters_;
  size_t live_threads_ = 0;
  std::string fault_;
};

}  // namespace attentile::emulator
