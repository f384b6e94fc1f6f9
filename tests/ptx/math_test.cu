#include <cmath>

#include "harness.h"
#include "ptx/math.h"
#include "tile/fp8.h"

namespace attentile::test::math_test {

using Math = DeviceTest;

template <class In, class Out>
struct Elementwise {
  const In* in;
  Out* out;
  int size;
};

template <class Function, class In, class Out>
ATTENTILE_KERNEL(128)
void elementwise(Elementwise<In, Out> arrays) {
  for (int i = ptx::thread_index(); i < arrays.size; i += 128)
    arrays.out[i] = Function::of(arrays.in[i]);
}

template <class Function, class Out = float, class In = float>
std::vector<Out> mapped(const std::vector<In>& values) {
  const DeviceArray<In> in(values);
  const DeviceArray<Out> out(values.size());
  run<elementwise<Function, In, Out>>(
      {1, 128}, Elementwise<In, Out>{in.data(), out.data(), static_cast<int>(values.size())});
  return out.read();
}

struct Three {
  float a;
  float b;
  float c;
};

// A device function cannot be a template argument of host code, but a type that holds it can.
#define FUNCTION(Name, parameter, expression)                         \
  struct Name {                                                       \
    static ATTENTILE_DEVICE auto of(parameter) { return expression; } \
  }

FUNCTION(Exp2, float x, ptx::exp2(x));
FUNCTION(Exp2Saturated, float x, ptx::exp2_saturated(x));
FUNCTION(Log2, float x, ptx::log2(x));
FUNCTION(Reciprocal, float x, ptx::reciprocal(x));
FUNCTION(Tanh, float x, ptx::tanh(x));
FUNCTION(Abs, float x, ptx::abs(ptx::to_float(x)));
FUNCTION(Fma, Three x, ptx::fma(x.a, x.b, x.c));
FUNCTION(Max, Three x, ptx::max(x.a, x.b));
FUNCTION(SaturatedFma, Three x, ptx::saturate(ptx::fma(x.a, x.b, x.c)));
FUNCTION(LowBits, uint32_t x, ptx::low_bits(x));
FUNCTION(CountOnes, uint32_t x, ptx::count_ones(x));
FUNCTION(LeadingZeros, uint32_t x, ptx::leading_zeros(x));
FUNCTION(BitsOf, float x, ptx::bits_of(x));
FUNCTION(FloatOf, uint32_t x, ptx::float_of(x));
FUNCTION(Permute, uint32_t x, ptx::permute_bytes(0xD3C2B1A0, 0x97867564, x));
FUNCTION(PackFp8WithNegation, float x, ptx::pack_fp8(x, -x));
FUNCTION(PackFourFp8, Three x, ptx::pack_fp8(x.a, x.b, x.c, -x.a));
template <class Element>
FUNCTION(Widen, uint16_t x, ptx::to_float(Element{x}));
template <class Element>
FUNCTION(PackWithNegation, float x, ptx::pack<Element>(x, -x));

using Floats = std::vector<float>;
using Words = std::vector<uint32_t>;

constexpr float kSubnormal = 0x1p-130F;

template <class Function, class Exact>
void expect_close(float low, float high, Exact exact, double relative, double absolute = 0) {
  const auto x = tabulate<float>(1001, [&](int i) { return low + (high - low) * (i / 1000.0); });
  const auto y = mapped<Function>(x);
  for (size_t i = 0; i < x.size(); ++i) {
    const double expected = exact(double{x[i]});
    ASSERT_NEAR(y[i], expected, relative * std::abs(expected) + absolute) << "at " << x[i];
  }
}

TEST_F(Math, Exp2) {
  expect_close<Exp2>(-125, 127, [](double x) { return std::exp2(x); }, 0x1p-21);
  EXPECT_EQ(mapped<Exp2>({0, -kInfinity, -127, 129}), (Floats{1, 0, 0, kInfinity}));
  EXPECT_TRUE(std::isnan(mapped<Exp2>({NAN})[0]));
}

TEST_F(Math, Exp2Saturated) {
  expect_close<Exp2Saturated>(-125, 0, [](double x) { return std::exp2(x); }, 0x1p-21);
  EXPECT_EQ(mapped<Exp2Saturated>({0, 0.01F, 129, kInfinity, -127, -kInfinity, NAN}),
            (Floats{1, 1, 1, 1, 0, 0, 0}));
}

TEST_F(Math, Log2) {
  expect_close<Log2>(0.01F, 300, [](double x) { return std::log2(x); }, 0x1p-21, 0x1p-21);
  EXPECT_EQ(mapped<Log2>({1, 0, kSubnormal, kInfinity}),
            (Floats{0, -kInfinity, -kInfinity, kInfinity}));
}

TEST_F(Math, Reciprocal) {
  expect_close<Reciprocal>(0.01F, 300, [](double x) { return 1 / x; }, 0x1p-22);
  EXPECT_EQ(mapped<Reciprocal>({1, 0, -kSubnormal, kInfinity, 0x1.8p127F}),
            (Floats{1, kInfinity, -kInfinity, 0, 0}));
}

TEST_F(Math, Tanh) {
  expect_close<Tanh>(-10, 10, [](double x) { return std::tanh(x); }, 0x1p-10);
  EXPECT_EQ(mapped<Tanh>({0, kInfinity, -kInfinity}), (Floats{0, 1, -1}));
}

TEST_F(Math, Abs) { EXPECT_EQ(mapped<Abs>({-2, 3, -kInfinity}), (Floats{2, 3, kInfinity})); }

TEST_F(Math, FmaRoundsOnce) {
  EXPECT_EQ(mapped<Fma>(std::vector<Three>{{2, 3, 4}, {1 + 0x1p-20F, 1 - 0x1p-20F, -1}}),
            (Floats{10, -0x1p-40F}));
}

TEST_F(Math, MaxIgnoresOneNan) {
  EXPECT_EQ(
      mapped<Max>(std::vector<Three>{{1, 2, 0}, {2, -kInfinity, 0}, {NAN, -3, 0}, {-4, NAN, 0}}),
      (Floats{2, 2, -3, -4}));
}

TEST_F(Math, SaturatesToTheUnitIntervalAndNanToZero) {
  EXPECT_EQ(mapped<SaturatedFma>(std::vector<Three>{{0.5F, 0.5F, 0.5F},
                                                    {1, 1, 0.01F},
                                                    {1, 1, -1.01F},
                                                    {kInfinity, 1, 0},
                                                    {kInfinity, -1, 0},
                                                    {kInfinity, 0, 1},
                                                    {NAN, 1, 1}}),
            (Floats{0.75F, 1, 0, 1, 0, 0, 0}));
}

TEST_F(Math, BitCounts) {
  EXPECT_EQ((mapped<LowBits, uint32_t>(Words{0, 1, 31, 32, 33, 256, 1000, ~0U})),
            (Words{0, 1, 0x7FFFFFFF, ~0U, ~0U, ~0U, ~0U, ~0U}));
  const Words words{0, 1, 0x00F00F00, ~0U};
  EXPECT_EQ((mapped<CountOnes, int>(words)), (std::vector{0, 1, 8, 32}));
  EXPECT_EQ((mapped<LeadingZeros, int>(words)), (std::vector{32, 31, 8, 0}));
}

TEST_F(Math, BitsOf) {
  EXPECT_EQ((mapped<BitsOf, uint32_t>({1, -0.0F, kSubnormal})),
            (Words{0x3F800000, 1U << 31, 1 << 19}));
}

TEST_F(Math, FloatOf) {
  EXPECT_EQ(mapped<FloatOf>(Words{0x3F800000, 0xFF800000, 1 << 19}),
            (Floats{1, -kInfinity, kSubnormal}));
}

TEST_F(Math, PermutesBytes) {
  EXPECT_EQ((mapped<Permute, uint32_t>(Words{0x3210, 0x4567, 0x7632, 0x0050})),
            (Words{0xD3C2B1A0, 0x64758697, 0x9786D3C2, 0xA0A075A0}));
}

template <class Element>
struct Format {
  static constexpr int kFractionBits = std::is_same_v<Element, Bf16> ? 7 : 10;
  static constexpr int kBias = std::is_same_v<Element, Bf16> ? 127 : 15;
  static constexpr uint32_t kInfinityBits = (2 * kBias + 1) << kFractionBits;

