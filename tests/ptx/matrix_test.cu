#include "harness.h"
#include "ptx/matrix.h"
#include "ptx/mma.h"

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

}  // namespace attentile::test::matrix_test
