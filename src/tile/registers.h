// Tiles of 64 rows that a warpgroup holds in registers. Each thread has two rows, eight apart, and
// of every eight columns two adjacent ones. The four lanes that share rows are a quad.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ptx/math.h"
#include "ptx/matrix.h"
#include "ptx/thread.h"
#include "ptx/wgmma.h"
#include "ptx/wgmma8.h"
#include "tile/shared.h"

namespace attentile::tile {

inline constexpr int kWarpThreads = 32;
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupRows = 64;
inline constexpr int kThreadRows = 2;

// Read from one lane, so that the compiler knows the whole warp agrees.
ATTENTILE_DEVICE int warp_index() { return ptx::shuffle(ptx::thread_index() / kWarpThreads, 0); }

ATTENTILE_DEVICE int lane_in_quad() { return ptx::lane_index() % 4; }

// The thread's rows within its warpgroup's 64.
ATTENTILE_DEVICE int thread_row(int row) {
  return ptx::thread_index() % kWarpgroupThreads / kWarpThreads * 16 + ptx::lane_index() / 4 +
         8 * row;
}

// A thread's slot s of a row is column first_column() + slot_offset(s).
ATTENTILE_DEVICE int first_column() { return 2 * lane_in_quad(); }
constexpr int slot_offset(uint32_t slot) { return static_cast<int>(slot / 2 * 8 + slot % 2); }

// Four slots of a row, which an array over the columns keeps together in slot_order().
struct alignas(16) FourSlots {
  float at[4];
};

// Of each 16 columns, column 8 b + 2 a + c goes to place 4 a + 2 b + c (a < 4; b, c < 2).
constexpr int slot_order(int column) {
  return (column & ~14) | (column & 6) << 1 | (column & 8) >> 2;
}

ATTENTILE_DEVICE float column_value(const float* in_slot_order, int slot,
                                    int lane = ptx::thread_index()) {
  const FourSlots four = reinterpret_cast<const FourSlots*>(in_slot_order)[slot / 4 * 4 + lane % 4];
  return four.at[slot % 4];
}

ATTENTILE_DEVICE float quad_max(float value) {
  value = ptx::max(value, ptx::shuffle_xor(value, 1));
  return ptx::max(value, ptx::shuffle_xor(value, 2));
}

ATTENTILE_DEVICE float quad_sum(float value) {
  value += ptx::shuffle_xor(value, 1);
  return value + ptx::shuffle_xor(value, 2);
}

template <int kColumns, class Sum = float>
struct Accumulator {
  static constexpr int kSlots = kColumns / 4;

  Sum sums[kColumns / 2];

  ATTENTILE_DEVICE Sum& at(int row, int slot) { return sums[slot / 2 * 4 + row * 2 + slot % 2]; }

  // kCount columns from `first`, a multiple of 8 known at compile time.
  template <int kCount>
  ATTENTILE_DEVICE Accumulator<kCount, Sum>& columns(int first) {
    return reinterpret_cast<Accumulator<kCount, Sum>&>(sums[first / 2]);
  }

  // Calls visit(value, row, slot) on each of the thread's elements.
  template <class Visit>
  ATTENTILE_DEVICE void for_each(Visit visit) {
    ATTENTILE_UNROLL
    for (int i = 0; i < kColumns / 2; ++i) visit(sums[i], i / 2 % 2, i / 4 * 2 + i % 2);
  }

  ATTENTILE_DEVICE void clear() {
    for_each([](Sum& value, int, int) { value = 0; });
  }

  ATTENTILE_DEVICE void pin() {
    for_each([](Sum& value, int, int) { ptx::pin(value); });
  }
};

template <int kColumns, class Sum>
ATTENTILE_DEVICE Sum thread_max(Accumulator<kColumns, Sum>& scores, int row) {
  const auto higher = [](Sum a, Sum b) {
    if constexpr (std::is_integral_v<Sum>) {
      return greater(a, b);
    } else {
      return ptx::max(a, b);
    }
  };
  Sum even = scores.at(row, 0);
  Sum odd = scores.at(row, 1);
  ATTENTILE_UNROLL
  for (int slot = 2; slot < scores.kSlots; slot += 2) {
    even = higher(even, scores.at(row, slot));
    odd = higher(odd, scores.at(row, slot + 1));
  }
  return higher(even, odd);
}

// The left operand of a product.
template <class Element, int kColumns>
struct Operand {
  static constexpr int kSteps = kColumns / 16;

  uint32_t words[kSteps][4];

  // kCount columns from `first`, a multiple of 16 known at compile time.
  template <int kCount>
  ATTENTILE_DEVICE const Operand<Element, kCount>& columns(int first) const {
    return reinterpret_cast<const Operand<Element, kCount>&>(words[first / 16]);
  }

  ATTENTILE_DEVICE void round_from(const Accumulator<kColumns>& source) {
    ATTENTILE_UNROLL
    for (int i = 0; i < 4 * kSteps; ++i) {
      words[i / 4][i % 4] = ptx::pack<Element>(source.sums[2 * i], source.sums[2 * i + 1]);
    }
    pin();
  }

  // Each warp moves its own 16 rows, from `warp_row`.
  template <int kRows>
  ATTENTILE_DEVICE void load(SharedTile<Element, kRows, kColumns>& source, int warp_row) {
    const int lane = ptx::lane_index();
    ATTENTILE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      ptx::load_matrices(words[step], matrix_row(source, warp_row, lane, step));
    }
    pin();
  }

  template <int kRows>
  ATTENTILE_DEVICE void store(SharedTile<Element, kRows, kColumns>& target, int warp_row) const {
    const int lane = ptx::lane_index();
    ATTENTILE_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      ptx::store_matrices(matrix_row(target, warp_row, lane, step), words[step]);
    }
  }

 private:
  template <class Tile>
  ATTENTILE_DEVICE static Chunk* matrix_row(Tile& tile, int warp_row, int lane, int step) {
    return tile.chunk(warp_row + lane % 16, 2 * step + lane / 16);
  }

  ATTENTILE_DEVICE void pin() {
    ATTENTILE_UNROLL
    for (int i = 0; i < 4 * kSteps; ++i) ptx::pin(words[i / 4][i % 4]);
  }
};

}  // namespace attentile::tile
