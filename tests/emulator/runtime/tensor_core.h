// One warpgroup's wgmmas in flight. Its threads issue each on their own, and meet at the wait.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <list>

#include "runtime/product.h"

namespace attentile::emulator {

struct Thread;

class TensorCore {
 public:
  void fence(const Thread& self);
  void issue(Thread& self, const Product& product, float* registers, const uint32_t* a_words);
  void commit(const Thread& self);
  void wait(Thread& self, int pending_groups);

  bool is_busy_for(const Thread& self) const;

 private:
  class Completion;

  // A chain of products sums here, while the threads' own registers hold NaN.
  struct Accumulator {
    Sums sums;
    std::array<float*, kWarpgroupThreads> registers;
    int columns;
    int64_t first_product;
    int64_t last_product;
  };

  struct InFlight {
    Product product;
    int64_t group;
    int64_t earlier_waits;
    Accumulator* accumulator;
    int issuers;
    RegisterOperand a_words;
    std::array<const uint32_t*, kWarpgroupThreads> a_registers;
  };

  struct Progress {
    int64_t products = 0;
    int64_t groups = 0;
    int64_t waits = 0;
    bool fenced = false;
  };

  Accumulator& accumulator_at(int thread, const float* registers, int columns);
  void compute_until(int64_t end, SharedMemory& shared);
  void retire_groups(int64_t end, SharedMemory& shared);
  static void return_sums(const Accumulator& accumulator);

  std::array<Progress, kWarpgroupThreads> progress_;
  std::deque<InFlight> in_flight_;  // begins with product number `retired_`
  std::list<Accumulator> accumulators_;
  std::list<Accumulator> spare_accumulators_;
  int64_t retired_ = 0;
  int64_t computed_ = 0;
  int waiters_ = 0;
  int64_t awaited_groups_ = 0;
};

}  // namespace attentile::emulator
