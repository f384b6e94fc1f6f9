#include "ptx/wgmma8.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "harness.h"
#include "ptx/mbarrier.h"
#include "sums.h"

namespace attentile::test::wgmma8_test {

using Wgmma8 = DeviceTest;
using Bytes = std::vector<uint8_t>;
using Floats = std::vector<float>;

constexpr int kRows = 64;
constexpr int kStepDepth = 32;
constexpr int kSteps = 2;
constexpr int kDepth = kSteps * kStepDepth;
constexpr int kImageBytes = 48 * 1024;
constexpr int kBOffset = 8 * 1024;  // from A

struct Image {
  uint8_t bytes[kImageBytes];
};

struct Layout {
  int swizzle_bytes;
  int start;        // of A
  int group_bytes;  // from eight rows to the next eight

  // With the 32-byte swizzle, each step has a panel of its own.
  ATTENTILE_HOST_DEVICE int step_bytes(int rows) const {
    return swizzle_bytes == 32 ? rows / 8 * group_bytes : kStepDepth;
  }

  int offset_of(int row, int k, int rows) const {
    const int group = start + row / 8 * group_bytes;
    if (swizzle_bytes == 128) return group + 2 * swizzled_index(row % 8, k / 2) + k % 2;
    const int half = (k / 16 + row / 4) % 2;
    return group + k / kStepDepth * step_bytes(rows) + row % 8 * 32 + half * 16 + k % 16;
  }
};

constexpr Layout kDense{32, 0, 256};
constexpr Layout kShifted{32, 256, 256};
constexpr Layout kSpread{32, 0, 512};
constexpr Layout kWide{128, 0, 1024};

template <class Sum>
struct Params {
  const uint8_t* image;
  const uint8_t* a;  // row-major, for a register operand
  Sum* c;            // row-major
  Layout layout;
  bool accumulate;
};

ATTENTILE_DEVICE uint64_t describe(uint32_t address, Layout layout) {
  const uint64_t mode = layout.swizzle_bytes == 32 ? 3 : 1;
  return (address & 0x3FFFF) / 16 | 1U << 16 |
         static_cast<uint64_t>(layout.group_bytes / 16) << 32 | mode << 62;
}

enum class A : uint8_t { kShared, kRegisters };

template <class Sum, A kA, int kColumns>
ATTENTILE_KERNEL(128)
void multiply(Params<Sum> params) {
  auto& shared = ptx::shared_storage<Image>();
  for (int i = ptx::thread_index(); i < kImageBytes / 4; i += 128) {
    reinterpret_cast<uint32_t*>(shared.bytes)[i] =
        reinterpret_cast<const uint32_t*>(params.image)[i];
  }
  ptx::fence_async_proxy();
  ptx::sync_block();
  const Layout layout = params.layout;
  const uint32_t start = ptx::shared_address(&shared) + layout.start;

  Sum sums[kColumns / 2];
  load(sums, params.c);
  uint32_t words[kSteps][4];
  ATTENTILE_UNROLL
  for (int i = 0; i < 4 * kSteps; ++i) {
    const int row = ptx::thread_index() / 32 * 16 + ptx::lane_index() / 4 + 8 * (i % 2);
    const int k = 16 * (i / 2) + 4 * (ptx::lane_index() % 4);
    words[i / 4][i % 4] = *reinterpret_cast<const uint32_t*>(params.a + row * kDepth + k);
    ptx::pin(words[i / 4][i % 4]);
  }
  ptx::wgmma_fence();
  ATTENTILE_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    const uint64_t b = describe(start + kBOffset + step * layout.step_bytes(kColumns), layout);
    const bool accumulate = params.accumulate || step > 0;
    if constexpr (kA == A::kRegisters) {
      ptx::wgmma_fp8(sums, words[step], b, accumulate);
    } else {
      const uint64_t a = describe(start + step * layout.step_bytes(kRows), layout);
      if constexpr (std::is_same_v<Sum, float>) {
        ptx::wgmma_fp8(sums, a, b, accumulate);
      } else {
        ptx::wgmma_int8(sums, a, b, accumulate);
      }
    }
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  store(params.c, sums);
}

// The device's c + a · bᵀ. Unused bytes of shared memory are NaN in E4M3.
template <A kA, int kColumns, class Sum>
std::vector<Sum> product(const std::vector<Sum>& c, const Bytes& a, const Bytes& b,
                         Layout layout = kDense, bool accumulate = true) {
  Bytes image(kImageBytes, 0x7F);
  for (int k = 0; k < kDepth; ++k) {
    for (int m = 0; m < kRows && kA == A::kShared; ++m) {
      image.at(layout.offset_of(m, k, kRows)) = a.at(m * kDepth + k);
    }
    for (int n = 0; n < kColumns; ++n) {
      image.at(kBOffset + layout.offset_of(n, k, kColumns)) = b.at(n * kDepth + k);
    }
  }
  const DeviceArray device_image(image);
  const DeviceArray device_a(a);
  const DeviceArray sums(c);
  run<multiply<Sum, kA, kColumns>>(
      {1, 128, sizeof(Image)},
      Params<Sum>{device_image.data(), device_a.data(), sums.data(), layout, accumulate});
  return sums.read();
}

template <class T>
std::vector<T> random_bits(int size, unsigned seed) {
  std::mt19937 engine(seed);
  return tabulate<T>(size, [&](int) { return engine(); });
}

// The old sums take all 32 bits, and the first is sure to wrap around.
template <int kColumns>
void expect_int8_product(Layout layout = kDense, bool accumulate = true) {
  Bytes a = random_bits<uint8_t>(kRows * kDepth, 1);
  Bytes b = random_bits<uint8_t>(kColumns * kDepth, 2);
  auto c = random_bits<int32_t>(kRows * kColumns, 3);
  std::fill_n(a.begin(), kDepth, 0x80);
  std::fill_n(b.begin(), kDepth, 0x80);
  c[0] = std::numeric_limits<int32_t>::max();
  const auto expected = tabulate<int32_t>(kRows * kColumns, [&](int i) {
    int64_t sum = accumulate ? c[i] : 0;
    for (int k = 0; k < kDepth; ++k) {
      sum += static_cast<int8_t>(a[i / kColumns * kDepth + k]) *
             static_cast<int8_t>(b[i % kColumns * kDepth + k]);
    }
    return sum;
  });
  EXPECT_EQ((product<A::kShared, kColumns>(c, a, b, layout, accumulate)), expected)
      << kColumns << " columns";
}

TEST_F(Wgmma8, Int8SumsAreExactAndWrapAround) {
  expect_int8_product<16>();
  expect_int8_product<64>();
  expect_int8_product<96>();
  expect_int8_product<128>();
  expect_int8_product<256>();
}

TEST_F(Wgmma8, Int8IgnoresOldSumsUnlessAccumulating) { expect_int8_product<64>(kDense, false); }

// For numbers that E4M3 holds exactly.
Bytes encode_fp8(const Floats& values) {
  static const Floats positives = tabulate<float>(127, fp8_value);
  return tabulate<uint8_t>(static_cast<int>(values.size()), [&](int i) {
    const auto place = std::ranges::lower_bound(positives, std::abs(values[i]));
    if (place == positives.end() || *place != std::abs(values[i]))
      throw std::invalid_argument("a number is not E4M3");
    return (place - positives.begin()) + (values[i] < 0 ? 128 : 0);
  });
}

// Every partial sum is a whole number below 2^13, so nothing is truncated.
template <A kA, int kColumns>
void expect_fp8_product(Layout layout = kDense, bool accumulate = true) {
  const Floats a = small_integers(kRows * kDepth, 1);
  const Floats b = small_integers(kColumns * kDepth, 2);
  const Floats start = accumulate ? small_integers(kRows * kColumns, 3) : Floats(kRows * kColumns);
  const Floats c = accumulate ? start : Floats(start.size(), NAN);
  EXPECT_EQ((product<kA, kColumns>(c, encode_fp8(a), encode_fp8(b), layout, accumulate)),
            plus_a_bt(start, a, b, kDepth))
      << kColumns << " columns";
}

template <A kA, int... kColumns>
void expect_fp8_products() {
  (expect_fp8_product<kA, kColumns>(), ...);
}

TEST_F(Wgmma8, Fp8SharedA) { expect_fp8_products<A::kShared, 16, 64, 96, 128, 256>(); }
TEST_F(Wgmma8, Fp8RegisterA) { expect_fp8_products<A::kRegisters, 64, 72, 128, 136, 256>(); }

TEST_F(Wgmma8, Fp8IgnoresOldSumsUnlessAccumulating) {
  expect_fp8_product<A::kShared, 64>(kDense, false);
  expect_fp8_product<A::kRegisters, 128>(kDense, false);
  expect_fp8_product<A::kRegisters, 72>(kDense, false);
  expect_fp8_product<A::kRegisters, 136>(kDense, false);
}

TEST_F(Wgmma8, TakesOtherStartsStridesAndSwizzles) {
  for (const Layout& layout : {kShifted, kSpread, kWide}) {
    SCOPED_TRACE(testing::Message()
                 << "start " << layout.start << ", stride " << layout.group_bytes);
    expect_int8_product<96>(layout);
    expect_fp8_product<A::kShared, 96>(layout);
    expect_fp8_product<A::kRegisters, 136>(layout);
  }
}

// Each sum has one product, so nothing is truncated.
TEST_F(Wgmma8, Fp8MultipliesEveryPairOfNumbers) {
  const auto code_of = [](int i) { return i % 128 == 127 ? 0 : i; };
  const auto lines_from = [&](int first, int count) {
    return tabulate<uint8_t>(
        count * kDepth, [&](int i) { return i % kDepth == 37 ? code_of(first + i / kDepth) : 0; });
  };
  for (int first = 0; first < 256; first += kRows) {
    const Floats expected = tabulate<float>(kRows * 256, [&](int i) {
      return fp8_value(code_of(first + i / 256)) * fp8_value(code_of(i % 256));
    });
    EXPECT_EQ((product<A::kShared, 256>(Floats(kRows * 256), lines_from(first, kRows),
                                        lines_from(0, 256))),
              expected);
  }
}

TEST_F(Wgmma8, Fp8PassesOnNanAndInfinity) {
  constexpr int kColumns = 16;
  // Even rows of A are zeros, and odd ones are 448.
  Bytes a = tabulate<uint8_t>(kRows * kDepth, [](int i) { return i / kDepth % 2 * 0x7E; });
  Bytes b = encode_fp8(Floats(kColumns * kDepth, 1));
  Floats c(kRows * kColumns);
  a[9 * kDepth + 40] = 0x7F;
  b[3 * kDepth + 40] = 0xFF;
  for (int row = 0; row < kRows; ++row) {
    c[row * kColumns + 5] = NAN;
    c[row * kColumns + 6] = -kInfinity;
  }
  const Floats sums = product<A::kShared, kColumns>(c, a, b);
  for (int i = 0; i < kRows * kColumns; ++i) {
    const int row = i / kColumns;
    const int column = i % kColumns;
    if (row == 9 || column == 3 || column == 5) {
      ASSERT_TRUE(std::isnan(sums[i])) << "sum " << i;
    } else {
      ASSERT_EQ(sums[i], column == 6 ? -kInfinity : row % 2 * 448.0F * kDepth) << "sum " << i;
    }
  }
}

// One step. The old sum and the exact products are cut toward zero to 13 bits below the largest of
// their exponents, and added; the result is cut to 13 bits below its own. A product's exponent is
// the sum of its factors', a subnormal's is the least normal one, and zeros have none.
float truncated_step(float old, const uint8_t* a, const uint8_t* b) {
  const auto cut = [](double x, int exponent) {
    return std::ldexp(std::trunc(std::ldexp(x, 13 - exponent)), exponent - 13);
  };
  const auto exponent_of = [](double x, int least) { return std::max(std::ilogb(x), least); };
  int top = exponent_of(old, -126);
  for (int k = 0; k < kStepDepth; ++k) {
    if (fp8_value(a[k]) * fp8_value(b[k]) == 0) continue;
    top = std::max(top, exponent_of(fp8_value(a[k]), -6) + exponent_of(fp8_value(b[k]), -6));
  }
  double sum = cut(old, top);
  for (int k = 0; k < kStepDepth; ++k) sum += cut(fp8_value(a[k]) * fp8_value(b[k]), top);
  return static_cast<float>(cut(sum, exponent_of(sum, -126)));
}

// The only test here that depends on how the chip truncates, which the PTX manual leaves open.
TEST_F(Wgmma8, Fp8TruncatesTo13FractionBits) {
  constexpr int kColumns = 16;
  const auto first_sum = [](float old, Floats a, Floats b) {
    a.resize(kRows * kDepth);
    b.resize(kColumns * kDepth);
    return product<A::kShared, kColumns>(Floats(kRows * kColumns, old), encode_fp8(a),
                                         encode_fp8(b))[0];
  };
  EXPECT_EQ(first_sum(8192, {1}, {1}), 8193);
  EXPECT_EQ(first_sum(16384, {1, 1, 1}, {1, 1, 1}), 16384) << "each term is cut";
  EXPECT_EQ(first_sum(16384, {-3}, {1}), 16382) << "toward zero";
  EXPECT_EQ(first_sum(-1.75F, {128}, {64}), 8191) << "the old sum is cut too";
  EXPECT_EQ(first_sum(1 + 0x3p-14F, {}, {}), 1 + 0x1p-13F) << "even with nothing to add";
  EXPECT_EQ(first_sum(-16383, {-4}, {1}), -16386) << "the result is cut";
  EXPECT_EQ(first_sum(1, {192, 192}, {96, -96}), 1) << "products are not normalised";
  EXPECT_EQ(first_sum(0x3p-12F, {0x1p-9F}, {256}), 0.5F + 0x1p-11F) << "nor are subnormals";
  EXPECT_EQ(first_sum(0x1p-18F, {0, 0x1p-9F}, {448, 0x1p-9F}), 0x1p-17F) << "zeros do not count";

  // Some rows and columns are kept small, so that subnormals and old sums decide the exponent too.
  const auto random_lines = [](int count, unsigned seed) {
    const Bytes bits = random_bits<uint8_t>(count * kDepth, seed);
    return tabulate<uint8_t>(count * kDepth, [&](int i) {
      return (bits[i] & 128) + bits[i] % 128 % (127 >> (i / kDepth % 6));
    });
  };
  constexpr int kWidth = 72;
  const Bytes a = random_lines(kRows, 1);
  const Bytes b = random_lines(kWidth, 2);
  const auto significands = random_bits<int32_t>(kRows * kWidth, 3);
  const Floats c = tabulate<float>(kRows * kWidth,
                                   [&](int i) { return std::ldexp(significands[i], i % 47 - 55); });
  const Floats expected = tabulate<float>(kRows * kWidth, [&](int i) {
    float sum = c[i];
    for (int k = 0; k < kDepth; k += kStepDepth) {
      sum = truncated_step(sum, &a[i / kWidth * kDepth + k], &b[i % kWidth * kDepth + k]);
    }
    return sum;
  });
  EXPECT_EQ((product<A::kRegisters, kWidth>(c, a, b)), expected);
}

}  // namespace attentile::test::wgmma8_test
