// The products of sparse attention's backward pass (core/sparse_backward.h), on mma.sync. A work is
// 32 heads of one token, and a step 16 of its entries.
//
// Roles. Two warps make a step's weights, and two its dS. Then each of the nine takes the 64
// channels that it loads: it adds to d_q, and writes the entries' terms.
#include <cstdint>

#include "gpu/device.h"
#include "gpu/sparse_backward_params.h"
#include "gpu/weights.h"
#include "portable/products.h"
#include "ptx/driver.h"
#include "ptx/gather.h"
#include "tile/gather.h"
#include "tile/softmax.h"
#include "tile/store.h"

namespace attentile::gpu::portable {
namespace {

constexpr int kHeads = term_heads(false);
constexpr int kHeadTiles = kHeads / kWarpRows;
constexpr int kEntries = 16;
constexpr int kPanel = tile::kPanelColumns;
constexpr int kValueWarps = kLatentChannels / kPanel;
constexpr int kThreads = (kValueWarps + 1) * kWarpThreads;

// The steps of `factors`.
constexpr int kWeights = 0;
constexpr int kDScores = 1;

template <class Element>
struct Shared {
  tile::SharedTile<Element, kHeads, kLatentChannels + kRopeChannels> queries;
  tile::SharedTile<Element, kHeads, kLatentChannels> d_outs;
  tile::SharedTile<Element, kEntries, kLatentChannels + kRopeChannels> keys;
  tile::SharedTile<Element, kHeads, kPanel> factors;
};

template <class Element>
class TermsWork {
 public:
  ATTENTILE_DEVICE TermsWork(const SparseBackwardParams& params, int32_t index)
      : params_(params),
        call_(params.call),
        in_round_(params.head_tiles.quotient(index)),
        head_tile_(params.head_tiles.remainder(index)),
        token_(params.token(in_round_)),
        length_(static_cast<int32_t>(params.lists.lengths[in_round_])) {}

  ATTENTILE_DEVICE void run() {
    if (length_ > 0) {
      start_rows();
      request_keys(0);
      ptx::wait_for_copies();
    }
    for (int32_t first = 0; first < length_; first += kEntries) {
      const uint32_t live = place_keys();
      request_keys(first + kEntries);
      ptx::sync_block();
      write_factors(live);
      if (has_channels()) add_products(first, live);
    }
    ATTENTILE_UNROLL
    for (int i = 0; i < kHeadTiles * kThreadRows; ++i) {
      const int32_t head = head_of(row_in_warp(i));
      const bool exists = has_channels() && head < call_.shape.heads;
      tile::store_row(exists ? token_.in<Element>(call_.d_q, head) + channel() : nullptr,
                      exists ? kPanel : 0, d_q_[i / kThreadRows], i % kThreadRows, 1);
    }
    ptx::sync_block();
  }

 private:
  using Factors = tile::Operand<Element, kEntries>;

  ATTENTILE_DEVICE static Shared<Element>& shared() {
    return ptx::shared_storage<Shared<Element>>();
  }
  ATTENTILE_DEVICE int channel() const { return warp_ * kPanel; }
  ATTENTILE_DEVICE bool has_channels() const { return channel() < call_.shape.head_dim; }
  ATTENTILE_DEVICE int32_t head_of(int row) const { return head_tile_ * kHeads + row; }
  ATTENTILE_DEVICE int32_t first_entry() const { return in_round_ * call_.shape.entries; }

  template <class Tile>
  ATTENTILE_DEVICE auto& own_panel(Tile& whole) const {
    return whole.template columns<kPanel>(channel());
  }

  ATTENTILE_DEVICE RowStatistics statistics(int row) const {
    if (head_of(row) >= call_.shape.heads) return {kInfinity, 0};
    const BackwardRows& rows = params_.rows;
    return rows.statistics[offset_of(rows.strides, token_.batch, token_.token, head_of(row))];
  }

  // Rows without weights may hold NaN.
  ATTENTILE_DEVICE void start_rows() {
    const int32_t head = head_of(ptx::lane_index());
    const bool exists = statistics(ptx::lane_index()).lse != kInfinity && has_channels();
    const auto gather = [&](auto& whole, const attentile_input& source, int first) {
      tile::gather_rows<kHeads>(own_panel(whole), 0,
                                exists ? token_.in<Element>(source, head) + first : nullptr,
                                tile::kPanelRowBytes);
    };
    gather(shared().queries, call_.q, channel());
    if (warp_ < kValueWarps - 1) gather(shared().d_outs, call_.d_out, channel());
    if (warp_ == kValueWarps - 1) gather(shared().d_outs, params_.d_out_tail, 0);
    own_[0] = statistics(first_row() + row_in_warp(0));
    own_[1] = statistics(first_row() + row_in_warp(1));
  }

  ATTENTILE_DEVICE void request_keys(int32_t first) {
    const int lane = ptx::lane_index();
    const int32_t entry = first + lane % kEntries;
    slot_ = entry < length_ ? params_.lists.slots[first_entry() + entry] : TokenSlots::kNone;
    ATTENTILE_UNROLL
    for (int i = 0; i < kEntries / 4; ++i) {
      const int32_t slot = ptx::shuffle(slot_, 4 * i + lane / 8);
      const bool exists = slot != TokenSlots::kNone && has_channels();
      ptx::load_if(exists, coming_[i].words,
                   exists ? call_.keys.address(slot) + 2 * channel() + 16 * (lane % 8) : 0);
    }
  }

