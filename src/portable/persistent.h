// What the portable kernels that follow a Schedule share. Their blocks have no roles: all warps
// load and multiply, and a few blocks on a multiprocessor hide each other's waits.
#pragma once

#include <cstdint>

#include "core/schedule.h"
#include "gpu/mask_tiles.h"
#include "gpu/prepare.h"
#include "gpu/shape_types.h"
#include "gpu/work_queue.h"
#include "portable/products.h"
#include "ptx/async_copy.h"
#include "ptx/thread.h"
#include "tile/gather.h"

namespace attentile::gpu::portable {

// `Row::kShape.tile` is a TileShape.
template <class Row>
struct TileConfig {
  using Element = ElementOf<Row::kShape.tile.dtype>;
  static constexpr int kHeadDim = Row::kShape.tile.head_dim;
  static constexpr int kValueDim = Row::kShape.tile.value_dim;
  static constexpr int kRows = Row::kShape.tile.rows;
  static constexpr int kColumns = Row::kShape.tile.columns;
  static constexpr bool kGeneral = Row::kShape.tile.general;
  static constexpr bool kCustom = Row::kShape.tile.custom;
  static constexpr bool kMayBeCustom = kCustom || kGeneral;
};

// The whole block calls visit() on each of its works, which is then in `posted`.
template <bool kMayPair, class Visit>
ATTENTILE_DEVICE void for_each_work(const Schedule& schedule, const MaskTiles& mask_tiles,
                                    int32_t columns, Work& posted, Visit visit) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (WorkQueue<kMayPair> queue(schedule);;) {
    if (tile::warp_index() == 0) {
      Work work = queue.current(columns);
      if (mask_tiles.cells != nullptr) work = mask_tiles.assign(work, schedule.tiling, columns);
      if (ptx::lane_index() == 0) posted = work;
    }
    ptx::sync_block();
    if (!ptx::any_lane(posted.exists())) return;
    visit();
    if (tile::warp_index() == 0) queue.claim_next();
    ptx::sync_block();
  }
}

// The whole block starts to copy a head's consecutive tokens. Those below 0 are zeros.
template <int kThreads, class Element, int kRows, int kColumns>
ATTENTILE_DEVICE void copy_tokens(tile::SharedTile<Element, kRows, kColumns>& target,
                                  const RowInput& source, int32_t slab, int32_t first_token,
                                  int32_t head) {
  constexpr int kPassRows = kThreads / 8;
  static_assert(kRows % kPassRows == 0);
  const int row = ptx::thread_index() / 8;
  const int chunk = ptx::thread_index() % 8;
  const Strides& strides = source.tensor.strides;
  const auto copy = [&](auto exists) {
    uintptr_t address = reinterpret_cast<uintptr_t>(source.tensor.data) + 16 * chunk +
                        sizeof(Element) * offset_of(strides, slab, first_token + row, head);
    ATTENTILE_UNROLL
    for (int pass = 0; pass < kRows; pass += kPassRows) {
      ATTENTILE_UNROLL
      for (int panel = 0; panel < target.kPanels; ++panel) {
        ptx::copy_async(target.chunk(row, chunk) + 8 * (panel * kRows + pass),
                        address + panel * tile::kPanelRowBytes, exists(pass, panel));
      }
      address += sizeof(Element) * kPassRows * strides.token;
    }
  };
  if (first_token >= 0 && source.columns == kColumns) {
    copy([](int, int) { return true; });
  } else {
    copy([&](int pass, int panel) {
      return first_token + row + pass >= 0 && 64 * panel + 8 * chunk < source.columns;
    });
  }
}

// A row of a work's tile, by its place there.
class WorkRow {
 public:
  ATTENTILE_DEVICE WorkRow(const Work& work, const RowTiling& tiling, int index) : work_(work) {
    const RowIndex in_tile = tiling.row(index);
    at_ = {work.tokens.begin + in_tile.token, work.head + in_tile.head};
  }

  ATTENTILE_DEVICE int32_t token() const { return at_.token; }
  ATTENTILE_DEVICE bool is_used() const { return Range{0, work_.tokens.end}.contains(at_.token); }

  // An unused row stands in for the nearest token in use, so that it reads only valid memory.
  ATTENTILE_DEVICE RowIndex readable() const {
    return {clamped(at_.token, 0, work_.tokens.end - 1), at_.head};
  }

  template <class Value, class Tensor>
  ATTENTILE_DEVICE Value* in(const Tensor& tensor) const {
    return static_cast<Value*>(tensor.data) +
           offset_of(tensor.strides, work_.sequence.q_slab, readable().token, at_.head);
  }

 private:
  const Work& work_;
  RowIndex at_;
};

}  // namespace attentile::gpu::portable
