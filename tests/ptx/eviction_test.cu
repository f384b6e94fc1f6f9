// The wrappers that gather and widen listed keys: ptx/eviction.h and ptx/pairs.h.
#include "harness.h"
#include "ptx/async_copy.h"
#include "ptx/eviction.h"
#include "ptx/pairs.h"
#include "tile/shared.h"

namespace attentile::test {
namespace {

using Eviction = DeviceTest;
using Pairs = DeviceTest;

struct Staging {
  tile::Chunk chunks[32];
};

struct MoveParams {
  const int* in;
  int* out;
  ptx::Eviction eviction;
};

// Every third lane has no source, and every fifth no target.
ATTENTILE_KERNEL(32) void move_chunks(MoveParams params) {
  const int lane = ptx::lane_index();
  const bool exists = lane % 3 != 0;
  const uintptr_t source = exists ? reinterpret_cast<uintptr_t>(params.in + 4 * lane) : 16;
  tile::Chunk& copied = ptx::shared_storage<Staging>().chunks[lane];
  tile::Chunk loaded{{7, 7, 7, 7}};
  copied = loaded;
  ptx::prefetch_if(exists, source, 16, params.eviction);
  ptx::prefetch_line_if(exists, source);
  ptx::copy_async(&copied, source, exists, params.eviction);
  ptx::load_if(exists, loaded.words, source, params.eviction);
  ptx::wait_for_copies();
  ptx::store_if(lane % 5 != 0, params.out + 4 * lane, copied.words, params.eviction);
  ptx::store_if(lane % 5 != 0, params.out + 128 + 4 * lane, loaded.words, params.eviction);
  params.out[256 + lane] = ptx::load_or(-5, exists, source + 4, params.eviction);
}

TEST_F(Eviction, MovesWhatExistsUnderEveryHint) {
  const DeviceArray in(tabulate(128, [](int i) { return 1 + i; }));
  const auto expected = tabulate(288, [](int i) {
    if (i >= 256) return (i - 256) % 3 == 0 ? -5 : 2 + 4 * (i - 256);
    const int lane = i % 128 / 4;
    if (lane % 5 == 0) return -1;
    return lane % 3 == 0 ? 0 : 1 + i % 128;
  });
  for (const auto hint : {ptx::Eviction::kNormal, ptx::Eviction::kFirst, ptx::Eviction::kLast}) {
    const DeviceArray out(std::vector(288, -1));
    run<move_chunks>({1, 32, sizeof(Staging)}, MoveParams{in.data(), out.data(), hint});
    EXPECT_EQ(out.read(), expected);
  }
}

ATTENTILE_KERNEL(32) void work_on_pairs(uint32_t* words) {
  if (ptx::lane_index() != 0) return;
  words[1] = ptx::extend_signs<1>(words[0]);
  words[0] = ptx::extend_signs<0>(words[0]);
  words[2] = ptx::multiply_bf16(words[2], words[3]);
}

// The products are a subnormal times 2^120, and a tie that rounds down to the even neighbour.
TEST_F(Pairs, ExtendSignsAndMultiplyBf16) {
  const DeviceArray<uint32_t> words({0x7F80F112, 0, 0x80103F83, 0x7B803FC0});
  run<work_on_pairs>({1, 32}, words.data());
  EXPECT_EQ(words.read(), (std::vector<uint32_t>{0xFFF10012, 0x007FFF80, 0xBB003FC4, 0x7B803FC0}));
}

}  // namespace
}  // namespace attentile::test