  // Since the last step's barriers, only this warp has read its panel. Returns a bit for each key.
  ATTENTILE_DEVICE uint32_t place_keys() const {
    const int lane = ptx::lane_index();
    ptx::sync_warp();
    ATTENTILE_UNROLL
    for (int i = 0; i < kEntries / 4; ++i) {
      *own_panel(shared().keys).chunk(4 * i + lane / 8, lane % 8) = coming_[i];
    }
    return ptx::ballot(slot_ != TokenSlots::kNone);
  }

  ATTENTILE_DEVICE int first_row() const { return warp_ % kHeadTiles * kWarpRows; }

  ATTENTILE_DEVICE void write_factors(uint32_t live) const {
    const float scale = call_.shape.scale;
    const int role = warp_ / kHeadTiles;
    tile::Accumulator<kEntries> dots{};
    Factors rounded;
    if (role == kWeights) {
      add_a_bt(alone(dots), shared().queries, first_row(), shared().keys, 0);
      dots.for_each([&](float& dot, int row, int slot) {
        const bool is_live = (live >> (tile::first_column() + tile::slot_offset(slot)) & 1U) != 0;
        dot = is_live ? weight_of(tile::rounded_product(dot, scale), own_[row].lse) : 0;
      });
      rounded.round_from(dots);
      store_operand(rounded, shared().factors, first_row(), kWeights);
    } else if (role == kDScores) {
      add_a_bt(alone(dots), shared().d_outs, first_row(), shared().keys, 0);
    }
    ptx::sync_block();
    if (role == kDScores) {
      load_operand(rounded, shared().factors, first_row(), kWeights);
      dots.for_each([&](float& dot, int row, int slot) {
        const uint32_t pair = rounded.words[0][slot / 2 * 2 + row];
        const float weight = ptx::to_float(Element{static_cast<uint16_t>(pair >> slot % 2 * 16)});
        dot = (dot - own_[row].delta) * scale * weight;
      });
      rounded.round_from(dots);
      store_operand(rounded, shared().factors, first_row(), kDScores);
    }
    ptx::sync_block();
  }

  ATTENTILE_DEVICE void add_products(int32_t first, uint32_t live) {
    Factors d_scores[kHeadTiles];
    ATTENTILE_UNROLL
    for (int t = 0; t < kHeadTiles; ++t) {
      load_operand(d_scores[t], shared().factors, t * kWarpRows, kDScores);
    }
    add_a_b(d_q_, d_scores, own_panel(shared().keys));

    tile::Accumulator<kPanel> terms{};
    const auto add_transposed = [&](int factor, auto& rows) {
      tile::Operand<Element, kHeads> left;
      ATTENTILE_UNROLL
      for (int t = 0; t < kHeadTiles; ++t) {
        load_left_transposed(left.words[t], shared().factors, t * kWarpRows, factor);
      }
      add_a_b(alone(terms), alone(left), own_panel(rows));
    };
    add_transposed(kDScores, shared().queries);
    if (warp_ < kValueWarps) add_transposed(kWeights, shared().d_outs);
    ATTENTILE_UNROLL
    for (int index = 0; index < kThreadRows; ++index) {
      if ((live >> row_in_warp(index) & 1U) != 0) store_term(terms, index, first);
    }
  }

  ATTENTILE_DEVICE void store_term(tile::Accumulator<kPanel>& terms, int index,
                                   int32_t first) const {
    const int64_t row = params_.term_row(first_entry() + first + row_in_warp(index), head_tile_);
    auto* const target =
        reinterpret_cast<tile::Chunk*>(params_.terms + row * call_.shape.head_dim + channel());
    ATTENTILE_UNROLL
    for (int group = 0; group < kPanel / 32; ++group) {
      tile::Chunk chunk;
      ATTENTILE_UNROLL
      for (int word = 0; word < 4; ++word) {
        const int slot = 8 * group + 2 * word;
        chunk.words[word] = ptx::pack<Element>(terms.at(index, slot), terms.at(index, slot + 1));
      }
      target[4 * group + tile::lane_in_quad()] = chunk;
    }
  }

  const SparseBackwardParams& params_;
  const SparseBackwardCall& call_;
  int32_t in_round_;
  int32_t head_tile_;
  TokenPlace token_;
  int32_t length_;
  int warp_ = tile::warp_index();
  RowStatistics own_[kThreadRows]{};
  int32_t slot_ = TokenSlots::kNone;  // of the lane's entry in the coming step
  tile::Chunk coming_[kEntries / 4]{};
  tile::Accumulator<kPanel> d_q_[kHeadTiles]{};
};

template <class Element>
ATTENTILE_KERNEL(kThreads)
void write_terms(const ATTENTILE_GRID_CONSTANT SparseBackwardParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  for (int32_t index = ptx::block_index(); index < params.works(); index += ptx::block_count()) {
    TermsWork<Element>(params, index).run();
  }
}

}  // namespace

Status launch_terms(ptx::Launch launch, const SparseBackwardParams& params) {
  static_assert(sizeof(Shared<Bf16>) <= kLeastSharedBytes);
  launch.blocks = lesser<int64_t>(launch.blocks, params.works());
  launch.threads = kThreads;
  launch.shared_bytes = sizeof(Shared<Bf16>);
  return params.call.shape.dtype == ATTENTILE_DTYPE_BF16
             ? ptx::launch<write_terms<Bf16>>(launch, params)
             : ptx::launch<write_terms<Fp16>>(launch, params);
}

}  // namespace attentile::gpu::portable
