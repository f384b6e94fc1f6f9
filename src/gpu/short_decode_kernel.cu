// Decoding over few keys, where the decode kernel would spend longer on finding its work than on
// doing it. The grid is the schedule: each unit of 16 rows has one block or several. Those are a
// cluster, or else leave their sums to the merge kernel.
//
// Roles. None. The unit's warps take 32 keys each in turn, load them, and run their own softmax.
//
// Memory. One tile of K and of V for each warp, which its sums replace at the end.
//
// Barriers. The warps meet once to join their sums, and then the cluster's blocks do.
//
// Bound. Latency. So a warp finds its first keys while the previous kernel still runs, and checks
// that guess under their loads.
#include <cstdint>

#include "gpu/decode_results.h"
#include "gpu/decode_scores.h"
#include "gpu/line.h"
#include "gpu/short_decode.h"
#include "gpu/warp_outputs.h"
#include "ptx/async_copy.h"
#include "ptx/driver.h"
#include "ptx/remote.h"
#include "tile/gather.h"
#include "tile/load.h"
#include "tile/warp_product.h"

namespace attentile::gpu {
namespace {

template <class Element, int kWidth>
union WarpMemory {
  tile::SharedTile<Element, kShortWarpKeys, kWidth> tiles[2];  // K and V
  struct {
    WarpOutputs<kWidth> outputs;
    RowSums sums[kShortRows];
    RowSums block_sums[kShortRows];  // only the first warp's
  } results;
};

template <class Element, int kWidth>
class ShortDecoder {
 public:
  using Memory = WarpMemory<Element, kWidth>;
  static_assert(sizeof(Memory) == short_warp_bytes(kWidth));

  ATTENTILE_DEVICE explicit ShortDecoder(const ShortDecodeParams& params)
      : params_(params), warps_(&ptx::shared_storage<Memory>()) {}

  ATTENTILE_DEVICE void run() {
    start();
    softmax_.clear();
    output_.clear();
    for (bool is_first = true; has_keys(); is_first = false) attend(is_first);
    auto& own = warps_[warp_].results;
    set_out_sums<false>(params_, softmax_, output_, unit_.rows.size(), own.sums, own.outputs);
    ptx::sync_block();
    join_warps();
    if (params_.cluster_parts > 1) join_cluster();
  }

 private:
  ATTENTILE_DEVICE int parts() const { return params_.parts.value(); }
  ATTENTILE_DEVICE int part() const { return params_.parts.remainder(ptx::block_index()); }
  ATTENTILE_DEVICE int turn() const { return warp_ * parts() + part(); }
  ATTENTILE_DEVICE int round_keys() const { return parts() * params_.warps * kShortWarpKeys; }
  ATTENTILE_DEVICE bool has_keys() const { return ptx::any_lane(first_key_ < keys_.end); }
  ATTENTILE_DEVICE auto& own_tile(int index) const { return warps_[warp_].tiles[index]; }

  // Outside the pool if the lane has no key.
  ATTENTILE_DEVICE KeyPlace locate(int32_t first_key) const {
    const int32_t key = first_key + ptx::lane_index();
    return keys_.contains(key) ? params_.pages.locate(unit_.sequence.k_slab, key, Peek{})
                               : KeyPlace{-1, 0};
  }

  ATTENTILE_DEVICE const std::byte* row(const RowSource& source, KeyPlace place) const {
    return params_.pages.holds(place) ? source.row(place.slab, place.token, unit_.k_head) : nullptr;
  }

  ATTENTILE_DEVICE void prefetch(KeyPlace place) const {
    if (!params_.pages.holds(place)) return;
    ATTENTILE_UNROLL
    for (int byte = 0; byte < 2 * kWidth; byte += 128) {
      if (byte < params_.k.row_bytes) ptx::prefetch_to_l2(row(params_.k, place) + byte);
      if (byte < params_.v.row_bytes) ptx::prefetch_to_l2(row(params_.v, place) + byte);
    }
  }

