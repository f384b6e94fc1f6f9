#include "harness.h"
#include "ptx/early_load.h"
#include "ptx/global.h"
#include "ptx/streaming.h"
#include "ptx/tma.h"

namespace attentile::test::global_test {

using Global = DeviceTest;

ATTENTILE_KERNEL(32) void store_floats(float* out) {
  const int lane = ptx::lane_index();
  ptx::store_if(lane % 3 == 0, out + lane, static_cast<float>(1 + lane));
  ptx::store_if(false, static_cast<float*>(nullptr), 1.0F);
}

TEST_F(Global, StoresAFloatOnlyWhereAsked) {
  EXPECT_EQ((output_of<store_floats, float>({1, 32}, 32)),
            tabulate<float>(32, [](int i) { return i % 3 == 0 ? 1 + i : 0; }));
}

ATTENTILE_KERNEL(32) void store_pairs(float* out) {
  const int first = 2 * ptx::lane_index();
  ptx::store_if(first % 3 == 0, out + first, static_cast<float>(first + 1),
                static_cast<float>(first + 2));
}

TEST_F(Global, StoresTwoFloatsOnlyWhereAsked) {
  EXPECT_EQ((output_of<store_pairs, float>({1, 32}, 64)),
            tabulate<float>(64, [](int i) { return i / 2 % 3 == 0 ? 1 + i : 0; }));
}

ATTENTILE_KERNEL(32) void store_chunks(int* out) {
  const uint32_t first = 4 * ptx::lane_index();
  ptx::store_if(first % 3 == 0, out + first, {first + 1, first + 2, first + 3, first + 4});
}

TEST_F(Global, StoresFourWordsOnlyWhereAsked) {
  EXPECT_EQ(output_of<store_chunks>({1, 32}, 128),
            tabulate(128, [](int i) { return i / 4 % 3 == 0 ? 1 + i : 0; }));
}

ATTENTILE_KERNEL(32) void stream_chunks(int* out) {
  const uint32_t first = 4 * ptx::lane_index();
  ptx::store_streaming_if(first % 3 == 0, out + first,
                          {first + 1, first + 2, first + 3, first + 4});
}

TEST_F(Global, StreamsFourWordsOnlyWhereAsked) {
  EXPECT_EQ(output_of<stream_chunks>({1, 32}, 128),
            tabulate(128, [](int i) { return i / 4 % 3 == 0 ? 1 + i : 0; }));
}

ATTENTILE_KERNEL(32) void peek_at_neighbour(int* out) {
  const int lane = ptx::lane_index();
  out[lane] = 7 * lane;
  ptx::sync_block();
  out[32 + lane] = ptx::peek(out + (lane ^ 1));
}

TEST_F(Global, PeeksAtAWord) {
  EXPECT_EQ(output_of<peek_at_neighbour>({1, 32}, 64),
            tabulate(64, [](int i) { return 7 * (i < 32 ? i : (i - 32) ^ 1); }));
}

template <bool kOnce>
ATTENTILE_KERNEL(32)
void load_neighbours_words(int* out) {
  const int lane = ptx::lane_index();
  for (int i = 4 * lane; i < 4 * lane + 4; ++i) out[i] = 7 * i;
  ptx::sync_block();
  uint32_t four[4];
  uint32_t two[2];
  const auto load = [](const int* source, auto& words) {
    kOnce ? ptx::load_once(source, words) : ptx::load_early(source, words);
  };
  load(out + 4 * (lane ^ 1), four);
  load(out + 2 * (lane ^ 1), two);
  for (int i = 0; i < 4; ++i) out[128 + 4 * lane + i] = static_cast<int>(four[i]);
  for (int i = 0; i < 2; ++i) out[256 + 2 * lane + i] = static_cast<int>(two[i]);
}

TEST_F(Global, LoadsFourOrTwoWordsEarly) {
  const auto source = [](int i) { return i < 128 ? i : (i % 128) ^ (i < 256 ? 4 : 2); };
  const auto expected = tabulate(320, [&](int i) { return 7 * source(i); });
  EXPECT_EQ(output_of<load_neighbours_words<false>>({1, 32}, 320), expected);
  EXPECT_EQ(output_of<load_neighbours_words<true>>({1, 32}, 320), expected);
}

ATTENTILE_KERNEL(32) void signal_and_count(uint32_t* out) {
  const int lane = ptx::lane_index();
  if (lane % 3 == 0) ptx::signal(out);
  ptx::sync_block();
  if (lane > 0) out[lane] = lane + ptx::count_signals(out);
}

TEST_F(Global, CountsSignals) {
  EXPECT_EQ((output_of<signal_and_count, uint32_t>({1, 32}, 32)),
            tabulate<uint32_t>(32, [](int i) { return i + 11; }));
}

constexpr int kStaged = 256;

struct alignas(16) Staging {
  float values[kStaged];
};

// Adds all but the first 16 floats, twice, from the same memory.
ATTENTILE_KERNEL(32) void add_in_bulk(float* out) {
  auto& staging = ptx::shared_storage<Staging>();
  for (const int factor : {1, 10}) {
    for (int i = ptx::lane_index(); i < kStaged; i += 32) {
      staging.values[i] = static_cast<float>(factor * i);
    }
    ptx::fence_async_proxy();
    ptx::sync_warp();
    if (ptx::elect_one()) ptx::bulk_add(out + 16, staging.values + 16, 4 * (kStaged - 16));
    ptx::wait_for_bulk_reads();
    ptx::sync_warp();
  }
}

TEST_F(Global, AddsInBulkFromEveryBlock) {
  EXPECT_EQ(
      (output_of<add_in_bulk, float>({5, 32, sizeof(Staging)}, kStaged + 4)),
      tabulate<float>(kStaged + 4, [](int i) { return 16 <= i && i < kStaged ? 55 * i : 0; }));
}

}  // namespace attentile::test::global_test
