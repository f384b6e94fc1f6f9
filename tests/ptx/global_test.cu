#include "harness.h"
#include "ptx/global.h"

namespace attentile::test {
namespace {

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

ATTENTILE_KERNEL(32) void store_chunks(int* out) {
  const uint32_t first = 4 * ptx::lane_index();
  ptx::store_if(first % 3 == 0, out + first, {first + 1, first + 2, first + 3, first + 4});
}

TEST_F(Global, StoresFourWordsOnlyWhereAsked) {
  EXPECT_EQ(output_of<store_chunks>({1, 32}, 128),
            tabulate(128, [](int i) { return i / 4 % 3 == 0 ? 1 + i : 0; }));
}

ATTENTILE_KERNEL(64) void add_chunks(float* out) {
  const int lane = ptx::lane_index();
  const auto first = static_cast<float>(4 * lane);
  ptx::add_if(lane % 3 == 0, out + 4 * lane, first + 1, first + 2, first + 3, first + 4);
  ptx::add_if(false, nullptr, 1, 1, 1, 1);
}

TEST_F(Global, AddsFourFloatsFromEveryWarpOnlyWhereAsked) {
  EXPECT_EQ((output_of<add_chunks, float>({5, 64}, 128)),
            tabulate<float>(128, [](int i) { return i / 4 % 3 == 0 ? 10 * (1 + i) : 0; }));
}

}  // namespace
}  // namespace attentile::test
