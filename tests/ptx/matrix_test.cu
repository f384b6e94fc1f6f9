#include "harness.h"
#include "ptx/matrix.h"
#include "ptx/mma.h"
#include "ptx/mma8.h"

namespace attentile::test::matrix_test {

using Matrix = DeviceTest;

struct alignas(16) Rows {
  uint32_t words[32][4];
};

// The row that a lane names: any order will do, so long as it is not the plain one.
ATTENTILE_HOST_DEVICE int row_of(int lane) { return (5 * lane + 3) % 32; }

// Which word of Rows is word m of a lane.
int place_of(int lane, int m) { return 4 * row_of(8 * m + lane / 4) + lane % 4; }

template <bool kTransposed>
ATTENTILE_KERNEL(32)
void load_numbered_words(int* out) {
  auto& shared = ptx::shared_storage<Rows>();
  const int lane = ptx::lane_index();
  for (int i = 0; i < 4; ++i) shared.words[lane][i] = 0x10001 * (4 * lane + i) + 0x1000;
  ptx::sync_warp();
  uint32_t words[4];
  if (kTransposed) {
    ptx::load_matrices_transposed(words, shared.words[row_of(lane)]);
  } else {
    ptx::load_matrices(words, shared.words[row_of(lane)]);
  }
  for (int m = 0; m < 4; ++m) out[4 * lane + m] = static_cast<int>(words[m]);
}

TEST_F(Matrix, LoadsFourMatrices) {
  EXPECT_EQ(output_of<load_numbered_words<false>>({1, 32, sizeof(Rows)}, 128),
            tabulate(128, [](int i) { return 0x10001 * place_of(i / 4, i % 4) + 0x1000; }));
}

TEST_F(Matrix, LoadsFourMatricesTransposed) {
  const auto element = [](int row, int column) {
    return 4 * row_of(row) + column / 2 + (column % 2 == 0 ? 0x1000 : 0);
  };
  EXPECT_EQ(output_of<load_numbered_words<true>>({1, 32, sizeof(Rows)}, 128),
            tabulate(128, [&](int i) {
              const int lane = i / 4;
              const int row = 8 * (i % 4) + 2 * (lane % 4);
              return element(row, lane / 4) | element(row + 1, lane / 4) << 16;
            }));
}

ATTENTILE_KERNEL(32) void store_numbered_words(int* out) {
  auto& shared = ptx::shared_storage<Rows>();
  const int lane = ptx::lane_index();
  uint32_t words[4];
  for (int m = 0; m < 4; ++m) words[m] = 0x10001 * (4 * lane + m) + 0x1000;
  ptx::store_matrices(shared.words[row_of(lane)], words);
  ptx::sync_warp();
  for (int i = 0; i < 4; ++i) out[4 * lane + i] = static_cast<int>(shared.words[lane][i]);
}

TEST_F(Matrix, StoresFourMatrices) {
  std::vector<int> expected(128);
  for (int i = 0; i < 128; ++i) expected[place_of(i / 4, i % 4)] = 0x10001 * i + 0x1000;
  EXPECT_EQ(output_of<store_numbered_words>({1, 32, sizeof(Rows)}, 128), expected);
}

// Row-major: A is 16 × 16, Bᵀ is 8 × 16 and C is 16 × 8.
struct MmaParams {
  const uint16_t* a;
  const uint16_t* b_transposed;
  float* c;
};

template <class Element>
ATTENTILE_KERNEL(32)
void multiply(MmaParams params) {
  const int row = ptx::lane_index() / 4;
  const int pair = ptx::lane_index() % 4;
  uint32_t a[4];
  uint32_t b[2];
  float sums[4];
  for (int i = 0; i < 4; ++i) {
    a[i] =
        reinterpret_cast<const uint32_t*>(params.a)[(row + 8 * (i % 2)) * 8 + pair + 4 * (i / 2)];
    sums[i] = params.c[(row + 8 * (i / 2)) * 8 + 2 * pair + i % 2];
  }
  for (int i = 0; i < 2; ++i)
    b[i] = reinterpret_cast<const uint32_t*>(params.b_transposed)[row * 8 + pair + 4 * i];
  ptx::mma<Element>(sums, a, b);
  for (int i = 0; i < 4; ++i) params.c[(row + 8 * (i / 2)) * 8 + 2 * pair + i % 2] = sums[i];
}

template <class Element>
void expect_product() {
  const auto a = small_integers(16 * 16, 1);
  const auto b = small_integers(8 * 16, 2);
  const auto c = small_integers(16 * 8, 3);
  const DeviceArray device_a(encode<Element>(a));
  const DeviceArray device_b(encode<Element>(b));
  const DeviceArray device_c(c);
  run<multiply<Element>>({1, 32}, MmaParams{device_a.data(), device_b.data(), device_c.data()});
  EXPECT_EQ(device_c.read(), plus_a_bt(c, a, b, 16));
}

TEST_F(Matrix, MmaBf16) { expect_product<Bf16>(); }
TEST_F(Matrix, MmaFp16) { expect_product<Fp16>(); }

// The same with rows of 32 bytes.
template <class Sum>
ATTENTILE_KERNEL(32)
void multiply_bytes(MmaParams params) {
  const int row = ptx::lane_index() / 4;
  const int four = ptx::lane_index() % 4;
  const auto* left = reinterpret_cast<const uint32_t*>(params.a) + row * 8 + four;
  const auto* right = reinterpret_cast<const uint32_t*>(params.b_transposed) + row * 8 + four;
  float* const c = params.c + row * 8 + 2 * four;
  Sum sums[4];
  for (int i = 0; i < 4; ++i) sums[i] = static_cast<Sum>(c[i / 2 * 64 + i % 2]);
  ptx::mma8(sums, {left[0], left[64], left[4], left[68]}, {right[0], right[4]});
  for (int i = 0; i < 4; ++i) c[i / 2 * 64 + i % 2] = static_cast<float>(sums[i]);
}

template <class Sum, class Encode>
void expect_byte_product(Encode encode_one) {
  const auto a = small_integers(16 * 32, 1);
  const auto b = small_integers(8 * 32, 2);
  const auto c = small_integers(16 * 8, 3);
  const auto in_pairs = [&](const std::vector<float>& values) {
    return tabulate<uint16_t>(static_cast<int>(values.size() / 2), [&](size_t i) {
      return encode_one(values[2 * i]) | encode_one(values[2 * i + 1]) << 8U;
    });
  };
  const DeviceArray device_a(in_pairs(a));
  const DeviceArray device_b(in_pairs(b));
  const DeviceArray device_c(c);
  run<multiply_bytes<Sum>>({1, 32}, MmaParams{device_a.data(), device_b.data(), device_c.data()});
  EXPECT_EQ(device_c.read(), plus_a_bt(c, a, b, 32));
}

TEST_F(Matrix, MmaInt8) {
  expect_byte_product<int32_t>(
      [](float x) { return static_cast<uint32_t>(static_cast<int>(x)) & 0xFFU; });
}

TEST_F(Matrix, MmaE4m3) {
  expect_byte_product<float>([](float x) {
    uint32_t code = 0;
    while (fp8_value(static_cast<int>(code)) != x) ++code;
    return code;
  });
}

}  // namespace attentile::test::matrix_test
