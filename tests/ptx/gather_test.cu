// The wrappers that gather and widen listed keys: ptx/gather.h and ptx/pairs.h.
#include "harness.h"
#include "ptx/gather.h"
#include "ptx/pairs.h"
#include "ptx/streaming.h"

namespace attentile::test::gather_test {

using Gather = DeviceTest;
using Pairs = DeviceTest;

struct GatherParams {
  const int* in;
  int* out;
};

// Every third lane has no source.
template <bool kStreams>
ATTENTILE_KERNEL(32)
void gather_words(GatherParams params) {
  const int lane = ptx::lane_index();
  const bool exists = lane % 3 != 0;
  const uintptr_t source = exists ? reinterpret_cast<uintptr_t>(params.in + 4 * lane) : 16;
  uint32_t words[]{7, 7, 7, 7};
  if constexpr (kStreams) {
    ptx::prefetch_streaming_if(exists, source, 16);
    ptx::load_streaming_if(exists, words, source);
  } else {
    ptx::prefetch_if(exists, source, 16);
    ptx::prefetch_line_if(exists, source);
    ptx::load_if(exists, words, source);
  }
  for (int i = 0; i < 4; ++i) params.out[4 * lane + i] = static_cast<int>(words[i]);
  params.out[128 + lane] = ptx::load_or(-5, exists, source + 4);
}

TEST_F(Gather, LoadsOnlyWhatExists) {
  const DeviceArray in(tabulate(128, [](int i) { return 1 + i; }));
  const DeviceArray out(std::vector(160, -1));
  const DeviceArray streamed(std::vector(160, -1));
  run<gather_words<false>>({1, 32}, GatherParams{in.data(), out.data()});
  run<gather_words<true>>({1, 32}, GatherParams{in.data(), streamed.data()});
  EXPECT_EQ(streamed.read(), out.read());
  EXPECT_EQ(out.read(), tabulate(160, [](int i) {
              if (i >= 128) return (i - 128) % 3 == 0 ? -5 : 2 + 4 * (i - 128);
              return i / 4 % 3 == 0 ? 0 : 1 + i;
            }));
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

}  // namespace attentile::test::gather_test
