// One of the wide kernel's loader warps, which takes 32 rows of every tile.
#pragma once

#include <cstdint>

#include "gpu/decode_keys.h"
#include "gpu/decode_params.h"
#include "hopper/wide_shared.h"
#include "ptx/async_copy.h"
#include "ptx/thread.h"
#include "tile/gather.h"
#include "tile/pipeline.h"

namespace attentile::gpu::hopper {

template <class Config>
class WideLoader {
 public:
  using Shared = WideShared<Config>;

  ATTENTILE_DEVICE WideLoader(const DecodeParams& params, Shared& shared, int loader)
      : params_(params), shared_(shared), first_row_(kCount * loader) {}

  ATTENTILE_DEVICE void run() {
    bool is_first = true;
    shared_.ring.for_each([&](const DecodeWork& work) {
      if (!is_first) load_queries(work);
      is_first = false;
      at_.advance();
      for (int32_t block = work.blocks.begin; ptx::any_lane(block < work.blocks.end); ++block) {
        const int32_t first_key = block * Config::kKeys + first_row_;
        LaneKey key(params_, work, first_key);
        const LoadedKeys loaded = key.admit(params_, work, first_key);
        ATTENTILE_NO_UNROLL
        for (int tile = 0; tile < (params_.values_are_keys ? 1 : 2); ++tile, at_.advance()) {
          if (!Config::kFp8 && goes_by_tma(params_, loaded)) {
            load_runs(key, loaded, work.k_head, tile == 1);
          } else {
            gather_keys(key, loaded, work.k_head, tile == 1);
          }
        }
      }
    });
  }

  // Other warps do this, since they are still idle, and the first keys had better start at once.
  ATTENTILE_DEVICE void load_first_queries() {
    shared_.ring.pipeline.wait_full({});
    if (ptx::any_lane(shared_.ring.works[0].exists())) load_queries(shared_.ring.works[0]);
  }

 private:
  static constexpr int kCount = tile::kWarpThreads;

  ATTENTILE_DEVICE ptx::Mbarrier& take_half(int half) {
    shared_.pipeline.wait_empty(at_.half(half));
    return shared_.pipeline.full(at_.half(half));
  }

  ATTENTILE_DEVICE ptx::Mbarrier& take_half(int half, LoadedKeys loaded) {
    ptx::Mbarrier& full = take_half(half);
    if (half == 0) shared_.keys[at_.extra()][first_row_ / kCount] = loaded;
    return full;
  }

  // Lane r's row_of(source) gives row r of kRows from `first_row`, or null. With kSpread 2 the rows
  // are E4M3, which the scorer widens.
  template <int kRows, int kSpread, class RowOf>
  ATTENTILE_DEVICE void gather_half(int half, int first_row, const RowSource& main,
                                    const RowSource* extra, RowOf row_of) {
    constexpr int kHalfBytes = 2 * Config::kHalf / kSpread;
    const auto* row = static_cast<const std::byte*>(row_of(main));
    tile::gather_rows<kRows, kSpread>(shared_.half(at_, half), first_row,
                                      row != nullptr ? row + half * kHalfBytes : row,
                                      main.row_bytes - half * kHalfBytes);
    if (half == 0 && extra != nullptr) {
      tile::gather_rows<kRows, kSpread>(shared_.extras[at_.extra()], first_row, row_of(*extra),
                                        extra->row_bytes);
    }
  }

  // Leaves out the rows of scorer warps that have none.
  ATTENTILE_DEVICE void load_queries(const DecodeWork& work) {
    ATTENTILE_NO_UNROLL
    for (int half = 0; half < 2; ++half) {
      ptx::Mbarrier& full = take_half(half);
      ATTENTILE_NO_UNROLL
      for (int first = first_row_ / 2; ptx::any_lane(first < work.rows.size()); first += kCount) {
        gather_half<16, 1>(half, first, params_.q, &params_.q_extra, [&](const RowSource& source) {
          const int index = first + ptx::lane_index();
          const RowIndex at = params_.splitting.row(work, index);
          return index < work.rows.size() ? source.row(work.sequence.q_slab, at.token, at.head)
                                          : nullptr;
        });
      }
      hand_over_copies(full);
    }
  }

  ATTENTILE_DEVICE void gather_keys(const LaneKey& key, LoadedKeys loaded, int32_t k_head,
                                    bool takes_values) {
    ATTENTILE_NO_UNROLL
    for (int half = 0; half < 2; ++half) {
      ptx::Mbarrier& full = take_half(half, loaded);
      gather_half<kCount, Config::kFp8 ? 2 : 1>(
          half, first_row_, takes_values ? params_.v : params_.k,
          takes_values ? nullptr : &params_.k_extra,
          [&](const RowSource& source) { return key.row(source, k_head); });
      hand_over_copies(full);
    }
  }

  ATTENTILE_DEVICE void load_runs(const LaneKey& key, LoadedKeys loaded, int32_t k_head,
                                  bool takes_values) {
    constexpr uint32_t kHalfBytes = sizeof(typename Shared::Half) / Config::kLoaders;
    constexpr uint32_t kExtraBytes = sizeof(typename Shared::Extra) / Config::kLoaders;
    const ptx::TensorMap& map = takes_values ? params_.second_map : params_.k_map;
    const ptx::TensorMap& extra_map = params_.values_are_keys ? params_.second_map : params_.k_map;
    ATTENTILE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const bool has_extra = half == 0 && !takes_values;
      key.load_runs(
          params_, kHalfBytes + (has_extra ? kExtraBytes : 0),
          [&]() -> ptx::Mbarrier& { return take_half(half, loaded); },
          [&](int row, KeyPlace place, ptx::Mbarrier& full) {
            const auto load = [&](auto& target, const ptx::TensorMap& source, int column) {
              load_run(params_, target, first_row_ + row, source, column, place, k_head, full);
            };
            load(shared_.half(at_, half), map, half * Config::kHalf);
            if (has_extra) load(shared_.extras[at_.extra()], extra_map, params_.extra_column);
          });
    }
  }

  const DecodeParams& params_;
  Shared& shared_;
  int first_row_;
  WideCursor at_;
};

}  // namespace attentile::gpu::hopper
