// The end of the short decode kernel: it joins a block's warps, and then a cluster's blocks.
#pragma once

#include "gpu/decode_results.h"
#include "gpu/short_decode.h"
#include "gpu/warp_outputs.h"
#include "ptx/mbarrier.h"
#include "ptx/remote.h"
#include "ptx/thread.h"
#include "tile/shared.h"

namespace attentile::gpu {

template <class Element, int kWidth>
union ShortWarpMemory {
  tile::SharedTile<Element, kShortWarpKeys, kWidth> tiles[2];  // K and V
  struct {
    WarpOutputs<kWidth> outputs;
    RowSums sums[kShortRows];
  } results;
};

template <class Element, int kWidth>
class ShortJoin {
 public:
  using Memory = ShortWarpMemory<Element, kWidth>;

  ATTENTILE_DEVICE ShortJoin(const ShortDecodeParams& params, const Unit& unit, Memory* warps)
      : params_(params), unit_(unit), warps_(warps) {}

  // All of the cluster's threads call this before run().
  ATTENTILE_DEVICE void prepare() const {
    if (params_.cluster_parts == 1) return;
    if (tile::warp_index() == 0 && ptx::elect_one()) {
      ptx::mbarrier_init(inbox().landed, 1);
      ptx::fence_mbarrier_init();
      const int part_bytes = 4 * params_.results.value_dim + kStoreBytes;
      ptx::mbarrier_arrive_expecting(inbox().landed, own_rows() * parts() * part_bytes);
    }
    ptx::share_with_cluster();
  }

  // Each warp has set out its results.
  ATTENTILE_DEVICE void run() const {
    ptx::sync_block();
    join_warps();
    if (params_.cluster_parts > 1) join_cluster();
  }

 private:
  static constexpr int kStoreBytes = sizeof(FourColumns);

  // A cluster's blocks take the unit's rows in turn, and each is sent all parts of its own.
  struct Inbox {
    struct {
      FourColumns fours[kWidth / 4];
      RowSums sums;
    } parts[kShortRows + kReadsInFlight - 1];
    ptx::Mbarrier landed;
  };
  static_assert(sizeof(Memory) == short_warp_bytes(kWidth) &&
                sizeof(Inbox) <= short_inbox_bytes(kWidth));

  // A thread's groups of four columns.
  struct Columns {
    int first;
    int stride;
    int end;

    template <class Visit>
    ATTENTILE_DEVICE void for_each(Visit visit) const {
      ATTENTILE_NO_UNROLL
      for (int column = first; column < end; column += stride) visit(column);
    }
  };

  ATTENTILE_DEVICE int parts() const { return params_.parts.value(); }
  ATTENTILE_DEVICE int part() const { return params_.parts.remainder(ptx::block_index()); }
  ATTENTILE_DEVICE Inbox& inbox() const { return reinterpret_cast<Inbox&>(warps_[params_.warps]); }
  ATTENTILE_DEVICE int own_rows() const {
    return params_.parts.quotient(unit_.rows.size() + parts() - 1 - part());
  }

  // Calls visit(row, columns). As many threads share a row as leaves each of them only one.
  template <class Visit>
  ATTENTILE_DEVICE void for_each_row(int rows, Visit visit) const {
    constexpr int kFourBits = kWidth == 64 ? 4 : 5;
    const int threads = params_.warps * tile::kWarpThreads;
    const int fours = rows << kFourBits;
    const int bits = kFourBits - (fours > threads ? 1 : 0) - (fours > 2 * threads ? 1 : 0);
    if (const int row = ptx::thread_index() >> bits; row < rows) {
      visit(row, Columns{4 * (ptx::thread_index() & ((1 << bits) - 1)), 4 << bits,
                         params_.results.value_dim});
    }
  }

  ATTENTILE_DEVICE void join_warps() const {
    for_each_row(unit_.rows.size(), [&](int row, Columns columns) {
      const auto join = join_row<kMostShortWarps>(
          params_.warps, [&](int warp) { return warps_[warp].results.sums[row]; },
          [&](int warp, int column) { return warps_[warp].results.outputs.at(row, column); });
      if (parts() == 1) return write(row, columns, join);
      if (params_.cluster_parts > 1) return send(row, columns, join);
      columns.for_each([&](int column) {
        leave_part(params_.results, ptx::block_index() * params_.part_rows + row, column,
                   {join.sums(), join.values(column)});
      });
    });
  }

  template <class Join>
  ATTENTILE_DEVICE void send(int row, Columns columns, const Join& join) const {
    const int owner = params_.parts.remainder(row);
    auto& target = inbox().parts[row - owner + part()];
    const auto store = [&](void* place, const FourColumns& four) {
      ptx::store_to_remote(place, four.at, inbox().landed, owner);
    };
    if (columns.first == 0) store(&target.sums, {{join.sums().reference, join.sums().sum}});
    columns.for_each([&](int column) { store(&target.fours[column / 4], join.values(column)); });
  }

  ATTENTILE_DEVICE void join_cluster() const {
    ptx::mbarrier_wait(inbox().landed, 0);
    for_each_row(own_rows(), [&](int own, Columns columns) {
      const auto* const received = &inbox().parts[own * parts()];
      write(own * parts() + part(), columns,
            join_row<kReadsInFlight>(
                parts(), [&](int from) { return received[from].sums; },
                [&](int from, int column) { return received[from].fours[column / 4]; }));
    });
  }

  template <class Join>
  ATTENTILE_DEVICE void write(int row, Columns columns, const Join& join) const {
    const RowIndex at = params_.splitting.row(unit_, row);
    const float scale =
        finish_output_row(params_.results, unit_, at, join.sums(), columns.first == 0);
    auto* const target = output_row<Element>(params_.results, unit_, at);
    columns.for_each([&](int column) { store_four(target + column, join.values(column), scale); });
  }

  const ShortDecodeParams& params_;
  const Unit& unit_;
  Memory* warps_;
};

}  // namespace attentile::gpu
