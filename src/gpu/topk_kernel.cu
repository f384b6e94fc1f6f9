// Exact top-k. A cluster takes a row, and each of its blocks a slice of that.
//
// 1. Each thread keeps the maxima of a few sets of scores. The k-th largest of these bounds the
//    k-th largest score from below, and closely, however the scores are distributed.
// 2. The scores that reach the bound are listed in shared memory, in order. A slice with too many
//    is its own list, which is slower but drops nothing.
// 3. Histograms of the lists narrow a window of grades down to the k-th score.
// 4. What is chosen is written in order, after the share of the warps and blocks before.
//
// Blocks only ever read each other's shared memory, and meet once for each histogram. With few rows
// it is bound by those meetings' latency, and with many by memory.
#include <cstdint>

#include "core/numeric.h"
#include "core/topk.h"
#include "gpu/indexer_params.h"
#include "ptx/driver.h"
#include "ptx/math.h"
#include "ptx/reduce.h"
#include "ptx/remote.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/scan.h"

namespace attentile::gpu {
namespace {

using tile::kWarpThreads;
using tile::lowest_bit;

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpThreads;
constexpr int kLaneScores = kTopkTileScores / kThreads;
constexpr int kWarpScores = kLaneScores * kWarpThreads;
constexpr int kListRoom = 2 * kMaxTopk;
constexpr int kMostMaxima = kListRoom / kThreads;
constexpr int kBins = GradeWindow::kBins;
constexpr int kBands = kBins / kWarpThreads;
// The loads that a thread has in flight while it walks a list.
constexpr int kBatch = 4;

static_assert(kLaneScores == 32 && kBands == kWarpThreads);

// Where a histogram's count from the top reaches what is wanted.
struct Crossing {
  uint32_t place;
  int32_t above;
  int32_t inside;
};

struct Shared {
  // Histograms take turns, since other blocks may still be reading the one before.
  uint32_t bins[2][kBins];
  uint32_t bands[2][kBands];  // the sums of 32 bins
  Crossing crossing;
  int32_t listed_by_warp[2][kWarps];
  uint32_t tallies[2][kWarps];  // how many lie above the last window, and inside it
  uint32_t grades[kListRoom];   // first those of the maxima
  int32_t offsets[kListRoom];
};

// Of the 32 × 32 bits that a warp holds, a word to a lane.
ATTENTILE_DEVICE uint32_t transposed(uint32_t word) {
  const int lane = ptx::lane_index();
  uint32_t lower = 0x0000FFFF;
  ATTENTILE_UNROLL
  for (uint32_t width = 16; width > 0; width /= 2, lower ^= lower << width) {
    const uint32_t other = ptx::shuffle_xor(word, static_cast<int>(width));
    word = (lane & width) == 0 ? (word & lower) | (other & lower) << width
                               : (word & ~lower) | (other & ~lower) >> width;
  }
  return word;
}

// One block's part of a row.
class Search {
 public:
  ATTENTILE_DEVICE Search(const TopkParams& params, Shared& shared, RowPlace at, Range keys,
                          int blocks, int rank)
      : call_(params.call), shared_(shared), at_(at), keys_(keys), blocks_(blocks), rank_(rank) {
    slice_room_ = round_up((keys.size() + blocks - 1) >> lowest_bit(blocks), kWarpThreads);
    first_ = lesser(rank * slice_room_, keys.size());
    size_ = lesser(slice_room_, keys.size() - first_);
    scores_ = call_.first_score(at, keys) + first_;
  }

  // Returns error bits.
  ATTENTILE_DEVICE uint32_t run() {
    GradeWindow window = GradeWindow::whole(call_.topk);
    if (keys_.size() > kListRoom) {
      float tile[kLaneScores];
      list_maxima(tile);
      narrow(window, call_.topk * blocks_ / 8);  // more blocks have more room for a loose bound
      window = list_from(window.low, tile);
    } else {
      count_ = size_;
    }
    narrow(window, 0);
    return write_chosen(window);
  }

