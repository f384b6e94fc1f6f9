// Writes one block's image of V, which transposes it. A thread turns 16 keys by 4 channels, and
// neighbouring lanes fill the two halves of a panel's row.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/fp8.h"
#include "gpu/fp8_images.h"
#include "gpu/fp8_quantise.h"
#include "gpu/fp8_rounding.h"
#include "gpu/fp8_tiles.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/bytes.h"
#include "tile/fp8.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace attentile::gpu {

template <class Element, int kWidth>
class ValueImageWriter {
 public:
  // The work's sequence is transposed. `rows` and `terms` are those of the tile's keys.
  ATTENTILE_DEVICE ValueImageWriter(const QuantiseParams& params, const Work& work, ImageTile tile,
                                    const StagedRow<Element, kWidth>* rows, const float* terms)
      : params_(params), work_(work), tile_(tile), rows_(rows), terms_(terms) {}

  ATTENTILE_DEVICE void write(uint32_t thread) const {
    const ImageShape& shape = params_.images.shape;
    std::byte* const image = params_.images.values + tile_.slot * shape.value_stride();
    const auto chunk_at = [&](int row, int key) -> tile::Chunk& {
      return *reinterpret_cast<tile::Chunk*>(image +
                                             tile::place_in_tile(kWidth + kRowsOfOnes, row, key));
    };
    constexpr int kPanelThreads = kWidth / 2;
    const int channel = thread % kPanelThreads / 2 * 4;
    const int first = thread / kPanelThreads * 32 + thread % 2 * 16;
    ATTENTILE_NO_UNROLL
    for (int key = first; key < shape.keys; key += kQuantiseThreads / kPanelThreads * 32) {
      uint32_t by_key[16];
      read(key, channel, by_key);
      ATTENTILE_UNROLL
      for (int i = 0; i < 4; ++i) chunk_at(channel + i, key) = channel_of(by_key, i);
      if (!kIsFp8 && shape.repairs) write_wide(image + shape.value_bytes(), key, channel, by_key);
    }
    if (const int key = thread / kRowsOfOnes * 16; key < shape.keys) {
      const uint32_t ones = ptx::pack_fp8(1, 1, 1, 1);
      chunk_at(kWidth + thread % kRowsOfOnes, key) = tile::Chunk{{ones, ones, ones, ones}};
    }
  }

 private:
  static constexpr bool kIsFp8 = std::is_same_v<Element, Fp8>;

  ATTENTILE_DEVICE void read(int first_key, int channel, uint32_t (&by_key)[16]) const {
    const auto is_live = [&](int key) { return terms_[first_key + key] != -kInfinity; };
    const auto staged = [&](int key) { return rows_[first_key + key].template read<4>(channel); };
    if constexpr (kIsFp8) {
      ATTENTILE_UNROLL
      for (int key = 0; key < 16; ++key) by_key[key] = staged(key).at[0];
    } else {
      const ChannelScales scales = params_.images.channels_of(work_.sequence.batch, work_.k_head);
      float centres[4];
      Divider dividers[4];
      ATTENTILE_UNROLL
      for (int i = 0; i < 4; ++i) {
        centres[i] = (scales.v_centres + tile::slot_order(channel))[tile::slot_order(i)];
        dividers[i] = Divider((scales.v_steps + tile::slot_order(channel))[tile::slot_order(i)]);
      }
      ATTENTILE_UNROLL
      for (int key = 0; key < 16; ++key) {
        const Packed<Element, 4> four = staged(key);
        const auto at = [&](int i) { return dividers[i].quotient(four[i] - centres[i]); };
        by_key[key] = ptx::pack_fp8(at(0), at(1), at(2), at(3)) & (is_live(key) ? ~0U : 0);
      }
    }
  }

  // One byte of each key's word, in slot_order().
  ATTENTILE_DEVICE static tile::Chunk channel_of(const uint32_t (&by_key)[16], int byte) {
    const auto pair = [&](int key) {
      return ptx::permute_bytes(by_key[key], by_key[key + 1], byte < 2 ? 0x5140 : 0x7362);
    };
    tile::Chunk chunk;
    ATTENTILE_UNROLL
    for (int lane = 0; lane < 4; ++lane) {
      chunk.words[lane] =
          ptx::permute_bytes(pair(2 * lane), pair(8 + 2 * lane), byte % 2 == 0 ? 0x5410 : 0x7632);
    }
    return chunk;
  }

  // In the order of a SharedTile, whose alignment the workspace lacks.
  ATTENTILE_DEVICE static void write_wide(std::byte* image, int first_key, int channel,
                                          const uint32_t (&by_key)[16]) {
    auto* const panel = reinterpret_cast<tile::Chunk(*)[8]>(image) +
                        channel / tile::kPanelColumns * kRepairedKeys + first_key;
    ATTENTILE_UNROLL
    for (int key = 0; key < 16; ++key) {
      uint32_t* words = &panel[key][(channel / 8 ^ key) % 8].words[channel % 8 / 2];
      tile::widen<Bf16, tile::Pairing::kAdjacent>(by_key[key], words[0], words[1]);
    }
  }

  const QuantiseParams& params_;
  const Work& work_;
  ImageTile tile_;
  const StagedRow<Element, kWidth>* rows_;
  const float* terms_;
};

}  // namespace attentile::gpu