  // For a positive number; infinity's bits give the next power of two.
  static double value(uint32_t bits) {
    const int exponent = static_cast<int>(bits >> kFractionBits);
    const int fraction = static_cast<int>(bits % (1 << kFractionBits));
    if (exponent == 0) return std::ldexp(fraction, 1 - kBias - kFractionBits);
    return std::ldexp(fraction + (1 << kFractionBits), exponent - kBias - kFractionBits);
  }
};

template <class Element>
void expect_every_value_widens() {
  using F = Format<Element>;
  const auto wide = mapped<Widen<Element>>(tabulate<uint16_t>(65536, [](int i) { return i; }));
  for (uint32_t bits = 0; bits < 0x8000; ++bits) {
    if (bits > F::kInfinityBits) {
      ASSERT_TRUE(std::isnan(wide[bits]) && std::isnan(wide[0x8000 + bits])) << bits;
    } else {
      ASSERT_EQ(wide[bits], bits == F::kInfinityBits ? kInfinity : F::value(bits)) << bits;
      ASSERT_EQ(wide[0x8000 + bits], -wide[bits]) << bits;
    }
  }
}

TEST_F(Math, WidensEveryBf16) { expect_every_value_widens<Bf16>(); }
TEST_F(Math, WidensEveryFp16) { expect_every_value_widens<Fp16>(); }

// Tries every value, the tie above it, and the floats on both sides of that tie.
template <class Element>
void expect_rounding_to_nearest_even() {
  using F = Format<Element>;
  Floats x{kInfinity, 0x1.FFFFFEp127F};
  Words expected{F::kInfinityBits, F::kInfinityBits};
  for (uint32_t bits = 0; bits < F::kInfinityBits; ++bits) {
    const auto tie = static_cast<float>((F::value(bits) + F::value(bits + 1)) / 2);
    x.insert(x.end(), {static_cast<float>(F::value(bits)), std::nextafter(tie, 0.0F), tie,
                       std::nextafter(tie, kInfinity)});
    expected.insert(expected.end(), {bits, bits, bits + bits % 2, bits + 1});
  }
  const auto packed = mapped<PackWithNegation<Element>, uint32_t>(x);
  for (size_t i = 0; i < x.size(); ++i) {
    ASSERT_EQ(packed[i], expected[i] | (0x8000 | expected[i]) << 16) << "at " << x[i];
  }
  EXPECT_GT((mapped<PackWithNegation<Element>, uint32_t>({NAN})[0] & 0x7FFF), F::kInfinityBits);
}

TEST_F(Math, PacksBf16ToNearestEven) { expect_rounding_to_nearest_even<Bf16>(); }
TEST_F(Math, PacksFp16ToNearestEven) { expect_rounding_to_nearest_even<Fp16>(); }

TEST_F(Math, PacksFp8ToNearestEvenAndSaturates) {
  constexpr uint32_t kLargest = 126;
  Floats x{448, 464, 480, 1e30F, kInfinity};
  Words expected(x.size(), kLargest);
  for (uint32_t code = 0; code < kLargest; ++code) {
    const float value = fp8_value(static_cast<int>(code));
    const float tie = (value + fp8_value(static_cast<int>(code) + 1)) / 2;
    x.insert(x.end(), {value, std::nextafter(tie, 0.0F), tie, std::nextafter(tie, kInfinity)});
    expected.insert(expected.end(), {code, code, code + code % 2, code + 1});
  }
  const auto packed = mapped<PackFp8WithNegation, uint32_t>(x);
  for (size_t i = 0; i < x.size(); ++i) {
    ASSERT_EQ(packed[i], expected[i] | (0x80 | expected[i]) << 8) << "at " << x[i];
  }
  EXPECT_EQ((mapped<PackFp8WithNegation, uint32_t>({NAN})[0] & 0x7F7F), 0x7F7F);
}

TEST_F(Math, PacksFourFp8FromTheLowestByte) {
  const auto packed = mapped<PackFourFp8, uint32_t>(
      std::vector<Three>{{1, 2, -0x1p-9F}, {1e9F, 17, 19}, {0, NAN, NAN}});
  EXPECT_EQ(packed[0], 0xB8814038);
  EXPECT_EQ(packed[1], 0xFE5A587E);
  EXPECT_EQ(packed[2] & 0xFF7F7FFF, 0x807F7F00);
}

template <class Element, tile::Pairing kPairing>
struct WidenFour {
  static ATTENTILE_DEVICE uint64_t of(uint32_t four) {
    uint32_t first = 0;
    uint32_t second = 0;
    tile::widen<Element, kPairing>(four, first, second);
    return first | uint64_t{second} << 32U;
  }
};

// Tries every code in each of the four bytes. `places` says where each byte's number goes.
template <class Element, tile::Pairing kPairing>
void expect_every_fp8_widens(const std::vector<int>& places) {
  const auto code_of = [](int i, int byte) { return (i + 37 * byte) % 256; };
  const auto wide =
      mapped<WidenFour<Element, kPairing>, uint64_t>(tabulate<uint32_t>(256, [&](int i) {
        return code_of(i, 0) | code_of(i, 1) << 8 | code_of(i, 2) << 16 | code_of(i, 3) << 24;
      }));
  for (int i = 0; i < 256; ++i) {
    for (int byte = 0; byte < 4; ++byte) {
      const float value = fp8_value(code_of(i, byte));
      const auto bits = static_cast<uint16_t>(wide[i] >> 16 * places[byte]);
      if (std::isnan(value)) {
        ASSERT_GT(bits & 0x7FFFU, Format<Element>::kInfinityBits);
      } else {
        ASSERT_EQ(bits, encode<Element>({value})[0]) << "code " << code_of(i, byte);
      }
    }
  }
}

TEST_F(Math, WidensEveryFp8) {
  expect_every_fp8_widens<Fp16, tile::Pairing::kAdjacent>({0, 1, 2, 3});
  expect_every_fp8_widens<Bf16, tile::Pairing::kAdjacent>({0, 1, 2, 3});
  expect_every_fp8_widens<Fp16, tile::Pairing::kAlternate>({0, 2, 1, 3});
  expect_every_fp8_widens<Bf16, tile::Pairing::kAlternate>({0, 2, 1, 3});
}

}  // namespace attentile::test::math_test
