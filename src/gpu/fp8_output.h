// The end of a work of the 8-bit kernel: from a consumer's sums to its rows of output and LSE.
#pragma once

#include <cfloat>
#include <cstdint>

#include "core/key_source.h"
#include "core/quantisation.h"
#include "core/rows.h"
#include "core/score.h"
#include "gpu/fp8_params.h"
#include "gpu/fp8_work.h"
#include "ptx/global.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/softmax.h"
#include "tile/store.h"

namespace attentile::gpu {

// One row's softmax sums, as finish_row() takes them.
struct RowWeights {
  float reference;
  float sum;
};

template <int kWidth>
class Fp8Output {
 public:
  static constexpr int kThreadRows = tile::kThreadRows;

  // `first_row` is the thread's, within the tile.
  ATTENTILE_DEVICE Fp8Output(const Fp8Params& params, const ImageWork& work, int first_row)
      : params_(params), work_(work) {
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      const RowIndex in_tile = params.schedule.tiling.rows.row(first_row + 8 * row);
      rows_[row] = {work.tokens.begin + in_tile.token, work.head + in_tile.head};
    }
  }

  // Without keys, `values` is not read, and neither is any scale.
  ATTENTILE_DEVICE void store(tile::Accumulator<kWidth>& values,
                              const RowWeights (&weights)[kThreadRows]) const {
    const float scales[kThreadRows] = {store_lse(0, weights[0]), store_lse(1, weights[1])};
    const float shares[kThreadRows] = {weights[0].sum * scales[0], weights[1].sum * scales[1]};
    ATTENTILE_UNROLL
    for (int first = 0; first < kWidth; first += kSliceColumns) {
      Slice& slice = values.template columns<kSliceColumns>(first);
      if (!work_.has_keys()) {
        slice.clear();
      } else if (params_.images.channels != nullptr) {
        scale_by_channel(slice, first, scales, shares);
      } else {
        scale_by_head(slice, scales);
      }
      if (params_.out_dtype == ATTENTILE_DTYPE_BF16) {
        store_as<Bf16>(slice, first);
      } else if (params_.out_dtype == ATTENTILE_DTYPE_FP16) {
        store_as<Fp16>(slice, first);
      } else {
        store_as<Fp8>(slice, first);
      }
    }
  }

 private:
  // There are registers for the scales of only so many.
  static constexpr int kSliceColumns = lesser(kWidth, 128);
  using Slice = tile::Accumulator<kSliceColumns>;

  ATTENTILE_DEVICE bool is_used(int row) const { return rows_[row].token < work_.tokens.end; }

  template <class Element>
  ATTENTILE_DEVICE Element* place_in(const attentile_output& tensor, int row) const {
    return static_cast<Element*>(tensor.data) +
           offset_of(tensor.strides, work_.sequence.q_slab, rows_[row].token, rows_[row].head);
  }

  // Gives the factor that normalises the row.
  ATTENTILE_DEVICE float store_lse(int row, RowWeights weights) const {
    const RowResult result = finish_row<tile::FastMath>(weights.reference, weights.sum,
                                                        params_.score.sink(rows_[row].head));
    if (params_.lse.data != nullptr) {
      ptx::store_if(is_used(row) && tile::lane_in_quad() == 0, place_in<float>(params_.lse, row),
                    result.lse);
    }
    return result.output_scale;
  }

  // `shares` are the keys' part of the softmax, which a sink lowers. Rounding can carry a result
  // past the largest of V, and so past that of its type.
  ATTENTILE_DEVICE void scale_by_channel(Slice& values, int first,
                                         const float (&scales)[kThreadRows],
                                         const float (&shares)[kThreadRows]) const {
    const ChannelScales channels = params_.images.channels_of(work_.sequence.batch, work_.k_head);
    const float largest = params_.out_dtype == ATTENTILE_DTYPE_FP16 ? 0x1.FFCp15F : 0x1.FEp127F;
    const auto own = [&](const float* in_slot_order) {
      return reinterpret_cast<const tile::FourSlots*>(in_slot_order + first) + tile::lane_in_quad();
    };
    const tile::FourSlots* const steps = own(channels.v_steps);
    const tile::FourSlots* const centres = own(channels.v_centres);
    ATTENTILE_UNROLL
    for (int slot = 0; slot < Slice::kSlots; slot += 4) {
      const tile::FourSlots step = steps[slot];
      const tile::FourSlots centre = centres[slot];
      values.template columns<16>(4 * slot).for_each([&](float& value, int row, int i) {
        value = ptx::fma(value * scales[row], step.at[i], centre.at[i] * shares[row]);
        value = clamped(value, -largest, largest);
      });
    }
  }

  ATTENTILE_DEVICE void scale_by_head(Slice& values, const float (&scales)[kThreadRows]) const {
    const float v_scale = cache_scale(params_.v_scale, work_.sequence.batch, work_.k_head);
    const float out_scale = cache_scale(params_.out_scale, work_.sequence.batch, work_.k_head);
    const float factor =
        out_scale == 0 ? 0.0F : clamped(v_scale * ptx::reciprocal(out_scale), -FLT_MAX, FLT_MAX);
    values.for_each([&](float& value, int row, int) { value = value * scales[row] * factor; });
  }

  template <class Element>
  ATTENTILE_DEVICE void store_as(Slice& values, int first) const {
    ATTENTILE_UNROLL
    for (int row = 0; row < kThreadRows; ++row) {
      tile::store_row(place_in<Element>(params_.out, row) + first,
                      is_used(row) ? params_.value_dim - first : 0, values, row, 1.0F);
    }
  }

  const Fp8Params& params_;
  const ImageWork& work_;
  RowIndex rows_[kThreadRows];
};

}  // namespace attentile::gpu
