// The launcher, its variables and its scheduling.
#include <algorithm>
#include <cmath>
#include <set>
#include <thread>
#include <vector>

#include "ptx/math.h"
#include "support.h"

namespace attentile::test {
namespace {

void nothing(Shared& /*shared*/, int /*thread*/) {}

TEST(Launch, KeepsToTheLimitsOfTheChip) {
  expect_sound({8, 1024, size_t{227} * 1024, 8}, nothing);
  expect_fault("the limit is 232448", {1, 32, size_t{227} * 1024 + 1}, nothing);
  expect_fault("1025 threads", block_of(1025), nothing);
  expect_fault("0 blocks", {0, 32, sizeof(Shared)}, nothing);
  expect_fault("must divide", {3, 32, sizeof(Shared), 2}, nothing);
  expect_fault("but the launch gave 16", {1, 32, 16}, nothing);
}

TEST(Launch, ReadsItsVariablesAtEachCall) {
  ptx::DeviceInfo info{};
  for (const auto& [text, count] : {std::pair{"", 3}, std::pair{"132", 132}}) {
    const ScopedVariable variable("ATTENTILE_EMULATOR_SMS", text);
    ASSERT_TRUE(ptx::query_device(-1, info).ok());
    EXPECT_EQ(info.multiprocessors, count);
  }
  for (const char* text : {"0", "3x", "-1", "many"}) {
    const ScopedVariable variable("ATTENTILE_EMULATOR_SMS", text);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "ATTENTILE_EMULATOR_SMS is",
                        ptx::query_device(-1, info).message());
  }
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "ATTENTILE_EMULATOR_SEED is '-1'",
                      fault_of(block_of(1), nothing, -1));
  EXPECT_FALSE(ptx::query_device(0, info).ok());
}

TEST(Launch, GivesEachBlockSharedMemoryOfNan) {
  expect_sound({3, 1, sizeof(Shared)}, [](Shared& shared, int) {
    EXPECT_TRUE(std::ranges::all_of(shared.tile, [](uint16_t bits) {
      return std::isnan(ptx::to_float(Bf16{bits})) && std::isnan(ptx::to_float(Fp16{bits}));
    }));
    shared.tile.fill(0);
  });
}

std::vector<int> order_of(const ptx::Launch& launch, int seed) {
  std::vector<int> order;
  expect_sound(
      launch, [&](Shared&, int thread) { order.push_back(1024 * ptx::block_index() + thread); },
      seed);
  return order;
}

TEST(Launch, OrdersLanesWarpsAndBlocksBySeedAlone) {
  for (const ptx::Launch& launch :
       {block_of(32), block_of(256), ptx::Launch{8, 1, sizeof(Shared)}}) {
    std::set<std::vector<int>> orders;
    for (int seed = 0; seed < 8; ++seed) {
      EXPECT_EQ(order_of(launch, seed), order_of(launch, seed));
      orders.insert(order_of(launch, seed));
    }
    EXPECT_GT(orders.size(), 1U);
  }
}

TEST(Launch, LetsAWarpSpinOnAnAtomic) {
  for (int seed = 0; seed < 4; ++seed) {
    uint32_t arrived = 0;
    expect_sound(
        block_of(64),
        [&](Shared&, int) {
          ptx::atomic_add(&arrived, 1U);
          while (ptx::atomic_or(&arrived, 0) < 64) {
          }
        },
        seed);
  }
}

TEST(Launch, WorksAgainAfterAFault) {
  expect_fault("deadlock", block_of(128),
               [](Shared&, int thread) { ptx::named_barrier_sync(1 + thread / 64, 128); });
  expect_sound(block_of(128), [](Shared&, int) { ptx::named_barrier_sync(1, 128); });
}

TEST(Launch, ServesTwoHostThreadsAtOnce) {
  const auto count_to = [](uint32_t step) {
    uint32_t total = 0;
    const Body body = [&](Shared& shared, int thread) {
      shared.tile[thread] = step;
      ptx::sync_block();
      ptx::atomic_add(&total, ptx::shuffle_xor(uint32_t{shared.tile[255 - thread]}, 1));
    };
    EXPECT_TRUE(ptx::launch<call_body>({200, 256, sizeof(Shared)}, &body).ok());
    EXPECT_EQ(total, 200 * 256 * step);
  };
  const std::jthread other(count_to, 3);
  count_to(5);
}

}  // namespace
}  // namespace attentile::test