  ATTENTILE_DEVICE void load(int index, const RowSource& source) const {
    if (!has_keys()) return;
    tile::gather_rows<kShortWarpKeys>(own_tile(index), 0, row(source, place_), source.row_bytes);
  }

  ATTENTILE_DEVICE tile::LoadedRow<kWidth> request_query(int row) const {
    const int index = ptx::lane_index() / 4 + 8 * row;
    const RowIndex at = params_.splitting.row(unit_, index);
    return {params_.q.row(unit_.sequence.q_slab, at.token, at.head),
            index < unit_.rows.size() ? params_.q.row_bytes / 2 : 0};
  }

  // A wrong guess reads only what some sound length and table would.
  ATTENTILE_DEVICE void start() {
    const Splitting& splitting = params_.splitting;
    const int32_t index = params_.parts.quotient(ptx::block_index());
    const int32_t batch = params_.units.quotient(index);
    ATTENTILE_NO_UNROLL
    for (bool guesses = true;; guesses = false) {
      uint32_t errors = 0;
      const Sequence guess = splitting.sequence(batch, errors, Peek{});
      unit_ = splitting.unit(guess, params_.units.remainder(index));
      keys_ = splitting.keys_of(unit_);
      common_keys_ = splitting.band.keys_of_all(guess, splitting.tokens(unit_));
      first_key_ = (keys_.begin / kShortWarpKeys + turn()) * kShortWarpKeys;
      place_ = locate(first_key_);
      if (guesses) {
        prefetch(place_);
        prefetch(locate(first_key_ + round_keys()));
        ptx::wait_for_previous_kernel();
        ptx::allow_next_kernel();
      }
      const KeyPlace place = locate(first_key_);
      tile::LoadedRow<kWidth> queries[] = {request_query(0), request_query(1)};
      load(0, params_.k);
      load(1, params_.v);
      errors = 0;
      const Sequence sequence = splitting.sequence(batch, errors);
      queries[0].place(queries_, 0);
      queries[1].place(queries_, 1);
      report(params_, errors);
      if (!guesses || !ptx::any_lane(sequence != guess || place.slab != place_.slab)) break;
      ptx::wait_for_copies();
      ptx::sync_warp();
    }
  }

  ATTENTILE_DEVICE void attend(bool is_first) {
    const Range keys{first_key_, first_key_ + kShortWarpKeys};
    const bool is_live = params_.pages.holds(place_);
    if (!is_live && keys_.contains(keys.begin + ptx::lane_index())) {
      report(params_, ATTENTILE_BAD_PAGE_TABLE);
    }
    const bool is_partial = ptx::any_lane(!is_live || !common_keys_.covers(keys));
    ShownKeys shown;
    if (is_partial) shown = ShownKeys(params_, unit_, 0, keys.begin, ptx::ballot(is_live));
    first_key_ += round_keys();
    place_ = locate(first_key_);

    ptx::wait_for_copies();
    ptx::sync_warp();
    tile::Accumulator<kShortWarpKeys> scores;
    scores.clear();
    tile::warp_a_bt<false>(scores, queries_, own_tile(0), 0);
    ptx::sync_warp();
    load(0, params_.k);
    if (is_partial) shown.hide_others(scores);
    softmax_.update(scores, params_.softmax_scale);
    if (!is_first && softmax_.owes_rescale()) softmax_.rescale(output_);
    softmax_.exponentiate(scores, params_.softmax_scale);
    tile::Operand<Element, kShortWarpKeys> weights;
    weights.round_from(scores);
    tile::warp_a_b<false>(output_, weights, own_tile(1), 0);
    ptx::sync_warp();
    load(1, params_.v);
  }

