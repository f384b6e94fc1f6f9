#include <cmath>

#include "harness.h"
#include "ptx/mbarrier.h"
#include "ptx/wgmma.h"
#include "sums.h"

namespace attentile::test::wgmma_test {

using Wgmma = DeviceTest;

constexpr int kDepth = 64;
constexpr int kSteps = kDepth / 16;
constexpr int kImageElements = 48 * 1024;
constexpr int kBStart = 16 * 1024;  // A comes before it

struct Image {
  uint16_t elements[kImageElements];
};

// A has 64 rows for each warpgroup.
struct Params {
  const uint16_t* image;
  const uint16_t* a;     // row-major, for a register operand
  float* c;              // row-major
  uint32_t group_bytes;  // from eight rows of the image to the next eight
  bool accumulate;
};

ATTENTILE_DEVICE uint32_t stage_image(const Params& params, int threads) {
  auto& shared = ptx::shared_storage<Image>();
  for (int i = ptx::thread_index(); i < kImageElements; i += threads)
    shared.elements[i] = params.image[i];
  ptx::fence_async_proxy();
  ptx::sync_block();
  return ptx::shared_address(&shared);
}

ATTENTILE_DEVICE uint64_t describe(uint32_t address, uint32_t group_bytes) {
  const uint64_t panel_bytes = kDepth / 8 * group_bytes;
  return (address & 0x3FFFF) / 16 | panel_bytes / 16 << 16 | uint64_t{group_bytes} / 16 << 32 |
         uint64_t{1} << 62;
}

enum class A : uint8_t { kShared, kTransposed, kRegisters };
enum class B : uint8_t { kPlain, kTransposed };

template <class Element, int kColumns, A kA, B kB>
ATTENTILE_KERNEL(256)
void multiply(Params params) {
  constexpr bool kTransposed = kB == B::kTransposed;
  const uint32_t image = stage_image(params, 256);
  const uint32_t a_start = image + ptx::thread_index() / 128 * 8 * params.group_bytes;
  float sums[kColumns / 2];
  load(sums, params.c);
  uint32_t words[kSteps][4];
  ATTENTILE_UNROLL
  for (int i = 0; i < 4 * kSteps; ++i) {
    words[i / 4][i % 4] = reinterpret_cast<const uint32_t*>(params.a)[place_of(2 * i, kDepth) / 2];
    ptx::pin(words[i / 4][i % 4]);
  }
  ptx::wgmma_fence();
  ATTENTILE_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    const uint32_t b_step = kTransposed ? 2 * params.group_bytes : 32;
    const uint64_t b = describe(image + 2 * kBStart + step * b_step, params.group_bytes);
    const bool accumulate = params.accumulate || step > 0;
    if constexpr (kA == A::kRegisters) {
      ptx::wgmma<Element, kTransposed>(sums, words[step], b, accumulate);
    } else if constexpr (kA == A::kTransposed) {
      ptx::wgmma_transposed<Element>(sums, describe(a_start + step * b_step, params.group_bytes), b,
                                     accumulate);
    } else {
      ptx::wgmma<Element, kTransposed>(sums, describe(a_start + 32 * step, params.group_bytes), b,
                                       accumulate);
    }
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  store(params.c, sums);
}

// A and Bᵀ, and their image in shared memory. Its unused elements are NaN.
template <class Element>
struct Operands {
  Operands(int rows, int columns, A a_layout, B b_layout, int group_bytes)
      : a(small_integers(rows * kDepth, 1)),
        b(small_integers(columns * kDepth, 2)),
        image(kImageElements, 0xFFFF) {
    const auto place = [&](int row, int column) {
      return row / 8 * group_bytes / 2 + swizzled_index(row % 8, column);
    };
    const auto place_in = [&](bool transposed, int index, int k) {
      return transposed ? place(index / 64 * kDepth + k, index % 64) : place(index, k);
    };
    const auto a_bits = encode<Element>(a);
    const auto b_bits = encode<Element>(b);
    for (int k = 0; k < kDepth; ++k) {
      for (int m = 0; m < rows; ++m) {
        image.at(place_in(a_layout == A::kTransposed, m, k)) = a_bits[m * kDepth + k];
      }
      for (int n = 0; n < columns; ++n) {
        image.at(kBStart + place_in(b_layout == B::kTransposed, n, k)) = b_bits[n * kDepth + k];
      }
    }
  }

