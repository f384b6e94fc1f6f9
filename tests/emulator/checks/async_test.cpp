// Planted faults in the use of TMA, cp.async and wgmma.
#include <cmath>

#include "ptx/async_copy.h"
#include "ptx/tma.h"
#include "ptx/wgmma.h"
#include "ptx/wgmma8.h"
#include "support.h"

namespace attentile::test {
namespace {

constexpr uint16_t kOne = 0x3F80;
constexpr uint16_t kTwo = 0x4000;
constexpr uint16_t kNan = 0xFFFF;
constexpr uint32_t kTileBytes = sizeof(Shared::tile);

// Every row of the tensor is the same 64 ones.
ptx::TensorMap map_of_ones() {
  alignas(16) static std::array<uint16_t, 64> row;
  row.fill(kOne);
  ptx::TensorMap map{};
  EXPECT_TRUE(ptx::encode_tensor_map({row.data(), {64, 64, 1, 1}, {}, {64, 64, 1, 1}}, map).ok());
  return map;
}

void start_load(Shared& shared, uint32_t expected_bytes = kTileBytes, int first_element = 0,
                int32_t column = 0) {
  ptx::mbarrier_arrive_expecting(shared.barrier, expected_bytes);
  ptx::tma_load(&shared.tile[first_element], map_of_ones(), {column, 0, 0, 0}, shared.barrier,
                ptx::Eviction::kNormal);
}

TEST(Tma, PoisonsItsBoxUntilItLandsLateOrEarly) {
  for (const int seed : {kLate, kEarly}) {
    expect_sound(
        block_of(1),
        [=](Shared& shared, int) {
          init_barriers(shared);
          shared.tile.fill(0);
          ptx::fence_async_proxy();
          start_load(shared);
          EXPECT_EQ(shared.tile.back(), seed == kLate ? kNan : kOne);
          ptx::mbarrier_wait(shared.barrier, 0);
          EXPECT_EQ(shared.tile.back(), kOne);
        },
        seed);
  }
}

TEST(Tma, ABulkAdditionNeedsAFenceBeforeAndAWaitAfter) {
  alignas(16) static std::array<float, 4> sums;
  const auto add = [](Shared& shared, bool fenced) {
    shared.tile.fill(0);
    if (fenced) ptx::fence_async_proxy();
    ptx::bulk_add(sums.data(), reinterpret_cast<const float*>(shared.tile.data()), sizeof(sums));
  };
  expect_fault("no fence_async_proxy", block_of(1),
               [&](Shared& shared, int) { add(shared, false); });
  expect_fault("a bulk addition in flight", block_of(1),
               [&](Shared& shared, int) { add(shared, true); });
  expect_sound(block_of(1), [&](Shared& shared, int) {
    add(shared, true);
    ptx::wait_for_bulk_reads();
  });
}

TEST(Tma, AWrongByteCountHangs) {
  for (const uint32_t bytes : {kTileBytes / 2, kTileBytes * 2}) {
    expect_fault(bytes < kTileBytes ? "and -4096 bytes" : "and 8192 bytes", block_of(1),
                 [=](Shared& shared, int) {
                   init_barriers(shared);
                   start_load(shared, bytes);
                   ptx::mbarrier_wait(shared.barrier, 0);
                 });
  }
}

void expect_load_fault(const char* words, const ptx::Launch& launch, void (*load)(Shared&)) {
  expect_fault(words, launch, [=](Shared& shared, int) {
    init_barriers(shared);
    load(shared);
  });
}

TEST(Tma, ABlockOutlivesItsLoads) {
  expect_load_fault("1 TMA loads in flight", block_of(1),
                    [](Shared& shared) { start_load(shared); });
}

TEST(Tma, ABoxIsAlignedAndInside) {
  expect_load_fault("aligned to 128", block_of(1),
                    [](Shared& shared) { start_load(shared, kTileBytes, 8); });
  expect_load_fault("outside", block_of(1),
                    [](Shared& shared) { start_load(shared, kTileBytes, 64); });
  expect_load_fault("not on 16 bytes", block_of(1),
                    [](Shared& shared) { start_load(shared, kTileBytes, 0, 4); });
}

TEST(Tma, NeedsAnEncodedMap) {
  expect_load_fault("never encoded", block_of(1), [](Shared&) { ptx::prefetch_tensor_map({}); });
}

TEST(Tma, NeedsAFenceAfterOrdinaryWrites) {
  expect_load_fault("overwrites shared byte 200", block_of(1), [](Shared& shared) {
    shared.tile[100] = 0;
    start_load(shared);
  });
}

TEST(Tma, WaitsForThePreviousKernel) {
  expect_load_fault("before wait_for_previous_kernel", {1, 1, sizeof(Shared), 1, true},
                    [](Shared& shared) { start_load(shared); });
}

TEST(Tma, AMulticastNeedsLiveBlocks) {
  expect_load_fault("has exited", pair_of(1), [](Shared& shared) {
    if (ptx::rank_in_cluster() == 1) return;
    ptx::sync_cluster();
    ptx::tma_load_multicast(&shared.tile, map_of_ones(), {}, shared.barrier, 0b11,
                            ptx::Eviction::kNormal);
  });
}

uintptr_t chunk_of_twos() {
  alignas(16) static std::array<uint16_t, 8> chunk;
  chunk.fill(kTwo);
  return reinterpret_cast<uintptr_t>(chunk.data());
}

void start_bulk_load(Shared& shared, int first_element = 0, uint32_t bytes = 16,
                     uintptr_t source = chunk_of_twos()) {
  ptx::mbarrier_arrive_expecting(shared.barrier, bytes);
  ptx::bulk_load(&shared.tile[first_element], reinterpret_cast<const void*>(source), bytes,
                 shared.barrier, ptx::Eviction::kNormal);
}

TEST(BulkLoad, PoisonsItsBytesUntilItLandsLateOrEarly) {
  for (const int seed : {kLate, kEarly}) {
    expect_sound(
        block_of(1),
        [=](Shared& shared, int) {
          init_barriers(shared);
          shared.tile.fill(0);
          ptx::fence_async_proxy();
          start_bulk_load(shared, 8);
          EXPECT_EQ(shared.tile[15], seed == kLate ? kNan : kTwo);
          ptx::mbarrier_wait(shared.barrier, 0);
          EXPECT_EQ(shared.tile[15], kTwo);
        },
        seed);
  }
}

TEST(BulkLoad, IsAlignedAndInside) {
  expect_load_fault("aligned to 16", block_of(1),
                    [](Shared& shared) { start_bulk_load(shared, 4); });
  expect_load_fault("outside", block_of(1),
                    [](Shared& shared) { start_bulk_load(shared, 16, kTileBytes); });
  expect_load_fault("multiples of 16", block_of(1),
                    [](Shared& shared) { start_bulk_load(shared, 0, 8); });
  expect_load_fault("multiples of 16", block_of(1),
                    [](Shared& shared) { start_bulk_load(shared, 0, 16, chunk_of_twos() + 8); });
  expect_load_fault("not 0", block_of(1), [](Shared& shared) { start_bulk_load(shared, 0, 0); });
  expect_load_fault("not 0", block_of(1),
                    [](Shared& shared) { start_bulk_load(shared, 0, 16, 0); });
}

TEST(BulkLoad, KeepsTheRulesOfTma) {
  expect_load_fault("1 TMA loads in flight", block_of(1),
                    [](Shared& shared) { start_bulk_load(shared); });
  expect_load_fault("before wait_for_previous_kernel", {1, 1, sizeof(Shared), 1, true},
                    [](Shared& shared) { start_bulk_load(shared); });
  expect_load_fault("overwrites shared byte 6", block_of(1), [](Shared& shared) {
    shared.tile[3] = 0;
    start_bulk_load(shared);
  });
  expect_load_fault("no fence_mbarrier_init", block_of(1), [](Shared& shared) {
    ptx::mbarrier_init(shared.barrier, 1);
    start_bulk_load(shared);
  });
}

void start_copy(Shared& shared, int first_element = 0) {
  ptx::copy_async(&shared.tile[first_element], chunk_of_twos(), true);
}

TEST(CopyAsync, PoisonsItsChunkUntilItLandsLateOrEarly) {
  for (const int seed : {kLate, kEarly}) {
    expect_sound(
        block_of(1),
        [=](Shared& shared, int) {
          init_barriers(shared);
          shared.tile.fill(0);
          start_copy(shared);
          ptx::arrive_after_copies(shared.barrier);
          start_copy(shared, 8);
          EXPECT_EQ(shared.tile[0], seed == kLate ? kNan : kTwo);
          ptx::mbarrier_wait(shared.barrier, 0);
          EXPECT_EQ(shared.tile[0], kTwo);
          EXPECT_EQ(shared.tile[8], seed == kLate ? kNan : kTwo);
          ptx::wait_for_copies();
          EXPECT_EQ(shared.tile[8], kTwo);
        },
        seed);
  }
}

TEST(CopyAsync, AThreadWaitsOnlyForItsOwn) {
  expect_sound(block_of(32), [](Shared& shared, int thread) {
    start_copy(shared, 8 * thread);
    if (thread == 0) {
      ptx::wait_for_copies();
      EXPECT_EQ(shared.tile[8], kNan);
    }
    ptx::sync_warp();
    ptx::wait_for_copies();
  });
}

TEST(CopyAsync, IsAlignedAndInside) {
  expect_load_fault("aligned to 16", block_of(1), [](Shared& shared) { start_copy(shared, 4); });
  expect_load_fault("outside", block_of(1),
                    [](Shared& shared) { ptx::copy_async(&shared + 1, chunk_of_twos(), true); });
  expect_load_fault("a multiple of 16", block_of(1), [](Shared& shared) {
    ptx::copy_async(&shared.tile, chunk_of_twos() + 8, true);
  });
  expect_load_fault("not null", block_of(1),
                    [](Shared& shared) { ptx::copy_async(&shared.tile, 0, true); });
}

TEST(CopyAsync, WaitsForThePreviousKernel) {
  expect_load_fault("before wait_for_previous_kernel", {1, 1, sizeof(Shared), 1, true},
                    [](Shared& shared) { start_copy(shared); });
}

TEST(CopyAsync, MayOutliveItsThreadButNotItsBlock) {
  const auto copy_and_leave = [](Shared& shared, int thread) {
    init_barriers(shared);
    if (thread > 0) return ptx::mbarrier_wait(shared.barrier, 0);
    start_copy(shared);
    ptx::arrive_after_copies(shared.barrier);
  };
  expect_sound(block_of(64), copy_and_leave);
  expect_fault("a copy_async in flight", block_of(1), copy_and_leave);
}

using Sums = float[8];

uint64_t describe(const Shared& shared) {
  return (ptx::shared_address(&shared.tile) & 0x3FFFFU) / 16 | uint64_t{64} << 32U |
         uint64_t{1} << 62U;
}

void multiply(Sums& sums, uint64_t descriptor) {
  ptx::wgmma<Bf16, false>(sums, descriptor, descriptor, true);
}

// With a tile of ones, this adds 16 to each sum.
void start_product(Sums& sums, uint64_t descriptor) {
  ptx::wgmma_fence();
  multiply(sums, descriptor);
  ptx::wgmma_commit();
}

// Gives `body` a tile of ones and sums of zero, and ends with a wait.
Body with_ones(const std::function<void(Shared&, Sums&, int)>& body) {
  return [body](Shared& shared, int thread) {
    if (thread == 0) shared.tile.fill(kOne);
    ptx::fence_async_proxy();
    init_barriers(shared);
    Sums sums = {};
    body(shared, sums, thread);
    ptx::wgmma_wait<0>();
  };
}

void expect_wgmma_fault(const char* words, void (*body)(Shared&, Sums&, int)) {
  expect_fault(words, block_of(128), with_ones(body));
}

TEST(Wgmma, SumsAreNanUntilTheirLastGroupIsWaitedFor) {
  for (const int seed : {kLate, kEarly}) {
    expect_sound(block_of(128), with_ones([](Shared& shared, Sums& sums, int) {
                   start_product(sums, describe(shared));
                   start_product(sums, describe(shared));
                   EXPECT_TRUE(std::isnan(sums[0]));
                   ptx::wgmma_wait<1>();
                   EXPECT_TRUE(std::isnan(sums[7]));
                   ptx::wgmma_wait<0>();
                   EXPECT_EQ(sums[7], 32);
                 }),
                 seed);
  }
}

TEST(Wgmma, NeedsAFenceAfterACopyHasLanded) {
  const auto multiply_copied = [](bool fences_after) {
    return with_ones([=](Shared& shared, Sums& sums, int thread) {
      if (thread == 0) {
        start_copy(shared);
        ptx::fence_async_proxy();
        ptx::arrive_after_copies(shared.barrier);
      }
      ptx::mbarrier_wait(shared.barrier, 0);
      if (fences_after) ptx::fence_async_proxy();
      start_product(sums, describe(shared));
    });
  };
  expect_fault("no fence_async_proxy", block_of(128), multiply_copied(false));
  expect_sound(block_of(128), multiply_copied(true));
}

// The warp that refills the tile gets to run, although the warpgroup waits at once.
TEST(Wgmma, ReadsAStageReleasedTooSoonAfterItsRefillBegins) {
  expect_sound(block_of(256), with_ones([](Shared& shared, Sums& sums, int thread) {
                 if (thread < 128) {
                   start_product(sums, describe(shared));
                   if (thread == 0) ptx::mbarrier_arrive(shared.other_barrier);
                   ptx::wgmma_wait<0>();
                   EXPECT_TRUE(std::isnan(sums[0]));
                 } else if (thread == 128) {
                   ptx::mbarrier_wait(shared.other_barrier, 0);
                   start_load(shared);
                 }
                 ptx::sync_block();
                 ptx::mbarrier_wait(shared.barrier, 0);
               }));
}

TEST(Wgmma, ReadsSharedOperandsLateOrEarly) {
  for (const int seed : {kLate, kEarly}) {
    expect_sound(block_of(128), with_ones([=](Shared& shared, Sums& sums, int thread) {
                   start_product(sums, describe(shared));
                   ptx::sync_block();
                   if (thread == 0) shared.tile.fill(0);
                   ptx::fence_async_proxy();
                   ptx::wgmma_wait<0>();
                   EXPECT_EQ(sums[0], seed == kLate ? 0 : 16);
                 }),
                 seed);
  }
}

TEST(Wgmma, NeedsItsFenceFirstAndAfterEachWait) {
  expect_wgmma_fault("no wgmma_fence",
                     [](Shared& shared, Sums& sums, int) { multiply(sums, describe(shared)); });
  expect_wgmma_fault("no wgmma_fence", [](Shared& shared, Sums& sums, int) {
    start_product(sums, describe(shared));
    ptx::wgmma_wait<0>();
    multiply(sums, describe(shared));
  });
}

TEST(Wgmma, NeedsAProxyFenceAfterTheWriteNotBefore) {
  expect_wgmma_fault("no fence_async_proxy", [](Shared& shared, Sums& sums, int thread) {
    ptx::fence_async_proxy();
    shared.tile[thread] = 0;
    ptx::sync_block();
    start_product(sums, describe(shared));
  });
}

TEST(Wgmma, AWaitDoesNotCoverUncommittedProducts) {
  expect_wgmma_fault("exits with a wgmma in flight", [](Shared& shared, Sums& sums, int) {
    ptx::wgmma_fence();
    multiply(sums, describe(shared));
  });
}

TEST(Wgmma, OwnsItsAccumulatorsInFlight) {
  expect_wgmma_fault("accumulator was written", [](Shared& shared, Sums& sums, int thread) {
    start_product(sums, describe(shared));
    if (thread == 77) sums[5] *= 2;
  });
}

TEST(Wgmma, OwnsItsRegisterOperandInFlight) {
  expect_wgmma_fault("register A operand changed", [](Shared& shared, Sums& sums, int thread) {
    uint32_t a[4] = {};
    ptx::wgmma_fence();
    ptx::wgmma<Bf16, false>(sums, a, describe(shared), false);
    ptx::wgmma_commit();
    if (thread == 77) a[3] = 1;
    ptx::wgmma_wait<0>();
  });
}

TEST(Wgmma, ShapesDoNotShareAccumulatorsInFlight) {
  expect_wgmma_fault("overlap", [](Shared& shared, Sums&, int) {
    float wide[16] = {};
    start_product(reinterpret_cast<Sums&>(wide[8]), describe(shared));
    ptx::wgmma<Bf16, false>(wide, describe(shared), describe(shared), true);
  });
}

TEST(Wgmma, TakesTheWholeWarpgroupInStep) {
  expect_wgmma_fault("differs", [](Shared& shared, Sums& sums, int thread) {
    start_product(sums, describe(shared) + thread / 96 * 2);
  });
  expect_wgmma_fault("for the rest of the warpgroup", [](Shared& shared, Sums& sums, int thread) {
    if (thread < 96) start_product(sums, describe(shared));
  });
  expect_wgmma_fault("more or fewer wgmma_waits", [](Shared& shared, Sums& sums, int thread) {
    start_product(sums, describe(shared));
    if (thread < 32) ptx::wgmma_wait<0>();
    ptx::wgmma_wait<0>();
    start_product(sums, describe(shared));
  });
}

TEST(Wgmma, ChecksItsDescriptors) {
  expect_wgmma_fault("only the 128-byte and 32-byte swizzles", [](Shared& shared, Sums& sums, int) {
    start_product(sums, describe(shared) + (uint64_t{1} << 62U));
  });
  expect_wgmma_fault("of 8208 in shared memory", [](Shared& shared, Sums& sums, int) {
    start_product(sums, describe(shared) + (uint64_t{64} << 33U));
  });
}

uint64_t describe_narrow(const Shared& shared, uint64_t start = 0, uint64_t stride = 256) {
  return ((ptx::shared_address(&shared.tile) & 0x3FFFFU) + start) / 16 | stride / 16 << 32U |
         uint64_t{3} << 62U;
}

TEST(Wgmma, TakesThe32ByteSwizzleOnlyAlignedAndNotTransposed) {
  expect_wgmma_fault("multiples of 256", [](Shared& shared, Sums& sums, int) {
    start_product(sums, describe_narrow(shared, 128));
  });
  expect_wgmma_fault("multiples of 256", [](Shared& shared, Sums& sums, int) {
    start_product(sums, describe_narrow(shared, 0, 384));
  });
  expect_wgmma_fault("transposed", [](Shared& shared, Sums& sums, int) {
    ptx::wgmma_fence();
    ptx::wgmma<Bf16, true>(sums, describe(shared), describe_narrow(shared), true);
    ptx::wgmma_commit();
  });
}

TEST(Wgmma, OwnsItsIntegerAccumulatorsInFlight) {
  expect_wgmma_fault("accumulator was written", [](Shared& shared, Sums&, int thread) {
    int32_t sums[8] = {};
    ptx::wgmma_fence();
    ptx::wgmma_int8(sums, describe_narrow(shared), describe_narrow(shared), true);
    ptx::wgmma_commit();
    if (thread == 77) ++sums[5];
    ptx::wgmma_wait<0>();
  });
}

TEST(Wgmma, AnFp8ProductNeedsAProxyFenceToo) {
  expect_wgmma_fault("no fence_async_proxy", [](Shared& shared, Sums& sums, int thread) {
    shared.tile[thread] = 0;
    ptx::sync_block();
    ptx::wgmma_fence();
    ptx::wgmma_fp8(sums, describe_narrow(shared), describe_narrow(shared), true);
    ptx::wgmma_commit();
  });
}

}  // namespace
}  // namespace attentile::test