  // Calls visit(row, column) on every `stride`th group of four columns.
  template <class Visit>
  ATTENTILE_DEVICE void for_each_four(int first, int stride, Visit visit) const {
    ATTENTILE_NO_UNROLL
    for (int place = 4 * first; place < unit_.rows.size() * kWidth; place += 4 * stride) {
      if (place % kWidth < params_.results.value_dim) visit(place / kWidth, place % kWidth);
    }
  }

  ATTENTILE_DEVICE void write(int row, int column, const PartSums& sums) const {
    write_output<Element>(params_.results, unit_, params_.splitting.row(unit_, row), column, sums);
  }

  ATTENTILE_DEVICE void join_warps() const {
    const int threads = params_.warps * tile::kWarpThreads;
    for_each_four(ptx::thread_index(), threads, [&](int row, int column) {
      const PartSums all = join_some<kMostShortWarps>(params_.warps, [&](int warp) {
        auto& results = warps_[warp].results;
        return PartSums{results.sums[row], results.outputs.at(row, column)};
      });
      if (parts() == 1) return write(row, column, all);
      if (params_.part_rows > 0) {
        return leave_part(params_.results, ptx::block_index() * params_.part_rows + row, column,
                          all);
      }
      warps_->results.outputs.at(row, column) = all.values;
      if (column == 0) warps_->results.block_sums[row] = all.sums;
    });
  }

  ATTENTILE_DEVICE PartSums read_part(int rank, int row, int column) const {
    const auto read = [rank](const float& value) {
      return ptx::float_of(ptx::load_remote(reinterpret_cast<const uint32_t&>(value), rank));
    };
    const RowSums& sums = warps_->results.block_sums[row];
    const float* four = warps_->results.outputs.at(row, column).at;
    return {{read(sums.reference), read(sums.sum)},
            {{read(four[0]), read(four[1]), read(four[2]), read(four[3])}}};
  }

  ATTENTILE_DEVICE void join_cluster() const {
    ptx::share_with_cluster();
    const int first = turn() * tile::kWarpThreads + ptx::lane_index();
    for_each_four(first, parts() * params_.warps * tile::kWarpThreads, [&](int row, int column) {
      const auto read = [&](int rank) { return read_part(rank, row, column); };
      write(row, column, join_some<kReadsInFlight>(parts(), read));
    });
    ptx::share_with_cluster();  // no block ends while another still reads its sums
  }

  const ShortDecodeParams& params_;
  Memory* warps_;
  int warp_ = tile::warp_index();
  Unit unit_{};
  Range keys_{};         // seen by some row; no others are read
  Range common_keys_{};  // seen by every row
  int32_t first_key_ = 0;
  KeyPlace place_{};  // of the lane's key
  tile::OnlineSoftmax softmax_;
  tile::Operand<Element, kWidth> queries_;
  tile::Accumulator<kWidth> output_;
};

// The bound leaves registers for three blocks of four warps.
template <class Element, int kWidth>
ATTENTILE_KERNEL(12 * tile::kWarpThreads)
void attention_short_decode(const ATTENTILE_GRID_CONSTANT ShortDecodeParams params) {
  ShortDecoder<Element, kWidth>(params).run();
}

template <class Element>
Status launch_width(const ptx::Launch& launch, int width, const ShortDecodeParams& params) {
  return width == 64 ? ptx::launch<attention_short_decode<Element, 64>>(launch, params)
                     : ptx::launch<attention_short_decode<Element, 128>>(launch, params);
}

}  // namespace

Status launch_short_decode(ptx::Launch launch, attentile_dtype dtype, int width,
                           const ShortDecodeParams& params) {
  launch.threads = params.warps * tile::kWarpThreads;
  launch.cluster_blocks = params.cluster_parts;
  launch.shared_bytes = params.warps * short_warp_bytes(width);
  return dtype == ATTENTILE_DTYPE_BF16 ? launch_width<Bf16>(launch, width, params)
                                       : launch_width<Fp16>(launch, width, params);
}

}  // namespace attentile::gpu