 private:
  // A warp takes 1024 neighbours. Beyond the slice they are -infinity.
  ATTENTILE_DEVICE void load_tile(int32_t tile_first, float (&tile)[kLaneScores]) const {
    const int32_t warp_first = tile_first + warp_ * kWarpScores;
    const int32_t own = warp_first + lane_;
    if (warp_first + kWarpScores <= size_) {
      ATTENTILE_UNROLL
      for (int i = 0; i < kLaneScores; ++i) tile[i] = (scores_ + own)[i * kWarpThreads];
    } else {
      ATTENTILE_UNROLL
      for (int i = 0; i < kLaneScores; ++i) {
        tile[i] = i * kWarpThreads < size_ - own ? (scores_ + own)[i * kWarpThreads] : -kInfinity;
      }
    }
  }

  // Goes backwards, so that the next pass finds its first tile in registers and its next in a
  // cache.
  ATTENTILE_DEVICE void list_maxima(float (&tile)[kLaneScores]) {
    float maxima[kMostMaxima];
    ATTENTILE_UNROLL
    for (float& maximum : maxima) maximum = -kInfinity;
    int32_t first = greater(size_ - 1, 0) & -kTopkTileScores;
    ATTENTILE_NO_UNROLL
    do {
      load_tile(first, tile);
      ATTENTILE_UNROLL
      for (int i = 0; i < kLaneScores; ++i) {
        maxima[i % kMostMaxima] = ptx::max(maxima[i % kMostMaxima], tile[i]);
      }
      first -= kTopkTileScores;
    } while (first >= 0);

    // With twice as many sets as k, about 1.4 k scores reach the bound.
    const int32_t busy_threads = lesser(slice_room_ / kLaneScores, kThreads) * blocks_;
    int kept = kMostMaxima;
    ATTENTILE_UNROLL
    for (int half = kMostMaxima / 2; half > 0; half /= 2) {
      if (half * busy_threads < 2 * call_.topk) continue;
      kept = half;
      ATTENTILE_UNROLL
      for (int i = 0; i < kMostMaxima / 2; ++i) {
        if (i < half) maxima[i] = ptx::max(maxima[i], maxima[i + half]);
      }
    }
    ATTENTILE_UNROLL
    for (int i = 0; i < kMostMaxima; ++i) {
      if (i < kept) shared_.grades[i * kThreads + thread_] = grade_of(maxima[i]);
    }
    count_ = kept * kThreads;
    listed_ = true;
  }

  // Lists the scores whose grade is at least `bound`. Returns the window to search.
  ATTENTILE_DEVICE GradeWindow list_from(uint32_t bound, float (&tile)[kLaneScores]) {
    // A set of NaNs has the maximum -infinity too, so that bounds nothing.
    if (bound <= kZeroGrade - kInfinityBits) {
      count_ = size_;
      listed_ = false;
      return GradeWindow::whole(call_.topk);
    }
    const float least =
        ptx::float_of(bound >= kZeroGrade ? bound - kZeroGrade : (kZeroGrade - bound) | kZeroGrade);
    count_ = 0;
    ATTENTILE_NO_UNROLL
    for (int32_t first = 0; first < size_ && count_ <= kListRoom; first += kTopkTileScores) {
      uint32_t reaching = 0;
      ATTENTILE_UNROLL
      for (int i = 0; i < kLaneScores; ++i) {
        if (tile[i] >= least) reaching |= 1U << i;
      }
      if (first + kTopkTileScores < size_) load_tile(first + kTopkTileScores, tile);
      append(transposed(reaching), first);
    }
    ptx::sync_block();

    listed_ = count_ <= kListRoom;
    if (listed_) {
      grade_list();
    } else {
      count_ = size_;
    }
    // The k-th score is seldom over twice the bound, so the bins are spent below that.
    constexpr int32_t kFractionBits = 23;
    return {bound, UINT32_MAX, call_.topk, kFractionBits - GradeWindow::kBinBits};
  }

