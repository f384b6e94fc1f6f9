// What the host tells NSA's kernels.
#pragma once

#include <cstdint>

#include "core/nsa.h"
#include "core/schedule.h"
#include "core/score.h"
#include "core/side_index.h"
#include "core/status.h"
#include "gpu/kernels.h"
#include "gpu/prepare.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

// Each kernel is built for these widths of Q and K, with V as wide but at most 128.
inline constexpr int kNsaWidths[] = {64, 128, 192};

template <class ElementType, int kWidth, bool kOnHopper>
struct NsaShape {
  static constexpr bool kHopper = kOnHopper;
  using Element = ElementType;
  static constexpr int kHeadDim = kWidth;
  static constexpr int kValueDim = lesser(kWidth, 128);
};

struct NsaVariant {
  attentile_dtype dtype;
  int width;

  // Calls launch(NsaShape).
  template <bool kHopper, class Launch>
  Status dispatch(Launch launch) const {
    const auto typed = [&]<class Element>(Element) {
      if (width == kNsaWidths[0]) return launch(NsaShape<Element, kNsaWidths[0], kHopper>{});
      if (width == kNsaWidths[1]) return launch(NsaShape<Element, kNsaWidths[1], kHopper>{});
      return launch(NsaShape<Element, kNsaWidths[2], kHopper>{});
    };
    return dtype == ATTENTILE_DTYPE_BF16 ? typed(Bf16{}) : typed(Fp16{});
  }
};

inline constexpr int kWeighedEntries = 256;  // by one block

// One round of tiles of tokens.
struct SelectParams {
  Sequences sequences;
  TileSlots tiles;
  BlockRanking ranking;
  RowInput q;
  RowInput k;
  attentile_output lse;
  SelectOutputs outputs;
  uint32_t* error_flag;
  float* weights;  // by key head, tile of the round, token and entry
  int32_t row_floats;
  int32_t k_heads;
  int32_t group;
  int32_t first_tile;
  int32_t round_tiles;
  float scale;

  ATTENTILE_HOST_DEVICE float* weights_of(int32_t k_head, int32_t tile, int32_t token) const {
    return weights +
           ((int64_t{k_head} * round_tiles + tile) * tiles.tile_tokens() + token) * row_floats;
  }
};

// Each takes `launch.blocks` as the multiprocessors. The first also reports bad lengths.
Status launch_list_clearing(ptx::Launch launch, const SelectParams& params);
Status launch_select_round(ptx::Launch launch, const Kernels& kernels, NsaVariant variant,
                           const SelectParams& params);

// Blocks of over 64 keys are taken in two spans.
class BlockSpans {
 public:
  static constexpr int kMostKeys = 64;

  BlockSpans() = default;
  explicit BlockSpans(int32_t block_size)
      : count_(ceil_div(block_size, kMostKeys)), keys_(round_up(block_size / count_, 16)) {}

  ATTENTILE_HOST_DEVICE int32_t count() const { return count_; }
  ATTENTILE_HOST_DEVICE int32_t keys() const { return keys_; }

  ATTENTILE_HOST_DEVICE Range span(Range block, int32_t index) const {
    return block.intersect({block.begin + index * keys_, block.begin + (index + 1) * keys_});
  }

 private:
  int32_t count_ = 1;
  int32_t keys_ = kMostKeys;
};

// A row without weights has {+inf, 0, 0}.
struct alignas(16) SelectionStatistics {
  float lse;
  float delta;
  int32_t keys_end;
};

// What both passes read.
struct SelectionInputs {
  RowInput q;
  RowInput k;
  RowInput v;
  BlockLists lists;
  BlockSpans spans;
  // Only in the backward pass.
  RowInput d_out;  // after the gate
  SelectionStatistics* statistics;
  Strides statistics_strides;

  ATTENTILE_HOST_DEVICE SelectionStatistics& statistics_of(int32_t slab, int32_t token,
                                                           int32_t head) const {
    return statistics[offset_of(statistics_strides, slab, token, head)];
  }
};

// The kernels whose rows are queries have this many warps of 16.
constexpr int selection_warps(int width, bool makes_d_q) {
  return makes_d_q && width > 128 ? 7 : 11;
}

struct SelectionParams : SelectionInputs {
  ptx::TensorMap k_map;  // only on Hopper, without pages
  ptx::TensorMap v_map;
  Schedule schedule;
  PageTable pages;
  SoftmaxScale scale;
  attentile_output out;  // or d_q
  attentile_output lse;
  attentile_nsa_selection_tensors nsa;
  uint32_t* error_flag;
};

// The tokens that list one block of one key head, in ascending order.
struct alignas(16) Readers {
  uint32_t first;
  uint32_t count;
  uint32_t pieces;  // if over 1, each has a place for its sums, from `first_piece`
  uint32_t first_piece;
};

struct KeyGradientParams : SelectionInputs {
  Sequences sequences;
  SideRows tokens;
  TileSlots blocks;
  Divisor k_heads;
  Divisor group;
  int32_t token_count;
  int32_t block_count;  // of one key head
  float scale;

  attentile_input given_d_out;
  attentile_output gated_d_out;
  attentile_input d_lse;
  attentile_output lse;
  attentile_output d_k;
  attentile_output d_v;
  attentile_nsa_selection_tensors nsa;
  attentile_nsa_selection_gradients nsa_gradients;

  uint32_t* marks;  // for each key head and block, a bit for each token of its sequence
  int32_t mark_words;
  uint32_t* claimed;  // places among `reader_tokens`, and pieces
  Readers* readers;   // by key head and block
  int32_t* reader_tokens;
  uint32_t piece_readers;
  int32_t most_pieces;
  int32_t* piece_owners;  // among `readers`
  float* piece_sums;      // for each span, 64 rows of d_k and d_v side by side

  ATTENTILE_HOST_DEVICE int32_t list_count() const { return k_heads.value() * block_count; }

  ATTENTILE_HOST_DEVICE float* sums_of(uint32_t piece, int32_t span, int32_t key) const {
    return piece_sums + ((int64_t{piece} * spans.count() + span) * BlockSpans::kMostKeys + key) *
                            (k.columns + v.columns);
  }
};

// In this order. Each takes `launch.blocks` as the multiprocessors.
Status launch_selection_statistics(ptx::Launch launch, attentile_dtype dtype,
                                   const KeyGradientParams& params);
Status launch_key_gradients(ptx::Launch launch, const Kernels& kernels, NsaVariant variant,
                            const KeyGradientParams& params);

}  // namespace attentile::gpu
