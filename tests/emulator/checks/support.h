// Launches lambdas as kernels, under chosen seeds.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <optional>
#include <string>

#include "ptx/driver.h"
#include "ptx/mbarrier.h"
#include "ptx/thread.h"

namespace attentile::test {

inline constexpr int kLate = 0;
inline constexpr int kEarly = 1;

class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::string& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    setenv(name, value.c_str(), 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { old_ ? setenv(name_, old_->c_str(), 1) : unsetenv(name_); }

 private:
  const char* name_;
  std::optional<std::string> old_;
};

// The shared memory of every kernel here.
struct Shared {
  std::array<uint16_t, 64 * 64> tile;
  ptx::Mbarrier barrier;
  ptx::Mbarrier other_barrier;
};

using Body = std::function<void(Shared& shared, int thread)>;

inline void call_body(const Body* body) {
  (*body)(ptx::shared_storage<Shared>(), ptx::thread_index());
}

inline ptx::Launch block_of(int threads) { return {1, threads, sizeof(Shared)}; }
inline ptx::Launch pair_of(int threads) { return {2, threads, sizeof(Shared), 2}; }

// The launch's error message; empty if it succeeds.
inline std::string fault_of(const ptx::Launch& launch, const Body& body, int seed = kLate) {
  const ScopedVariable variable("ATTENTILE_EMULATOR_SEED", std::to_string(seed));
  return ptx::launch<call_body>(launch, &body).message();
}

inline void expect_sound(const ptx::Launch& launch, const Body& body, int seed = kLate) {
  EXPECT_EQ(fault_of(launch, body, seed), "");
}

inline void expect_fault(const char* words, const ptx::Launch& launch, const Body& body) {
  EXPECT_PRED_FORMAT2(testing::IsSubstring, words, fault_of(launch, body));
}

// Called by every thread of the cluster.
inline void init_barriers(Shared& shared, uint32_t arrivals = 1) {
  if (ptx::thread_index() == 0) {
    ptx::mbarrier_init(shared.barrier, arrivals);
    ptx::mbarrier_init(shared.other_barrier, arrivals);
    ptx::fence_mbarrier_init();
  }
  ptx::sync_cluster();
}

}  // namespace attentile::test