  // Each thread has a bit for each of 32 neighbours.
  ATTENTILE_DEVICE void append(uint32_t reaching, int32_t tile_first) {
    int32_t (&by_warp)[kWarps] = shared_.listed_by_warp[tile_first / kTopkTileScores % 2];
    const int32_t own = ptx::count_ones(reaching);
    const int32_t reached = tile::running_sum(own);
    if (lane_ == kWarpThreads - 1) by_warp[warp_] = reached;
    ptx::sync_block();
    const int32_t of_warp = lane_ < kWarps ? by_warp[lane_] : 0;
    int32_t place = count_ + ptx::warp_sum(lane_ < warp_ ? of_warp : 0) + reached - own;
    count_ += ptx::warp_sum(of_warp);
    if (count_ > kListRoom) return;
    ATTENTILE_NO_UNROLL
    for (; reaching != 0; reaching &= reaching - 1) {
      shared_.offsets[place++] = tile_first + thread_ * kLaneScores + lowest_bit(reaching);
    }
  }

  ATTENTILE_DEVICE void grade_list() {
    constexpr int kLoads = kMostMaxima / 2;
    ATTENTILE_NO_UNROLL
    for (int32_t first = thread_; first < count_; first += kLoads * kThreads) {
      float scores[kLoads];
      ATTENTILE_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const int32_t place = first + i * kThreads;
        scores[i] = place < count_ ? scores_[shared_.offsets[place]] : 0;
      }
      ATTENTILE_UNROLL
      for (int i = 0; i < kLoads; ++i) {
        const int32_t place = first + i * kThreads;
        if (place < count_) shared_.grades[place] = grade_of(scores[i]);
      }
    }
  }

  ATTENTILE_DEVICE void load_grades(int32_t first, int32_t step, int32_t end,
                                    uint32_t (&grades)[kBatch]) const {
    if (listed_) {
      ATTENTILE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        grades[i] = first + i * step < end ? shared_.grades[first + i * step] : kNoGrade;
      }
      return;
    }
    float scores[kBatch];
    ATTENTILE_UNROLL
    for (int i = 0; i < kBatch; ++i)
      scores[i] = first + i * step < end ? scores_[first + i * step] : 0;
    ATTENTILE_UNROLL
    for (int i = 0; i < kBatch; ++i)
      grades[i] = first + i * step < end ? grade_of(scores[i]) : kNoGrade;
  }

  ATTENTILE_DEVICE void meet() const {
    if (blocks_ > 1) {
      ptx::share_with_cluster();
    } else {
      ptx::sync_block();
    }
  }

  ATTENTILE_DEVICE int32_t sum_over_blocks(const uint32_t& word) const {
    if (blocks_ == 1) return static_cast<int32_t>(word);
    uint32_t words[kMostRowBlocks];
    ATTENTILE_UNROLL
    for (int rank = 0; rank < kMostRowBlocks; ++rank) {
      words[rank] = rank < blocks_ ? ptx::load_remote(word, rank) : 0;
    }
    uint32_t sum = 0;
    ATTENTILE_UNROLL
    for (const uint32_t own : words) sum += own;
    return static_cast<int32_t>(sum);
  }

  // Among 32 counts, by one warp.
  ATTENTILE_DEVICE Crossing find_crossing(const uint32_t* counts, int32_t wanted) const {
    const int32_t own = sum_over_blocks(counts[kWarpThreads - 1 - lane_]);
    const int32_t reached = tile::running_sum(own);
    const int lane = lowest_bit(ptx::ballot(reached >= wanted));
    return {static_cast<uint32_t>(kWarpThreads - 1 - lane), ptx::shuffle(reached - own, lane),
            ptx::shuffle(own, lane)};
  }

