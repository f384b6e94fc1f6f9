// Joins the sums of parts of a row's keys, and writes a row's result.
#pragma once

#include <cstdint>

#include "core/key_source.h"
#include "core/score.h"
#include "core/splitting.h"
#include "gpu/decode_params.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/softmax.h"

namespace attentile::gpu {

struct alignas(8) TwoColumns {
  float at[2];
};

struct alignas(16) FourColumns {
  float at[4];
};

// Some of a row's keys, for four columns of its output.
struct PartSums {
  RowSums sums{-kInfinity, 0};
  FourColumns values{};
};

template <int kCount>
ATTENTILE_DEVICE PartSums join(const PartSums (&parts)[kCount]) {
  PartSums all;
  ATTENTILE_UNROLL
  for (const PartSums& part : parts) {
    all.sums.reference = ptx::max(all.sums.reference, part.sums.reference);
  }
  const float pivot = all.sums.reference == -kInfinity ? 0.0F : all.sums.reference;
  ATTENTILE_UNROLL
  for (const PartSums& part : parts) {
    const float weight = tile::FastMath::exp(part.sums.reference - pivot);
    all.sums.sum = ptx::fma(part.sums.sum, weight, all.sums.sum);
    ATTENTILE_UNROLL
    for (int column = 0; column < 4; ++column) {
      all.values.at[column] = ptx::fma(part.values.at[column], weight, all.values.at[column]);
    }
  }
  return all;
}

// Joins read(index) for each index under `count`, which is from 1 to kMost. No read waits on a
// branch.
template <int kMost, class Read>
ATTENTILE_DEVICE PartSums join_some(int count, Read read) {
  PartSums parts[kMost];
  ATTENTILE_UNROLL
  for (int index = 0; index < kMost; ++index) {
    parts[index] = read(lesser(index, count - 1));
    if (index >= count) parts[index].sums.reference = -kInfinity;
  }
  return join(parts);
}

// join_some for many columns of one row, whose weights it finds once.
template <int kMost, class ReadValues>
class RowJoin {
 public:
  template <class ReadSums>
  ATTENTILE_DEVICE RowJoin(int count, ReadSums read_sums, ReadValues read_values)
      : last_(count - 1), read_values_(read_values) {
    RowSums parts[kMost];
    ATTENTILE_UNROLL
    for (int index = 0; index < kMost; ++index) {
      parts[index] = read_sums(lesser(index, last_));
      sums_.reference = ptx::max(sums_.reference, parts[index].reference);
    }
    const float pivot = sums_.reference == -kInfinity ? 0.0F : sums_.reference;
    ATTENTILE_UNROLL
    for (int index = 0; index < kMost; ++index) {
      weights_[index] = index < count ? tile::FastMath::exp(parts[index].reference - pivot) : 0;
      sums_.sum = ptx::fma(parts[index].sum, weights_[index], sums_.sum);
    }
  }

  ATTENTILE_DEVICE RowSums sums() const { return sums_; }

  ATTENTILE_DEVICE FourColumns values(int column) const {
    FourColumns all{};
    ATTENTILE_UNROLL
    for (int index = 0; index < kMost; ++index) {
      const FourColumns part = read_values_(lesser(index, last_), column);
      ATTENTILE_UNROLL
      for (int i = 0; i < 4; ++i) all.at[i] = ptx::fma(part.at[i], weights_[index], all.at[i]);
    }
    return all;
  }

 private:
  int last_;
  ReadValues read_values_;
  RowSums sums_{-kInfinity, 0};
  float weights_[kMost];
};

template <int kMost, class ReadSums, class ReadValues>
ATTENTILE_DEVICE auto join_row(int count, ReadSums read_sums, ReadValues read_values) {
  return RowJoin<kMost, ReadValues>(count, read_sums, read_values);
}

template <class Element>
ATTENTILE_DEVICE Element* output_row(const DecodeResults& results, const Unit& unit, RowIndex at) {
  return static_cast<Element*>(results.out.data) +
         offset_of(results.out.strides, unit.sequence.q_slab, at.token, at.head);
}

ATTENTILE_DEVICE float* part_values(const DecodeResults& results, int32_t part_row) {
  return results.part_values + int64_t{part_row} * results.value_dim;
}

ATTENTILE_DEVICE void leave_part(const DecodeResults& results, int32_t part_row, int32_t column,
                                 const PartSums& part) {
  if (column == 0) results.part_sums[part_row] = part.sums;
  reinterpret_cast<FourColumns&>(part_values(results, part_row)[column]) = part.values;
}

// Gives the factor that turns a whole row's weighted sums into its output.
ATTENTILE_DEVICE float finish_output_row(const DecodeResults& results, const Unit& unit,
                                         RowIndex at, RowSums sums, bool writes_lse) {
  const float sink = results.sinks != nullptr ? results.sinks[at.head] : -kInfinity;
  const RowResult result = finish_row<tile::FastMath>(sums.reference, sums.sum, sink);
  if (writes_lse && results.lse.data != nullptr) {
    const int64_t offset = offset_of(results.lse.strides, unit.sequence.q_slab, at.token, at.head);
    static_cast<float*>(results.lse.data)[offset] = result.lse;
  }
  return result.output_scale * cache_scale(results.v_scale, unit.sequence.batch, unit.k_head);
}

template <class Element>
ATTENTILE_DEVICE void store_four(Element* target, const FourColumns& values, float scale) {
  const auto pair = [&](int first) -> uint64_t {
    return ptx::pack<Element>(values.at[first] * scale, values.at[first + 1] * scale);
  };
  *reinterpret_cast<uint64_t*>(target) = pair(0) | pair(2) << 32U;
}

template <class Element>
ATTENTILE_DEVICE void write_output(const DecodeResults& results, const Unit& unit, RowIndex at,
                                   int32_t column, const PartSums& row) {
  const float scale = finish_output_row(results, unit, at, row.sums, column == 0);
  store_four(output_row<Element>(results, unit, at) + column, row.values, scale);
}

// The same four columns of each of a unit's parts.
class PartReader {
 public:
  ATTENTILE_DEVICE PartReader(const DecodeResults& results, const PartRows& parts, int32_t four)
      : parts_(parts),
        row_fours_(results.row_fours.value()),
        sums_(results.part_sums + results.row_fours.quotient(four)),
        values_(reinterpret_cast<const FourColumns*>(results.part_values) + four) {}

  ATTENTILE_DEVICE PartSums operator()(int32_t part) const {
    const uint32_t row = parts_.of(part);
    return {sums_[row], values_[uint64_t{row} * row_fours_]};
  }

 private:
  const PartRows& parts_;
  uint32_t row_fours_;
  const RowSums* sums_;
  const FourColumns* values_;
};

template <class Element>
ATTENTILE_DEVICE void write_four(const Splitting& splitting, const DecodeResults& results,
                                 const Unit& unit, int32_t four, const PartSums& sums) {
  write_output<Element>(results, unit, splitting.row(unit, results.row_fours.quotient(four)),
                        4 * results.row_fours.remainder(four), sums);
}

}  // namespace attentile::gpu
