#include "harness.h"
#include "ptx/add_pair.h"
#include "ptx/reduce.h"
#include "ptx/remote.h"

namespace attentile::test::reduce_test {

using Reduce = DeviceTest;
using Remote = DeviceTest;

ATTENTILE_KERNEL(64) void sum_each_warp(int* out) {
  out[ptx::thread_index()] = ptx::warp_sum(ptx::thread_index() - 20);
}

TEST_F(Reduce, SumsOverTheWarp) {
  EXPECT_EQ(output_of<sum_each_warp>({1, 64}, 64),
            tabulate(64, [](int i) { return i < 32 ? -144 : 880; }));
}

ATTENTILE_KERNEL(32) void add_pairs(float* out) {
  ptx::add_pair(out + 2 * (ptx::lane_index() % 2), 1, static_cast<float>(ptx::lane_index()));
}

TEST_F(Reduce, AddsPairsFromEveryBlock) {
  EXPECT_EQ((output_of<add_pairs, float>({3, 32}, 6)),
            (std::vector<float>{48, 720, 48, 768, 0, 0}));
}

ATTENTILE_KERNEL(32) void add_fours(float* out) { ptx::add_four(out + 4, 1, 2, 3, 4); }

TEST_F(Reduce, AddsFoursFromEveryBlock) {
  EXPECT_EQ((output_of<add_fours, float>({2, 32}, 9)),
            (std::vector<float>{0, 0, 0, 0, 64, 128, 192, 256, 0}));
}

ATTENTILE_KERNEL(4) void take_maxima(float* pairs) {
  float* own = pairs + 2 * ptx::thread_index();
  own[0] = ptx::max_or_nan(own[0], own[1]);
}

TEST_F(Reduce, MaximumKeepsNan) {
  const DeviceArray<float> pairs({-3, 2, 5, -kInfinity, NAN, 1, 1, NAN});
  run<take_maxima>({1, 4}, pairs.data());
  const std::vector<float> result = pairs.read();
  EXPECT_EQ(result[0], 2);
  EXPECT_EQ(result[2], 5);
  EXPECT_TRUE(std::isnan(result[4]));
  EXPECT_TRUE(std::isnan(result[6]));
}

struct Words {
  uint32_t at[64];
};

// Each thread reads what the opposite thread of the next block wrote.
ATTENTILE_KERNEL(64) void read_next_block(int* out) {
  auto& words = ptx::shared_storage<Words>();
  const int thread = ptx::thread_index();
  const int own = 64 * ptx::block_index() + thread;
  words.at[thread] = own;
  ptx::share_with_cluster();
  out[own] =
      static_cast<int>(ptx::load_remote(words.at[63 - thread], (ptx::rank_in_cluster() + 1) % 4));
  ptx::share_with_cluster();
}

TEST_F(Remote, ReadsAnotherBlocksSharedMemory) {
  EXPECT_EQ(output_of<read_next_block>({8, 64, sizeof(Words), 4}, 512), tabulate(512, [](int i) {
              return i / 256 * 256 + (i / 64 + 1) % 4 * 64 + 63 - i % 64;
            }));
}

struct Inbox {
  alignas(16) float fours[32][4];
  ptx::Mbarrier landed;
};

// Each lane sends to the block whose rank is its own index modulo 2, which may be its own.
ATTENTILE_KERNEL(32) void send_fours(float* out) {
  auto& inbox = ptx::shared_storage<Inbox>();
  const int lane = ptx::thread_index();
  const int rank = ptx::rank_in_cluster();
  if (lane == 0) {
    ptx::mbarrier_init(inbox.landed, 1);
    ptx::fence_mbarrier_init();
    ptx::mbarrier_arrive_expecting(inbox.landed, sizeof(inbox.fours));
  }
  ptx::share_with_cluster();
  const int place = 16 * rank + lane / 2;
  const auto first = static_cast<float>(128 * (lane % 2) + 4 * place);
  ptx::store_to_remote(inbox.fours[place], {first, first + 1, first + 2, first + 3}, inbox.landed,
                       lane % 2);
  ptx::mbarrier_wait(inbox.landed, 0);
  for (int i = 0; i < 4; ++i) out[128 * rank + 4 * lane + i] = inbox.fours[lane][i];
}

TEST_F(Remote, StoresInAnyBlockOfTheCluster) {
  const DeviceArray<float> out(256);
  run<send_fours>({2, 32, sizeof(Inbox), 2}, out.data());
  EXPECT_EQ(out.read(), tabulate<float>(256, [](int i) { return static_cast<float>(i); }));
}

}  // namespace attentile::test::reduce_test