  // Until the window is one grade, or holds at most `surplus` more than is wanted.
  ATTENTILE_DEVICE void narrow(GradeWindow& window, int32_t surplus) {
    Crossing crossing{};
    ATTENTILE_NO_UNROLL
    do {
      uint32_t (&bins)[kBins] = shared_.bins[turn_];
      uint32_t (&bands)[kBands] = shared_.bands[turn_];
      turn_ ^= 1;
      ATTENTILE_NO_UNROLL
      for (int32_t first = thread_; first < count_; first += kBatch * kThreads) {
        uint32_t grades[kBatch];
        load_grades(first, kThreads, count_, grades);
        ATTENTILE_UNROLL
        for (const uint32_t grade : grades) {
          if (window.holds(grade)) ptx::atomic_add(&bins[window.bin(grade)], 1);
        }
      }
      ptx::sync_block();
      ATTENTILE_UNROLL
      for (int first = 0; first < kBins; first += kThreads) {
        const int32_t sum = ptx::warp_sum(static_cast<int32_t>(bins[first + thread_]));
        if (lane_ == 0) bands[first / kWarpThreads + warp_] = sum;
      }
      meet();

      if (warp_ == 0) {
        const Crossing band = find_crossing(bands, window.wanted);
        const uint32_t first = band.place * kWarpThreads;
        const Crossing bin = find_crossing(&bins[first], window.wanted - band.above);
        if (lane_ == 0) shared_.crossing = {first + bin.place, band.above + bin.above, bin.inside};
      }
      clear(shared_.bins[turn_]);
      ptx::sync_block();
      crossing = shared_.crossing;
      window.narrow(crossing.place, crossing.above);
    } while (crossing.inside - window.wanted > surplus && window.low < window.high);
  }

  struct Tally {
    int32_t above;
    int32_t inside;
  };

  // What the warps and blocks before this warp hold.
  ATTENTILE_DEVICE Tally tally_before(const GradeWindow& window, Range run) {
    Tally own{};
    ATTENTILE_NO_UNROLL
    for (int32_t first = run.begin + lane_; first < run.end; first += kBatch * kWarpThreads) {
      uint32_t grades[kBatch];
      load_grades(first, kWarpThreads, run.end, grades);
      ATTENTILE_UNROLL
      for (const uint32_t grade : grades) {
        own.above += grade > window.high ? 1 : 0;
        own.inside += window.holds(grade) ? 1 : 0;
      }
    }
    own = {ptx::warp_sum(own.above), ptx::warp_sum(own.inside)};
    if (lane_ < 2) shared_.tallies[lane_][warp_] = lane_ == 0 ? own.above : own.inside;
    meet();

    static_assert(2 * kWarps == kWarpThreads);
    const bool is_inside = lane_ >= kWarps;
    const uint32_t& word = shared_.tallies[is_inside ? 1 : 0][lane_ % kWarps];
    uint32_t words[kMostRowBlocks];
    words[0] = lane_ % kWarps < warp_ ? word : 0;
    ATTENTILE_UNROLL
    for (int rank = 1; rank < kMostRowBlocks; ++rank) {
      words[rank] = rank <= rank_ ? ptx::load_remote(word, rank - 1) : 0;
    }
    int32_t sum = 0;
    ATTENTILE_UNROLL
    for (const uint32_t count : words) sum += static_cast<int32_t>(count);
    const Tally before{ptx::warp_sum(is_inside ? 0 : sum), ptx::warp_sum(is_inside ? sum : 0)};
    // No block may exit while another still reads it.
    if (blocks_ > 1) ptx::share_with_cluster();
    return before;
  }

