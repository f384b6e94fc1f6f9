#include <algorithm>

#include "harness.h"

namespace attentile::test::thread_test {

using Thread = DeviceTest;

ATTENTILE_KERNEL(96) void write_identity(int* out) {
  int* mine = out + 3 * (ptx::block_index() * 96 + ptx::thread_index());
  mine[0] = ptx::lane_index();
  mine[1] = ptx::block_count();
  mine[2] = ptx::rank_in_cluster();
}

TEST_F(Thread, KnowsWhereItIs) {
  const auto out =
      output_of<write_identity>({.blocks = 6, .threads = 96, .cluster_blocks = 2}, 3 * 6 * 96);
  EXPECT_EQ(out, tabulate(3 * 6 * 96, [](int i) {
              const int expected[] = {i / 3 % 32, 6, i / 3 / 96 % 2};
              return expected[i % 3];
            }));
}

struct AllSharedMemory {
  static constexpr int kWords = 227 * 256;
  int words[kWords];
};

ATTENTILE_KERNEL(1) void measure_shared_memory(int* out) {
  auto& shared = ptx::shared_storage<AllSharedMemory>();
  volatile int& last = shared.words[AllSharedMemory::kWords - 1];
  last = 42;
  out[0] = static_cast<int>(ptx::shared_address(&shared) % 1024);
  out[1] =
      static_cast<int>(ptx::shared_address(&shared.words[1000]) - ptx::shared_address(&shared));
  out[2] = last;
}

TEST_F(Thread, SharedMemoryIsAlignedAndHolds227KiB) {
  EXPECT_EQ(output_of<measure_shared_memory>({1, 1, sizeof(AllSharedMemory)}, 3),
            (std::vector{0, 4000, 42}));
}

ATTENTILE_KERNEL(1) void use_first_word(int* out) {
  volatile int& first = ptx::shared_storage<int>();
  first = 7;
  out[0] = first;
}

TEST_F(Thread, AKernelMayTakeMoreSharedMemoryThanAtItsFirstLaunch) {
  EXPECT_EQ(output_of<use_first_word>({1, 1, sizeof(int)}, 1), std::vector{7});
  EXPECT_EQ(output_of<use_first_word>({1, 1, sizeof(AllSharedMemory)}, 1), std::vector{7});
}

ATTENTILE_KERNEL(64) void shuffle_words(int* out) {
  const int thread = ptx::thread_index();
  out[thread] = ptx::shuffle(100 + thread, 7 * thread + 3);
}

TEST_F(Thread, ShuffleReadsTheNamedLaneModulo32) {
  EXPECT_EQ(output_of<shuffle_words>({1, 64}, 64),
            tabulate(64, [](int i) { return 100 + i / 32 * 32 + (7 * i + 3) % 32; }));
}

ATTENTILE_KERNEL(32) void shuffle_wide_words(int64_t* out) {
  const int lane = ptx::lane_index();
  out[lane] = ptx::shuffle(lane * int64_t{0x100000003}, 31 - lane);
}

TEST_F(Thread, ShuffleMoves64Bits) {
  EXPECT_EQ((output_of<shuffle_wide_words, int64_t>({1, 32}, 32)),
            tabulate<int64_t>(32, [](int i) { return (31 - i) * int64_t{0x100000003}; }));
}

ATTENTILE_KERNEL(64) void sum_quads(float* out) {
  float sum = 0.5F * static_cast<float>(ptx::thread_index());
  sum += ptx::shuffle_xor(sum, 1);
  sum += ptx::shuffle_xor(sum, 2);
  out[ptx::thread_index()] = sum;
}

TEST_F(Thread, ShuffleXorSumsAQuad) {
  EXPECT_EQ((output_of<sum_quads, float>({1, 64}, 64)),
            tabulate<float>(64, [](int i) { return i / 4 * 8 + 3; }));
}

ATTENTILE_KERNEL(64) void vote(uint32_t* out) {
  const int thread = ptx::thread_index();
  out[thread] = ptx::ballot(thread % 3 == 0);
  out[64 + thread] = ptx::any_lane(thread == 45) ? 1 : 0;
}

TEST_F(Thread, VotesStayWithinAWarp) {
  const uint32_t by_warp[] = {0x49249249, 0x92492492, 0, 1};
  EXPECT_EQ((output_of<vote, uint32_t>({1, 64}, 128)),
            tabulate<uint32_t>(128, [&](int i) { return by_warp[i / 32]; }));
}

ATTENTILE_KERNEL(64) void elect_twice(int* out) {
  if (ptx::elect_one()) out[ptx::thread_index()] += 1;
  if (ptx::elect_one()) out[ptx::thread_index()] += 2;
}

TEST_F(Thread, ElectsTheSameSingleLaneEachTime) {
  const auto out = output_of<elect_twice>({1, 64}, 64);
  EXPECT_EQ(std::count(out.begin(), out.begin() + 32, 3), 1);
  EXPECT_EQ(std::count(out.begin() + 32, out.end(), 3), 1);
  EXPECT_EQ(std::ranges::count(out, 0), 62);
}

struct Slots {
  int values[256];
};

template <int kThreads>
ATTENTILE_KERNEL(256)
void reverse(int* out) {
  const int thread = ptx::thread_index();
  if (thread >= kThreads) return;
  auto& shared = ptx::shared_storage<Slots>();
  shared.values[thread] = thread;
  if (kThreads == 32) {
    ptx::sync_warp();
  } else {
    ptx::sync_block();
  }
  out[thread] = shared.values[kThreads - 1 - thread];
}

TEST_F(Thread, SyncWarpOrdersSharedMemory) {
  EXPECT_EQ(output_of<reverse<32>>({1, 32, sizeof(Slots)}, 32),
            tabulate(32, [](int i) { return 31 - i; }));
}

TEST_F(Thread, SyncBlockOrdersSharedMemory) {
  EXPECT_EQ(output_of<reverse<256>>({1, 256, sizeof(Slots)}, 256),
            tabulate(256, [](int i) { return 255 - i; }));
}

TEST_F(Thread, SyncBlockDoesNotWaitForExitedWarps) {
  EXPECT_EQ(output_of<reverse<96>>({1, 256, sizeof(Slots)}, 96),
            tabulate(96, [](int i) { return 95 - i; }));
}

ATTENTILE_KERNEL(64) void swap_between_blocks(int* out) {
  const int mine = ptx::block_index() * 64 + ptx::thread_index();
  out[mine] = mine;
  ptx::sync_cluster();
  const int theirs = out[mine ^ 64];
  ptx::sync_cluster();
  out[mine] = theirs;
}

TEST_F(Thread, SyncClusterOrdersGlobalMemory) {
  EXPECT_EQ(output_of<swap_between_blocks>({.blocks = 4, .threads = 64, .cluster_blocks = 2}, 256),
            tabulate(256, [](int i) { return i ^ 64; }));
}

// Warps 0 and 1 hand five rounds of values to warps 2 and 3, while warp 4 takes no part.
ATTENTILE_KERNEL(160) void hand_over(int* out) {
  constexpr int kFull = 1;
  constexpr int kEmpty = 15;
  auto& shared = ptx::shared_storage<Slots>();
  const int thread = ptx::thread_index();
  for (int round = 0; round < 5; ++round) {
    if (thread < 64) {
      shared.values[63 - thread] = 64 * round + 63 - thread;
      ptx::named_barrier_arrive(kFull, 128);
      ptx::named_barrier_sync(kEmpty, 128);
    } else if (thread < 128) {
      ptx::named_barrier_sync(kFull, 128);
      out[64 * round + thread - 64] = shared.values[thread - 64];
      ptx::named_barrier_arrive(kEmpty, 128);
    }
  }
  ptx::sync_block();
}

TEST_F(Thread, NamedBarriersHandOverBetweenWarps) {
  EXPECT_EQ(output_of<hand_over>({1, 160, sizeof(Slots)}, 320),
            tabulate(320, [](int i) { return i; }));
}

ATTENTILE_KERNEL(384) void trade_registers(int* out) {
  const int thread = ptx::thread_index();
  if (thread < 128) {
    ptx::shrink_registers<24>();
    out[thread] = 24;
  } else {
    ptx::grow_registers<240>();
    out[thread] = 240;
  }
}

TEST_F(Thread, TwoWarpgroupsTakeTheRegistersOfAThird) {
  EXPECT_EQ(output_of<trade_registers>({1, 384}, 384),
            tabulate(384, [](int i) { return i < 128 ? 24 : 240; }));
}

// The counter is the last word.
ATTENTILE_KERNEL(64) void draw_tickets(uint32_t* out) { out[ptx::atomic_add(out + 320, 1U)] += 1; }

TEST_F(Thread, AtomicAddGivesEachThreadItsOwnOldValue) {
  EXPECT_EQ((output_of<draw_tickets, uint32_t>({5, 64}, 321)),
            tabulate<uint32_t>(321, [](int i) { return i < 320 ? 1 : 320; }));
}

ATTENTILE_KERNEL(64) void add_wide(uint64_t* out) { ptx::atomic_add(out, uint64_t{0x1'8000'0001}); }

TEST_F(Thread, AtomicAddCarriesPast32Bits) {
  EXPECT_EQ((output_of<add_wide, uint64_t>({3, 64}, 1))[0], 192 * uint64_t{0x1'8000'0001});
}

ATTENTILE_KERNEL(64) void set_shared_bits(uint32_t* out) {
  auto& word = ptx::shared_storage<uint32_t>();
  if (ptx::thread_index() == 0) word = 0;
  ptx::sync_block();
  const uint32_t bit = 1U << (ptx::thread_index() % 5 * 4);
  if ((ptx::atomic_or(&word, bit) & bit) == 0) ptx::atomic_add(out, 1U);
  ptx::sync_block();
  if (ptx::thread_index() == 0) out[1] = word;
}

TEST_F(Thread, AtomicOrSetsEachSharedBitFirstOnce) {
  EXPECT_EQ((output_of<set_shared_bits, uint32_t>({1, 64, 4}, 2)),
            (std::vector<uint32_t>{5, 0x11111}));
}

// Word 0 takes the maximum, and word 1 sums the rises that the threads saw themselves cause.
ATTENTILE_KERNEL(64) void raise_maximum(uint32_t* out) {
  const uint32_t value = (ptx::block_index() * 64U + ptx::thread_index()) * 37 % 192 << 24U;
  const uint32_t old = ptx::atomic_max(out, value);
  if (old < value) ptx::atomic_add(out + 1, value - old);
}

TEST_F(Thread, AtomicMaxIsUnsignedAndReturnsTheOldValue) {
  EXPECT_EQ((output_of<raise_maximum, uint32_t>({3, 64}, 2)),
            std::vector<uint32_t>(2, 191U << 24U));
}

ATTENTILE_KERNEL(32) void double_and_add_one(int* out) {
  ptx::allow_next_kernel();
  ptx::wait_for_previous_kernel();
  out[ptx::lane_index()] = 2 * out[ptx::lane_index()] + 1;
}

TEST_F(Thread, AnOverlappedKernelSeesWhatThePreviousWrote) {
  const DeviceArray<int> out(32);
  for (int i = 0; i < 10; ++i) {
    run<double_and_add_one>({.blocks = 1, .threads = 32, .overlaps_previous = i > 0}, out.data());
  }
  EXPECT_EQ(out.read(), std::vector<int>(32, 1023));
}

}  // namespace attentile::test::thread_test
