// ldmatrix, stmatrix and mma.sync.
#include "ptx/matrix.h"

#include <array>
#include <numeric>

#include "ptx/math.h"
#include "ptx/mma.h"
#include "ptx/mma8.h"
#include "runtime/collective.h"

namespace attentile::emulator {
namespace {

void check_row(const void* row, const char* instruction) {
  this_thread().block->shared.offset_of(row, kChunkBytes, kChunkBytes, instruction);
}

float element(bool is_bf16, uint32_t word, int half) {
  const auto bits = static_cast<uint16_t>(word >> (16 * half));
  return is_bf16 ? ptx::to_float(Bf16{bits}) : ptx::to_float(Fp16{bits});
}

template <class Of, class Rows, class Columns>
void add_products(Of of, const Rows& rows, const Columns& columns) {
  for (int lane = 0; lane < kWarpLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const auto& row = rows[lane / 4 + 8 * (i / 2)];
      const auto& column = columns[2 * (lane % 4) + i % 2];
      of(lane).sums[i] =
          std::inner_product(row.begin(), row.end(), column.begin(), of(lane).sums[i]);
    }
  }
}

template <class Sum, class Read>
void multiply_bytes(Sum* sums, const uint32_t* a, const uint32_t* b, Read read) {
  struct {
    Sum* sums;
    const uint32_t* a;
    const uint32_t* b;
  } mine{sums, a, b};
  collective("mma8", mine, [read](auto of) {
    std::array<std::array<Sum, 32>, 16> rows{};
    std::array<std::array<Sum, 32>, 8> columns{};
    for (int lane = 0; lane < kWarpLanes; ++lane) {
      for (int byte = 0; byte < 4; ++byte) {
        const int k = 4 * (lane % 4) + byte;
        const auto number = [&](uint32_t word) {
          return read(static_cast<uint8_t>(word >> 8 * byte));
        };
        for (int i = 0; i < 4; ++i)
          rows[lane / 4 + 8 * (i % 2)][k + 16 * (i / 2)] = number(of(lane).a[i]);
        for (int i = 0; i < 2; ++i) columns[lane / 4][k + 16 * i] = number(of(lane).b[i]);
      }
    }
    add_products(of, rows, columns);
  });
}

}  // namespace

void mma(bool is_bf16, float* sums, const uint32_t* a, const uint32_t* b) {
  struct {
    float* sums;
    const uint32_t* a;
    const uint32_t* b;
  } mine{sums, a, b};
  collective("mma", mine, [is_bf16](auto of) {
    std::array<std::array<float, 16>, 16> rows{};
    std::array<std::array<float, 16>, 8> columns{};
    for (int lane = 0; lane < kWarpLanes; ++lane) {
      for (int half = 0; half < 2; ++half) {
        const int k = 2 * (lane % 4) + half;
        for (int i = 0; i < 4; ++i) {
          rows[lane / 4 + 8 * (i % 2)][k + 8 * (i / 2)] = element(is_bf16, of(lane).a[i], half);
        }
        for (int i = 0; i < 2; ++i)
          columns[lane / 4][k + 8 * i] = element(is_bf16, of(lane).b[i], half);
      }
    }
    add_products(of, rows, columns);
  });
}

}  // namespace attentile::emulator

namespace attentile::ptx {

using namespace emulator;

void mma8(int32_t (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  multiply_bytes(sums, a, b, [](uint8_t byte) { return int32_t{byte ^ 0x80} - 0x80; });
}

void mma8(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  multiply_bytes(sums, a, b, [](uint8_t byte) { return element(false, widen_fp8(byte), 0); });
}

void load_matrices(uint32_t (&words)[4], const void* shared_row) {
  check_row(shared_row, "load_matrices");
  struct {
    uint32_t* words;
    const uint32_t* row;
  } mine{words, static_cast<const uint32_t*>(shared_row)};
  collective("load_matrices", mine, [](auto of) {
    for (int lane = 0; lane < kWarpLanes; ++lane) {
      for (int m = 0; m < 4; ++m) of(lane).words[m] = of(8 * m + lane / 4).row[lane % 4];
    }
  });
}

void load_matrices_transposed(uint32_t (&words)[4], const void* shared_row) {
  check_row(shared_row, "load_matrices_transposed");
  struct {
    uint32_t* words;
    const uint16_t* row;
  } mine{words, static_cast<const uint16_t*>(shared_row)};
  collective("load_matrices_transposed", mine, [](auto of) {
    for (int lane = 0; lane < kWarpLanes; ++lane) {
      for (int m = 0; m < 4; ++m) {
        const int row = 8 * m + 2 * (lane % 4);
        of(lane).words[m] = of(row).row[lane / 4] | uint32_t{of(row + 1).row[lane / 4]} << 16U;
      }
    }
  });
}

void store_matrices(void* shared_row, const uint32_t (&words)[4]) {
  check_row(shared_row, "store_matrices");
  struct {
    const uint32_t* words;
    uint32_t* row;
  } mine{words, static_cast<uint32_t*>(shared_row)};
  collective("store_matrices", mine, [](auto of) {
    for (int lane = 0; lane < kWarpLanes; ++lane) {
      for (int m = 0; m < 4; ++m) of(8 * m + lane / 4).row[lane % 4] = of(lane).words[m];
    }
  });
}

}  // namespace attentile::ptx