  // Each warp takes a run of the list.
  ATTENTILE_DEVICE uint32_t write_chosen(const GradeWindow& window) {
    const int32_t length = ceil_div(count_, kThreads) * kWarpThreads;
    const Range run{warp_ * length, lesser((warp_ + 1) * length, count_)};
    Tally before = tally_before(window, run);
    const uint32_t earlier_lanes = ptx::low_bits(lane_);
    int32_t* const out = call_.out.row(at_);
    uint32_t errors = 0;
    ATTENTILE_NO_UNROLL
    for (int32_t first = run.begin; first < run.end; first += kBatch * kWarpThreads) {
      uint32_t grades[kBatch];
      load_grades(first + lane_, kWarpThreads, run.end, grades);
      int32_t places[kBatch];
      int32_t offsets[kBatch];
      ATTENTILE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const bool is_above = grades[i] > window.high;
        const bool is_inside = window.holds(grades[i]);
        const uint32_t above = ptx::ballot(is_above);
        const uint32_t inside = ptx::ballot(is_inside);
        const int32_t rivals = before.inside + ptx::count_ones(inside & earlier_lanes);
        const bool chosen = is_above || (is_inside && rivals < window.wanted);
        places[i] =
            before.above + ptx::count_ones(above & earlier_lanes) + lesser(rivals, window.wanted);
        before = {before.above + ptx::count_ones(above), before.inside + ptx::count_ones(inside)};
        const int32_t place = first + i * kWarpThreads + lane_;
        offsets[i] = chosen ? first_ + (listed_ ? shared_.offsets[place] : place) : -1;
      }
      int32_t pages[kBatch];
      ATTENTILE_UNROLL
      for (int i = 0; i < kBatch; ++i)
        pages[i] = offsets[i] >= 0 ? call_.page(at_, keys_, offsets[i]) : 0;
      ATTENTILE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (offsets[i] >= 0) out[places[i]] = call_.entry(keys_, offsets[i], pages[i], errors);
      }
    }
    return errors;
  }

 public:
  ATTENTILE_DEVICE static void clear(uint32_t (&bins)[kBins]) {
    ATTENTILE_UNROLL
    for (int first = 0; first < kBins; first += kThreads) bins[first + ptx::thread_index()] = 0;
  }

 private:
  const TopkCall& call_;
  Shared& shared_;
  RowPlace at_;
  Range keys_;
  int blocks_;
  int rank_;
  int thread_ = ptx::thread_index();
  int lane_ = thread_ % kWarpThreads;
  int warp_ = tile::warp_index();
  int32_t slice_room_;
  int32_t first_;  // the slice, within the range
  int32_t size_;
  const float* scores_;
  int32_t count_ = 0;    // the list's length
  bool listed_ = false;  // the list is in shared memory, and not the slice itself
  int turn_ = 0;
};

ATTENTILE_DEVICE uint32_t write_whole_range(const TopkCall& call, RowPlace at, Range keys) {
  uint32_t errors = 0;
  ATTENTILE_NO_UNROLL
  for (int32_t offset = ptx::thread_index(); offset < call.topk; offset += kThreads) {
    call.out.row(at)[offset] =
        offset < keys.size() ? call.entry(keys, offset, call.page(at, keys, offset), errors) : -1;
  }
  return errors;
}

// The bound leaves registers for two blocks on a multiprocessor.
ATTENTILE_KERNEL(kTopkBlocksOnMultiprocessor* kThreads)
void topk(const ATTENTILE_GRID_CONSTANT TopkParams params) {
  auto& shared = ptx::shared_storage<Shared>();
  const TopkCall& call = params.call;
  Search::clear(shared.bins[0]);
  ptx::sync_block();
  const int rank = ptx::block_index() & (params.row_blocks - 1);
  const RowPlace at =
      call.ranges.place(call.rows.begin + (ptx::block_index() >> lowest_bit(params.row_blocks)));
  if (!params.ranges_are_ready) ptx::wait_for_previous_kernel();
  uint32_t errors = 0;
  Range keys = call.ranges.of(at, errors);
  keys = {ptx::shuffle(keys.begin, 0), ptx::shuffle(keys.end, 0)};
  if (params.ranges_are_ready) ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();

  const int blocks = keys.size() > kTopkTileScores ? params.row_blocks : 1;
  if (rank >= blocks) return;
  errors |= keys.size() <= call.topk ? write_whole_range(call, at, keys)
                                     : Search(params, shared, at, keys, blocks, rank).run();
  if (errors != 0 && call.error_flag != nullptr) ptx::atomic_or(call.error_flag, errors);
}

}  // namespace

Status launch_topk(ptx::Launch launch, const TopkParams& params) {
  launch.blocks = int64_t{params.call.rows.size()} * params.row_blocks;
  launch.threads = kThreads;
  launch.shared_bytes = sizeof(Shared);
  launch.cluster_blocks = params.row_blocks;
  return ptx::launch<topk>(launch, params);
}

}  // namespace attentile::gpu
