#include "harness.h"
#include "ptx/mbarrier.h"

namespace attentile::test::mbarrier_test {

using Mbarrier = DeviceTest;

constexpr int kRounds = 9;

struct Ring {
  ptx::Mbarrier full[2];
  ptx::Mbarrier empty[2];
  int values[2];
};

// One lane fills a ring of two stages, and every lane of two other warps drains it.
ATTENTILE_KERNEL(96) void pass_through_ring(int* out) {
  auto& ring = ptx::shared_storage<Ring>();
  const int thread = ptx::thread_index();
  if (thread < 2) {
    ptx::mbarrier_init(ring.full[thread], 1);
    ptx::mbarrier_init(ring.empty[thread], 64);
    ptx::fence_mbarrier_init();
  }
  ptx::sync_block();
  if (thread < 32 && !ptx::elect_one()) return;
  for (int round = 0; round < kRounds; ++round) {
    const int stage = round % 2;
    const uint32_t parity = round / 2 % 2;
    if (thread < 32) {
      ptx::mbarrier_wait_idly(ring.empty[stage], parity ^ 1U);
      ring.values[stage] = 100 + round;
      ptx::mbarrier_arrive(ring.full[stage]);
    } else {
      ptx::mbarrier_wait(ring.full[stage], parity);
      out[64 * round + thread - 32] = ring.values[stage];
      ptx::mbarrier_arrive(ring.empty[stage]);
    }
  }
}

TEST_F(Mbarrier, PhasesAlternateRoundARing) {
  EXPECT_EQ(output_of<pass_through_ring>({1, 96, sizeof(Ring)}, 64 * kRounds),
            tabulate(64 * kRounds, [](int i) { return 100 + i / 64; }));
}

ATTENTILE_KERNEL(32) void test_three_phases(int* out) {
  auto& barrier = ptx::shared_storage<ptx::Mbarrier>();
  if (ptx::thread_index() == 0) ptx::mbarrier_init(barrier, 1);
  for (int phase = 0; phase < 3; ++phase) {
    ptx::sync_block();
    const int passed =
        (ptx::mbarrier_test(barrier, 0) ? 1 : 0) + (ptx::mbarrier_test(barrier, 1) ? 2 : 0);
    out[32 * phase + ptx::thread_index()] = passed;
    ptx::mbarrier_arrive_as_warp(barrier);
  }
}

TEST_F(Mbarrier, ATestTellsWhichWaitWouldPass) {
  EXPECT_EQ(output_of<test_three_phases>({1, 32, sizeof(ptx::Mbarrier)}, 96),
            tabulate(96, [](int i) { return i / 32 == 1 ? 1 : 2; }));
}

struct Posted {
  ptx::Mbarrier full;
  int values[32];
};

// With one arrival too few this would hang, and with one for each lane the barrier would overflow.
ATTENTILE_KERNEL(64) void publish_as_warp(int* out) {
  auto& posted = ptx::shared_storage<Posted>();
  const int thread = ptx::thread_index();
  if (thread == 0) ptx::mbarrier_init(posted.full, 3);
  ptx::sync_block();
  if (thread >= 32) {
    ptx::mbarrier_arrive_as_warp(posted.full, 2);
    posted.values[thread - 32] = thread;
    ptx::mbarrier_arrive_as_warp(posted.full);
  } else {
    ptx::mbarrier_wait(posted.full, 0);
    out[thread] = posted.values[thread];
  }
}

TEST_F(Mbarrier, TakesOneArrivalForAWarp) {
  EXPECT_EQ(output_of<publish_as_warp>({1, 64, sizeof(Posted)}, 32),
            tabulate(32, [](int i) { return 32 + i; }));
}

// Each block waits for the arrivals of the other, which are as many as that one's rank plus one:
// an arrival that stayed at home would hang.
ATTENTILE_KERNEL(32) void arrive_on_the_other_block(int* out) {
  auto& barrier = ptx::shared_storage<ptx::Mbarrier>();
  const int rank = ptx::rank_in_cluster();
  if (ptx::lane_index() == 0) {
    ptx::mbarrier_init(barrier, 2 - rank);
    ptx::fence_mbarrier_init();
  }
  ptx::sync_cluster();
  if (ptx::lane_index() <= rank) ptx::mbarrier_arrive_remote(barrier, 1 - rank);
  ptx::sync_warp();
  ptx::mbarrier_wait(barrier, 0);
  out[32 * ptx::block_index() + ptx::lane_index()] = 1 + rank;
  ptx::sync_cluster();
}

TEST_F(Mbarrier, TakesArrivalsFromAnotherBlock) {
  EXPECT_EQ(output_of<arrive_on_the_other_block>({4, 32, sizeof(ptx::Mbarrier), 2}, 128),
            tabulate(128, [](int i) { return 1 + i / 32 % 2; }));
}

}  // namespace attentile::test::mbarrier_test
