// How a sparse kernel's scoring warpgroup fetches a work's queries. Heads that it lacks are zeros.
#pragma once

#include <cstdint>

#include "gpu/sparse_params.h"
#include "hopper/sparse_ring.h"
#include "ptx/gather.h"
#include "ptx/streaming.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/shared.h"
#include "tile/store.h"

namespace attentile::gpu::hopper {

template <class Params>
class SparseQueries {
 public:
  ATTENTILE_DEVICE SparseQueries(const Params& params, int32_t work)
      : params_(params), work_(params.work(work)) {}

  ATTENTILE_DEVICE const SparseWork& work() const { return work_; }

  template <int kRows>
  ATTENTILE_DEVICE void prefetch() const {
    constexpr int kWarpRows = kRows / kWarpgroupWarps;
    const int row = thread() / tile::kWarpThreads * kWarpRows + ptx::lane_index();
    const int channels = kLatentChannels + (has_rope(params_) ? kRopeChannels : 0);
    ptx::prefetch_streaming_if(ptx::lane_index() < kWarpRows && has(row), address(row, 0),
                               2 * channels);
  }

  // Starts copies, for which ptx::wait_for_copies waits.
  template <class Element, int kRows, int kColumns>
  ATTENTILE_DEVICE void request(tile::SharedTile<Element, kRows, kColumns>& target,
                                int first_channel) const {
    ATTENTILE_NO_UNROLL
    for (int row = thread() / 8; row < kRows; row += tile::kWarpgroupThreads / 8) {
      const uintptr_t source = address(row, first_channel + thread() % 8 * 8);
      tile::Chunk* const first = target.chunk(row, thread() % 8);
      ATTENTILE_UNROLL
      for (int panel = 0; panel < target.kPanels; ++panel) {
        ptx::copy_async(first + panel * kRows * 8, source + panel * tile::kPanelRowBytes, has(row));
      }
    }
  }

  // The same by TMA, which can tell L2 not to keep them in place of keys. One thread calls this.
  template <class Tile>
  ATTENTILE_DEVICE void stream(Tile& target, ptx::Mbarrier& landed) const {
    target.load(params_.q_map, work_.heads.begin, work_.token.token, work_.token.batch, landed,
                ptx::Eviction::kFirst);
  }

  // Starts loads of 16 bytes a lane, which arrange() then deals out within each quad.
  template <class Element, int kColumns>
  ATTENTILE_DEVICE void request(tile::Operand<Element, kColumns>& target, int first_channel) const {
    if constexpr (Params::kSegments) {
      const int own = thread();
      ATTENTILE_UNROLL
      for (int side = 0; side < tile::kThreadRows; ++side) {
        const int row = own / 32 * 16 + own % 32 / 4 + 8 * side;
        const uintptr_t source = address(row, first_channel + own % 4 * 8);
        ATTENTILE_UNROLL
        for (int step = side; step < target.kSteps; step += 2) {
          ptx::load_streaming_if(has(row), target.words[step], source + step / 2 * 64);
        }
      }
    } else {
      ATTENTILE_UNROLL
      for (int step = 0; step < target.kSteps; ++step) {
        const int row = tile::thread_row(step % 2);
        const uintptr_t source = address(row, first_channel + 8 * tile::lane_in_quad());
        ptx::load_streaming_if(has(row), target.words[step], source + step / 2 * 64);
      }
    }
  }

  template <class Element, int kColumns>
  ATTENTILE_DEVICE static void arrange(tile::Operand<Element, kColumns>& operand) {
    ATTENTILE_UNROLL
    for (int step = 0; step < operand.kSteps; step += 2) {
      tile::Chunk rows[tile::kThreadRows];
      ATTENTILE_UNROLL
      for (int i = 0; i < 8; ++i) rows[i / 4].words[i % 4] = operand.words[step + i / 4][i % 4];
      tile::transpose_quad(rows[0]);
      tile::transpose_quad(rows[1]);
      ATTENTILE_UNROLL
      for (int i = 0; i < 8; ++i) {
        operand.words[step + i / 4][i % 4] = rows[i % 2].words[i / 2];
        ptx::pin(operand.words[step + i / 4][i % 4]);
      }
    }
  }

 private:
  ATTENTILE_DEVICE static int thread() {
    // What derives from the thread's index would be kept in registers, which are all taken.
    if constexpr (Params::kSegments) {
      return tile::warp_index() % kWarpgroupWarps * tile::kWarpThreads + ptx::lane_index();
    }
    return ptx::thread_index() % tile::kWarpgroupThreads / tile::kWarpThreads * tile::kWarpThreads +
           ptx::lane_index();
  }
  ATTENTILE_DEVICE bool has(int row) const {
    if constexpr (Params::kSegments) return params_.row(work_, row).exists;
    return row < work_.heads.size();
  }

  ATTENTILE_DEVICE uintptr_t address(int row, int channel) const {
    if constexpr (Params::kSegments) {
      const TileRow own = params_.row(work_, row);
      const int64_t offset =
          offset_of(params_.q.strides, own.token.batch, own.token.token, own.head);
      return reinterpret_cast<uintptr_t>(params_.q.data) + 2 * (offset + channel);
    }
    const uint16_t* first = work_.token.in<uint16_t>(params_.q, work_.heads.begin);
    return reinterpret_cast<uintptr_t>(first) + 2 * (row * params_.q.strides.head + channel);
  }

  const Params& params_;
  SparseWork work_;
};

}  // namespace attentile::gpu::hopper