  std::vector<float> a;
  std::vector<float> b;
  std::vector<uint16_t> image;
};

using Runner = void(const ptx::Launch&, const Params&);

// Once adding to C, with dense rows; and once over a C of NaN, with gaps between groups of rows.
template <class Element>
void expect_product(Runner* runner, int columns, A a_layout, B b_layout) {
  for (const bool accumulate : {true, false}) {
    const uint32_t group_bytes = accumulate ? 1024 : 2048;
    const Operands<Element> operands(128, columns, a_layout, b_layout,
                                     static_cast<int>(group_bytes));
    const auto start =
        accumulate ? small_integers(128 * columns, 3) : std::vector<float>(128 * columns);
    const DeviceArray image(operands.image);
    const DeviceArray a(encode<Element>(operands.a));
    const DeviceArray c(accumulate ? start : std::vector<float>(start.size(), std::nanf("")));
    runner({1, 256, sizeof(Image)}, {image.data(), a.data(), c.data(), group_bytes, accumulate});
    EXPECT_EQ(c.read(), plus_a_bt(start, operands.a, operands.b, kDepth))
        << columns << " columns, accumulate = " << accumulate;
  }
}

template <class Element, A kA, B kB, int... kColumns>
void expect_products() {
  (expect_product<Element>(run<multiply<Element, kColumns, kA, kB>, Params>, kColumns, kA, kB),
   ...);
}

TEST_F(Wgmma, Bf16SharedA) {
  expect_products<Bf16, A::kShared, B::kPlain, 16, 64, 80, 128, 144, 256>();
}
TEST_F(Wgmma, Fp16SharedA) { expect_products<Fp16, A::kShared, B::kPlain, 80, 128, 144>(); }
TEST_F(Wgmma, Bf16RegisterA) { expect_products<Bf16, A::kRegisters, B::kPlain, 80, 128, 144>(); }
TEST_F(Wgmma, Fp16RegisterA) { expect_products<Fp16, A::kRegisters, B::kPlain, 80, 144>(); }
TEST_F(Wgmma, Bf16SharedATransposedB) {
  expect_products<Bf16, A::kShared, B::kTransposed, 64, 128, 256>();
}
TEST_F(Wgmma, Fp16SharedATransposedB) { expect_products<Fp16, A::kShared, B::kTransposed, 128>(); }
TEST_F(Wgmma, Bf16BothTransposed) {
  expect_products<Bf16, A::kTransposed, B::kTransposed, 16, 32, 64, 128>();
}
TEST_F(Wgmma, Fp16BothTransposed) { expect_products<Fp16, A::kTransposed, B::kTransposed, 64>(); }
TEST_F(Wgmma, Bf16RegisterATransposedB) {
  expect_products<Bf16, A::kRegisters, B::kTransposed, 64, 128, 192, 256>();
}
TEST_F(Wgmma, Fp16RegisterATransposedB) {
  expect_products<Fp16, A::kRegisters, B::kTransposed, 64, 128, 256>();
}

// Three groups: the first makes one product, and the other two make half each of another.
ATTENTILE_KERNEL(128) void overlap_groups(Params params) {
  const uint32_t image = stage_image(params, 128);
  float first[16];
  float second[16];
  load(first, params.c);
  load(second, params.c + 64 * 32);
  ptx::wgmma_fence();
  ATTENTILE_UNROLL
  for (int i = 0; i < 2 * kSteps; ++i) {
    const uint32_t a = image + i % kSteps * 32;
    ptx::wgmma<Bf16, false>(i < kSteps ? first : second, describe(a, 1024),
                            describe(a + 2 * kBStart, 1024), true);
    if (i == 3 || i == 5 || i == 7) ptx::wgmma_commit();
  }
  ptx::wgmma_wait<2>();
  store(params.c, first);
  ptx::wgmma_wait<1>();
  ptx::wgmma_wait<0>();
  store(params.c + 64 * 32, second);
}

TEST_F(Wgmma, GroupsFinishInOrderAndChainOnTheSameSums) {
  const Operands<Bf16> operands(64, 32, A::kShared, B::kPlain, 1024);
  const auto start = small_integers(2 * 64 * 32, 3);
  const DeviceArray image(operands.image);
  const DeviceArray c(start);
  run<overlap_groups>({1, 128, sizeof(Image)}, Params{image.data(), nullptr, c.data(), 1024, true});
  const auto a_twice =
      tabulate<float>(2 * 64 * kDepth, [&](int i) { return operands.a[i % operands.a.size()]; });
  EXPECT_EQ(c.read(), plus_a_bt(start, a_twice, operands.b, kDepth));
}

}  // namespace attentile::test::wgmma_test
