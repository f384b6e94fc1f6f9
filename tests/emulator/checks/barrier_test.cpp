// Planted faults in collectives and barriers.
#include "ptx/matrix.h"
#include "support.h"

namespace attentile::test {
namespace {

TEST(Warp, ACollectiveNeedsEveryLaneWhicheverRunsFirst) {
  for (const int leaver : {0, 31}) {
    expect_fault("shuffle", block_of(32), [=](Shared&, int thread) {
      if (thread != leaver) ptx::shuffle(thread, 1);
    });
  }
}

TEST(Warp, LanesMeetAtTheSameCollective) {
  expect_fault("while other lanes of its warp are at", block_of(32), [](Shared&, int thread) {
    if (thread < 16) ptx::ballot(true);
    ptx::sync_warp();
  });
}

TEST(Warp, AMatrixRowIsAlignedAndShared) {
  uint32_t words[4] = {};
  expect_fault("aligned to 16", block_of(32),
               [&](Shared& shared, int) { ptx::load_matrices(words, &shared.tile[4]); });
  expect_fault("outside", block_of(32), [&](Shared&, int) { ptx::store_matrices(words, words); });
}

TEST(NamedBarrier, WarpsAgreeOnTheCount) {
  expect_fault("by a warp that came earlier", block_of(96), [](Shared&, int thread) {
    if (thread < 64) ptx::named_barrier_sync(1, thread < 32 ? 64 : 96);
  });
}

TEST(NamedBarrier, TakesWholeWarpsAndAFreeId) {
  expect_fault("whole warps", block_of(64), [](Shared&, int) { ptx::named_barrier_arrive(1, 48); });
  expect_fault("1 to 15", block_of(32), [](Shared&, int) { ptx::named_barrier_sync(16, 32); });
}

TEST(Deadlock, SaysWhoWaitsOnWhat) {
  const std::string report = fault_of(block_of(128), [](Shared& shared, int thread) {
    init_barriers(shared, 2);
    if (thread == 0) ptx::mbarrier_arrive_expecting(shared.barrier, 256);
    if (thread < 33) ptx::mbarrier_wait(shared.barrier, 0);
    if (thread < 64) ptx::sync_warp();
    if (thread < 96) ptx::named_barrier_sync(3, 96);
  });
  EXPECT_EQ(report,
            "emulator, seed 0: deadlock\n"
            "  block 0, threads 0-32: mbarrier at shared byte 8192, whose phase 0 lacks 1 of 2 "
            "arrivals and 256 bytes\n"
            "  block 0, threads 33-63: sync_warp, for the rest of the warp\n"
            "  block 0, threads 64-95: named_barrier_sync, barrier 3, which has 32 of 96 threads\n"
            "  block 0, threads 96-127: exited");
}

TEST(Registers, GrowthComesOutOfThePool) {
  expect_fault("too few in the block's pool", block_of(384), [](Shared&, int thread) {
    thread < 128 ? ptx::shrink_registers<32>() : ptx::grow_registers<240>();
  });
}

TEST(Registers, MoveInTheNamedDirection) {
  expect_fault("from 128 to 160", block_of(512),
               [](Shared&, int) { ptx::shrink_registers<160>(); });
  expect_fault("from 168 to 160", block_of(384), [](Shared&, int) { ptx::grow_registers<160>(); });
}

TEST(Mbarrier, NeedsItsInit) {
  expect_fault("not initialised", block_of(1),
               [](Shared& shared, int) { ptx::mbarrier_arrive(shared.barrier); });
  expect_fault("0 arrivals", block_of(1),
               [](Shared& shared, int) { ptx::mbarrier_init(shared.barrier, 0); });
}

TEST(Mbarrier, TakesNoMoreArrivalsThanItCounts) {
  expect_fault("one arrival too many", block_of(2), [](Shared& shared, int) {
    init_barriers(shared);
    ptx::mbarrier_arrive_expecting(shared.barrier, 128);
  });
}

TEST(Mbarrier, CountsLessThanAMebibyte) {
  expect_fault("counts to 1048575", block_of(1), [](Shared& shared, int) {
    init_barriers(shared);
    ptx::mbarrier_arrive_expecting(shared.barrier, 1 << 20);
  });
}

TEST(Mbarrier, AWaiterThatIsLappedHangs) {
  expect_fault("phase 2 lacks", block_of(1), [](Shared& shared, int) {
    init_barriers(shared);
    ptx::mbarrier_arrive(shared.barrier);
    ptx::mbarrier_arrive(shared.barrier);
    ptx::mbarrier_wait(shared.barrier, 0);
  });
}

TEST(Mbarrier, SomeSeedShowsAWriteAfterTheArrival) {
  int stale_reads = 0;
  for (int seed = 0; seed < 8; ++seed) {
    expect_sound(
        block_of(64),
        [&](Shared& shared, int thread) {
          init_barriers(shared);
          if (thread == 0) {
            ptx::mbarrier_arrive(shared.barrier);
            shared.tile[0] = 1;
          } else if (thread == 32) {
            ptx::mbarrier_wait(shared.barrier, 0);
            if (shared.tile[0] != 1) ++stale_reads;
          }
        },
        seed);
  }
  EXPECT_GT(stale_reads, 0);
}

TEST(Cluster, ARemoteArrivalNeedsALiveBlock) {
  expect_fault("block 0, which has exited", pair_of(1), [](Shared& shared, int) {
    init_barriers(shared);
    if (ptx::rank_in_cluster() == 0) return;
    ptx::sync_cluster();
    ptx::mbarrier_arrive_remote(shared.barrier, 0);
  });
  expect_fault("rank 2 in a cluster of 2", pair_of(1), [](Shared& shared, int) {
    init_barriers(shared);
    ptx::mbarrier_arrive_remote(shared.barrier, 2);
  });
}

TEST(Cluster, ARemoteArrivalNeedsAFencedInit) {
  expect_fault("no fence_mbarrier_init", pair_of(1), [](Shared& shared, int) {
    ptx::mbarrier_init(shared.barrier, 1);
    ptx::sync_cluster();
    ptx::mbarrier_arrive_remote(shared.barrier, 1 - ptx::rank_in_cluster());
  });
}

}  // namespace
}  // namespace attentile::test
