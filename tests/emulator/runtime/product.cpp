#include "runtime/product.h"

#include <cinttypes>
#include <cstring>

#include "ptx/math.h"
#include "runtime/fault.h"

// Products of 16-bit numbers are exact in FP32, so the clone with FMA gives the same bits.
#if defined(__x86_64__) && defined(__ELF__)
#define ATTENTILE_VECTOR_CLONES [[gnu::target_clones("arch=x86-64-v3", "default")]]
#else
#define ATTENTILE_VECTOR_CLONES
#endif

namespace attentile::emulator {
namespace {

constexpr int kChunkElements = 8;
constexpr int kPanelElements = 64;
constexpr int kAElements = kProductRows * kProductDepth;
constexpr int kBElements = kMaxProductColumns * kProductDepth;

struct Descriptor {
  explicit Descriptor(uint64_t bits)
      : start(field(bits, 0) - kSharedBase),
        leading_bytes(field(bits, 16)),
        stride_bytes(field(bits, 32)) {
    constexpr uint64_t kFields = 0x3FFF'3FFF'3FFF;
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62U;
    if ((bits & ~kFields) != kSwizzle128) {
      fault("a wgmma descriptor is 0x%016" PRIx64
            "; only the 128-byte swizzle is modelled, with "
            "no base offset and no reserved bit set",
            bits);
    }
  }

  static uint32_t field(uint64_t bits, uint32_t shift) { return (bits >> shift & 0x3FFFU) << 4U; }

  // Rows of 128 bytes come in groups of eight, `stride_bytes` apart.
  uint32_t row_offset(int row) const {
    return start + row / 8 * stride_bytes + row % 8 * kSwizzleRowBytes;
  }

  uint32_t start;
  uint32_t leading_bytes;
  uint32_t stride_bytes;
};

// Copies `rows` × `width` elements out of their panels, which are `leading_bytes` apart. A K-major
// operand has a row for each m or n, and an MN-major one a row for each k.
void read_operand(const SharedMemory& shared, Descriptor descriptor, int rows, int width,
                  uint16_t* elements) {
  for (int row = 0; row < rows; ++row) {
    const uint32_t row_offset = descriptor.row_offset(row);
    for (uint32_t i = 0; i < static_cast<uint32_t>(width); i += kChunkElements) {
      const uint32_t offset =
          row_offset + i / kPanelElements * descriptor.leading_bytes + i % kPanelElements * 2;
      shared.read_chunk_async(swizzled(offset), elements);
      elements += kChunkElements;
    }
  }
}

// Leaves A indexed by k, then row.
void read_a(const Product& product, const RegisterOperand& words, const SharedMemory& shared,
            uint16_t* a) {
  if (product.a_in_registers) {
    for (int thread = 0; thread < kWarpgroupThreads; ++thread) {
      for (int i = 0; i < 8; ++i) {
        a[fragment_column(thread, i) * kProductRows + fragment_row(thread, i)] =
            static_cast<uint16_t>(words[thread][i / 2] >> (16 * (i % 2)));
      }
    }
    return;
  }
  if (product.shape.transposed_a) {
    read_operand(shared, Descriptor(product.a_descriptor), kProductDepth, kProductRows, a);
    return;
  }
  std::array<uint16_t, kAElements> by_row;
  read_operand(shared, Descriptor(product.a_descriptor), kProductRows, kProductDepth,
               by_row.data());
  for (int k = 0; k < kProductDepth; ++k) {
    for (int row = 0; row < kProductRows; ++row)
      a[k * kProductRows + row] = by_row[row * kProductDepth + k];
  }
}

ATTENTILE_VECTOR_CLONES void widen(bool is_bf16, const uint16_t* bits, int count, float* values) {
  if (is_bf16) {
    for (int i = 0; i < count; ++i) values[i] = ptx::to_float(Bf16{bits[i]});
  } else {
    for (int i = 0; i < count; ++i) values[i] = ptx::to_float(Fp16{bits[i]});
  }
}

// Works in blocks of 32 rows by 2 columns, which stay in eight vector registers.
ATTENTILE_VECTOR_CLONES void multiply_add(const float* a, const float* b, int b_column_stride,
                                          int b_depth_stride, int columns, Sums& sums) {
  using Vector [[gnu::vector_size(32), gnu::may_alias]] = float;
  constexpr int kLanes = 8;
  constexpr int kVectors = 4;
  for (int column = 0; column < columns; column += 2) {
    for (int row = 0; row < kProductRows; row += kVectors * kLanes) {
      auto* left_sums = reinterpret_cast<Vector*>(&sums[column][row]);
      auto* right_sums = reinterpret_cast<Vector*>(&sums[column + 1][row]);
      Vector left[kVectors];
      Vector right[kVectors];
      for (int v = 0; v < kVectors; ++v) {
        left[v] = left_sums[v];
        right[v] = right_sums[v];
      }
#pragma GCC unroll 2
      for (int k = 0; k < kProductDepth; ++k) {
        const auto* a_rows = reinterpret_cast<const Vector*>(&a[k * kProductRows + row]);
        const float* b_pair = &b[k * b_depth_stride + column * b_column_stride];
        for (int v = 0; v < kVectors; ++v) {
          left[v] += a_rows[v] * b_pair[0];
          right[v] += a_rows[v] * b_pair[b_column_stride];
        }
      }
      for (int v = 0; v < kVectors; ++v) {
        left_sums[v] = left[v];
        right_sums[v] = right[v];
      }
    }
  }
}

}  // namespace

void compute(const Product& product, const RegisterOperand& a_words, const SharedMemory& shared,
             Sums& sums) {
  const auto [columns, is_bf16, transposed_a, transposed_b] = product.shape;
  std::array<uint16_t, kBElements> bits;
  alignas(64) std::array<float, kAElements> a;
  alignas(64) std::array<float, kBElements> b;

  read_a(product, a_words, shared, bits.data());
  widen(is_bf16, bits.data(), kAElements, a.data());

  const int b_rows = transposed_b ? kProductDepth : columns;
  const int b_width = transposed_b ? columns : kProductDepth;
  read_operand(shared, Descriptor(product.b_descriptor), b_rows, b_width, bits.data());
  widen(is_bf16, bits.data(), b_rows * b_width, b.data());

  if (!product.accumulate) std::memset(sums.data(), 0, columns * sizeof(sums[0]));
  multiply_add(a.data(), b.data(), transposed_b ? 1 : b_width, transposed_b ? b_width : 1, columns,
               sums);
}

}  // namespace attentile::emulator
