// Decoding over few keys, where the decode kernel would spend longer on finding its work than on
// doing it. The grid is the schedule: each unit of 16 rows has one block or several. Those are a
// cluster, or else leave their sums to the merge kernel.
//
// Roles. None. The unit's warps take 32 keys each in turn, load them, and run their own softmax.
//
// Memory. One tile of K and of V for each warp, which its sums replace at the end.
//
// Barriers. The warps meet once to join their sums (short_decode_join.h). A cluster's blocks then
// send each other those, and each waits only for what it is sent.
//
// Bound. Latency. So a warp finds its first keys' addresses while the previous kernel still runs,
// and checks that guess under their loads.
#include <cstdint>

#include "gpu/decode_scores.h"
#include "gpu/guess.h"
#include "gpu/short_decode.h"
#include "gpu/short_decode_join.h"
#include "gpu/warp_outputs.h"
#include "ptx/async_copy.h"
#include "ptx/driver.h"
#include "tile/gather.h"
#include "tile/load.h"
#include "tile/warp_product.h"

namespace attentile::gpu {
namespace {

template <class Element, int kWidth>
class ShortDecoder {
 public:
  using Memory = ShortWarpMemory<Element, kWidth>;

  ATTENTILE_DEVICE explicit ShortDecoder(const ShortDecodeParams& params)
      : params_(params), warps_(&ptx::shared_storage<Memory>()) {}

  ATTENTILE_DEVICE void run() {
    start();
    const ShortJoin<Element, kWidth> join(params_, unit_, warps_);
    join.prepare();
    softmax_.clear();
    output_.clear();
    for (bool is_first = true; has_keys(); is_first = false) attend(is_first);
    auto& own = warps_[warp_].results;
    set_out_sums<false>(params_, softmax_, output_, unit_.rows.size(), own.sums, own.outputs);
    join.run();
  }

 private:
  using Gather = tile::PreparedGather<Element, kShortWarpKeys, kWidth>;

  ATTENTILE_DEVICE int parts() const { return params_.parts.value(); }
  ATTENTILE_DEVICE int part() const { return params_.parts.remainder(ptx::block_index()); }
  ATTENTILE_DEVICE int turn() const { return warp_ * parts() + part(); }
  ATTENTILE_DEVICE int round_keys() const { return parts() * params_.warps * kShortWarpKeys; }
  ATTENTILE_DEVICE bool has_keys() const { return ptx::any_lane(first_key_ < keys_.end); }
  ATTENTILE_DEVICE auto& own_tile(int index) const { return warps_[warp_].tiles[index]; }

  // Outside the pool if the lane has no key.
  template <class Read = Peek>
  ATTENTILE_DEVICE KeyPlace locate(int32_t first_key, Read read = {}) const {
    const int32_t key = first_key + ptx::lane_index();
    return keys_.contains(key) ? params_.pages.locate(unit_.sequence.k_slab, key, read)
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

  // Null for a row that the unit lacks, and in a warp without keys.
  ATTENTILE_DEVICE const std::byte* query_row(int row) const {
    const int index = ptx::lane_index() / 4 + 8 * row;
    const RowIndex at = params_.splitting.row(unit_, index);
    const bool is_needed = index < unit_.rows.size() && first_key_ < keys_.end;
    return is_needed ? params_.q.row(unit_.sequence.q_slab, at.token, at.head) : nullptr;
  }

  ATTENTILE_DEVICE void prefetch_query(const std::byte* query) const {
    const int byte = 128 * tile::lane_in_quad();
    if (query != nullptr && byte < params_.q.row_bytes) ptx::prefetch_to_l2(query + byte);
  }

  ATTENTILE_DEVICE tile::LoadedRow<kWidth> request_query(const std::byte* query) const {
    return {query, query != nullptr ? params_.q.row_bytes / 2 : 0};
  }

  // Gives the lengths' errors.
  ATTENTILE_DEVICE uint32_t find_work(GuessedWord& length, GuessedWord& page) {
    const Splitting& splitting = params_.splitting;
    const int32_t index = params_.parts.quotient(ptx::block_index());
    uint32_t errors = 0;
    int reads = 0;
    const Sequence sequence =
        splitting.sequence(params_.units.quotient(index), errors, length.warp_reader(reads));
    unit_ = splitting.unit(sequence, params_.units.remainder(index));
    keys_ = splitting.keys_of(unit_);
    common_keys_ = splitting.band.keys_of_all(sequence, splitting.tokens(unit_));
    first_key_ = (keys_.begin / kShortWarpKeys + turn()) * kShortWarpKeys;
    place_ = locate(first_key_, page.lane_reader());
    return errors;
  }

  // A wrong guess reads only what some sound length and table would.
  ATTENTILE_DEVICE void start() {
    ATTENTILE_NO_UNROLL
    for (bool guesses = true;; guesses = false) {
      GuessedWord length;
      GuessedWord page;
      const uint32_t errors = find_work(length, page);
      const Gather keys(row(params_.k, place_));
      const Gather values(row(params_.v, place_));
      const std::byte* const q_rows[] = {query_row(0), query_row(1)};
      if (guesses) {
        prefetch(place_);
        if (const int32_t next = first_key_ + round_keys(); next < keys_.end)
          prefetch(locate(next));
        for (const std::byte* query : q_rows) prefetch_query(query);
        ptx::wait_for_previous_kernel();
        ptx::allow_next_kernel();
      }
      tile::LoadedRow<kWidth> queries[] = {request_query(q_rows[0]), request_query(q_rows[1])};
      const int32_t true_length = length.read_again();
      const int32_t true_page = page.read_again();
      if (has_keys()) {
        keys.start(own_tile(0), params_.k.row_bytes);
        values.start(own_tile(1), params_.v.row_bytes);
      }
      queries[0].place(queries_, 0);
      queries[1].place(queries_, 1);
      if (!guesses || !ptx::any_lane(true_length != length.value || true_page != page.value)) {
        return report(params_, errors);
      }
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
  if (params.cluster_parts > 1) launch.shared_bytes += short_inbox_bytes(width);
  return dtype == ATTENTILE_DTYPE_BF16 ? launch_width<Bf16>(launch, width, params)
                                       : launch_width<Fp16>(launch, width, params);
}

}  // namespace attentile::gpu
