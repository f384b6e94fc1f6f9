// The gradients of q, k and v for head sizes over 256, on mma.sync. It is plain rather than fast.
//
// A launch makes one gradient, and a block owns 32 of its rows. In a step, each warp recomputes the
// factors between those and 32 rows of the other side. Then each multiplies all the factors by 64
// channels of the other side's rows. Every element has one owner, which adds in a fixed order.
#include <cstdint>

#include "gpu/backward_params.h"
#include "gpu/logit_gradients.h"
#include "gpu/unused_rows.h"
#include "gpu/weights.h"
#include "gpu/wide_backward.h"
#include "ptx/driver.h"
#include "ptx/gather.h"
#include "ptx/math.h"
#include "ptx/matrix.h"
#include "ptx/thread.h"
#include "tile/store.h"
#include "tile/warp_product.h"

namespace attentile::gpu {
namespace {

constexpr int kStatisticsThreads = 256;
constexpr int kStatisticsWarps = kStatisticsThreads / tile::kWarpThreads;

// A warp takes a row.
template <class Element>
ATTENTILE_KERNEL(kStatisticsThreads)
void write_wide_statistics(const ATTENTILE_GRID_CONSTANT WideStatisticsParams params) {
  constexpr int kLaneChunks = kMaxValueDim / 8 / tile::kWarpThreads;
  const auto row =
      static_cast<uint32_t>(ptx::block_index()) * kStatisticsWarps + tile::warp_index();
  const uint32_t head = row % params.heads;
  const uint32_t slab = row / params.heads / params.slab_tokens;
  const uint32_t token = row / params.heads % params.slab_tokens;
  const auto offset = [&](const Strides& strides) { return offset_of(strides, slab, token, head); };
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  if (row >= params.rows.count) return;

  tile::Chunk out[kLaneChunks];
  tile::Chunk d_out[kLaneChunks];
  ATTENTILE_UNROLL
  for (int i = 0; i < kLaneChunks; ++i) {
    const int column = 8 * (i * tile::kWarpThreads + ptx::lane_index());
    const auto load = [&](tile::Chunk& chunk, const attentile_input& tensor) {
      const auto start = reinterpret_cast<uintptr_t>(tensor.data);
      ptx::load_if(column < params.columns, chunk.words,
                   start + (offset(tensor.strides) + column) * sizeof(Element));
    };
    load(out[i], params.out);
    load(d_out[i], params.d_out);
  }
  const auto read = [&](const attentile_input& tensor) {
    return static_cast<const float*>(tensor.data)[offset(tensor.strides)];
  };
  const float lse = read(params.lse);
  const float d_lse = params.d_lse.data != nullptr ? read(params.d_lse) : 0.0F;

  float sum = 0;
  ATTENTILE_UNROLL
  for (int i = 0; i < 8 * kLaneChunks; ++i) {
    const auto element = [i](const tile::Chunk(&chunks)[kLaneChunks]) {
      const uint32_t pair = chunks[i / 8].words[i / 2 % 4];
      return ptx::to_float(Element{static_cast<uint16_t>(pair >> (16 * (i % 2)))});
    };
    // A token without keys may be padding, whose d_out is NaN.
    sum = element(out) != 0 ? ptx::fma(element(out), element(d_out), sum) : sum;
  }
  ATTENTILE_UNROLL
  for (int distance = 1; distance < tile::kWarpThreads; distance *= 2) {
    sum += ptx::shuffle_xor(sum, distance);
  }
  if (ptx::lane_index() != 0) return;
  params.rows.statistics[offset(params.rows.strides)] =
      ptx::abs(lse) == kInfinity ? RowStatistics{kInfinity, 0} : RowStatistics{lse, sum - d_lse};
}

constexpr int kWarps = kMaxHeadDim / tile::kPanelColumns;
constexpr int kThreads = kWarps * tile::kWarpThreads;
constexpr int kCell = LogitTile::kKeys;  // rows of either side
constexpr int kHalves = kCell / tile::kWarpRows;

struct WideGradientParams {
  LogitInputs inputs;
  Makes makes;
  Band band;  // from the gradient's side
  Lengths queries;
  Lengths keys;
  attentile_input others;  // what the factors multiply: k, q or d_out
  RowOutputs gradient;
  int32_t batch;
  int32_t spread;  // how many works share a sequence's rows of one head
  uint32_t* error_flag;

  ATTENTILE_HOST_DEVICE bool by_queries() const { return makes == Makes::kQueries; }
  ATTENTILE_HOST_DEVICE int64_t works() const { return int64_t{batch} * gradient.heads * spread; }
};

template <class Element>
struct WideGradientShared {
  tile::SharedTile<Element, kCell, tile::kPanelColumns> others[kWarps];
  uint16_t factors[kWarps][kCell][kCell + 8];  // by own row; padded to spread over the banks
};

// A block's rows of the gradient.
template <class Element>
class OwnedRows {
 public:
  ATTENTILE_DEVICE OwnedRows(const WideGradientParams& params, const Sequence& sequence,
                             int32_t head, Range rows)
      : params_(params), sequence_(sequence), head_(head), rows_(rows) {}

  ATTENTILE_DEVICE void run() {
    const bool by_queries = params_.by_queries();
    const Range others =
        params_.band.keys_of_any(by_queries ? sequence_ : transposed(sequence_), rows_);
    const int32_t group = by_queries ? 1 : params_.inputs.group_size.value();
    for (int32_t q_head = head_ * group; q_head < (head_ + 1) * group; ++q_head) {
      for (int32_t first = others.begin; first < others.end; first += kWarps * kCell) {
        step(q_head, {first, lesser(first + kWarps * kCell, others.end)});
      }
    }
    store();
  }

 private:
  ATTENTILE_DEVICE static WideGradientShared<Element>& shared() {
    return ptx::shared_storage<WideGradientShared<Element>>();
  }
  ATTENTILE_DEVICE int first_column() const { return warp_ * tile::kPanelColumns; }

  ATTENTILE_DEVICE RowStatistics statistics(int32_t query, int32_t q_head) const {
    const BackwardRows& rows = params_.inputs.rows;
    return rows.statistics[offset_of(rows.strides, sequence_.q_slab, query, q_head)];
  }

  ATTENTILE_DEVICE void step(int32_t q_head, Range others) {
    if (const int32_t first = others.begin + warp_ * kCell; first < others.end) {
      ATTENTILE_NO_UNROLL
      for (int half = 0; half < kHalves; ++half) write_factors(q_head, first, half);
    }
    ptx::sync_block();
    if (first_column() < params_.gradient.first.columns) {
      ATTENTILE_NO_UNROLL
      for (int cell = 0; cell * kCell < others.size(); ++cell) {
        stage(q_head, {others.begin + cell * kCell, others.end});
        multiply(cell);
      }
    }
    ptx::sync_block();
  }

  // The weights for d_v, and else the gradients of the scores before their scaling.
  ATTENTILE_DEVICE LogitTile::Values factors_of(const LogitTile& place) const {
    const LogitInputs& inputs = params_.inputs;
    const RowStatistics rows[] = {statistics(place.query(0), place.head),
                                  statistics(place.query(1), place.head)};
    auto factors = logits_of<Element>(inputs, place);
    factors.for_each([&](float& logit, int row, int) { logit = weight_of(logit, rows[row].lse); });
    if (params_.makes == Makes::kValues) return factors;

    // Whatever meets a weight of 0 may be NaN.
    const auto scale_by = [](float& factor, float by) { factor = factor != 0 ? factor * by : 0; };
    auto d_weights = dot_products<Element>(inputs, place, inputs.d_out, inputs.v, inputs.value_dim);
    factors.for_each([&](float& factor, int row, int slot) {
      scale_by(factor, d_weights.at(row, slot) - rows[row].delta);
    });
    if (inputs.score.softcap > 0) {
      auto dots = dot_products<Element>(inputs, place, inputs.q, inputs.k, inputs.head_dim);
      factors.for_each([&](float& factor, int row, int slot) {
        const float tanh = ptx::tanh(dots.at(row, slot) * inputs.score.scale_over_softcap);
        scale_by(factor, 1 - tanh * tanh);
      });
    }
    return factors;
  }

  // For one half of a cell's queries.
  ATTENTILE_DEVICE void write_factors(int32_t q_head, int32_t first_other, int half) const {
    const bool by_queries = params_.by_queries();
    const int32_t first_query = by_queries ? rows_.begin : first_other;
    auto factors = factors_of({sequence_, q_head, first_query + half * LogitTile::kQueries,
                               by_queries ? first_other : rows_.begin});
    factors.for_each([&](float factor, int row, int slot) {
      const int query = half * LogitTile::kQueries + LogitTile::query_offset(row);
      const int key = LogitTile::key_offset(slot);
      shared().factors[warp_][by_queries ? query : key][by_queries ? key : query] =
          static_cast<uint16_t>(ptx::pack<Element>(factor, 0));
    });
  }

  // Masked keys and rows without weights may hold NaN.
  ATTENTILE_DEVICE bool is_alive(int32_t other, int32_t q_head) const {
    if (!params_.by_queries()) return statistics(other, q_head).lse != kInfinity;
    const Score& score = params_.inputs.score;
    return score.key_mask.data == nullptr || score.key_mask_of(sequence_)[other] != 0;
  }

  // Copies the warp's channels of the first rows of `others`.
  ATTENTILE_DEVICE void stage(int32_t q_head, Range others) const {
    const int lane = ptx::lane_index();
    const uint32_t alive =
        ptx::ballot(lane < others.size() && is_alive(others.begin + lane, q_head));
    const bool by_queries = params_.by_queries();
    const Strides& strides = params_.others.strides;
    const int column = first_column() + lane % 8 * 8;
    const int64_t first =
        column + offset_of(strides, by_queries ? sequence_.k_slab : sequence_.q_slab, others.begin,
                           by_queries ? params_.inputs.group_size.quotient(q_head) : q_head);
    tile::Chunk chunks[kCell / 4];
    ATTENTILE_UNROLL
    for (int four = 0; four < kCell / 4; ++four) {
      const int row = 4 * four + lane / 8;
      ptx::load_if((alive >> row & 1U) != 0 && column < params_.gradient.first.columns,
                   chunks[four].words,
                   reinterpret_cast<uintptr_t>(params_.others.data) +
                       (first + row * strides.token) * sizeof(Element));
    }
    ptx::sync_warp();
    ATTENTILE_UNROLL
    for (int four = 0; four < kCell / 4; ++four) {
      *shared().others[warp_].chunk(4 * four + lane / 8, lane % 8) = chunks[four];
    }
    ptx::sync_warp();
  }

  ATTENTILE_DEVICE void multiply(int cell) {
    const int lane = ptx::lane_index();
    ATTENTILE_UNROLL
    for (int half = 0; half < kHalves; ++half) {
      const uint16_t* row = shared().factors[cell][half * tile::kWarpRows + lane % 16];
      tile::Operand<Element, kCell> factors;
      ATTENTILE_UNROLL
      for (int step = 0; step < factors.kSteps; ++step) {
        ptx::load_matrices(factors.words[step], &row[16 * step + lane / 16 * 8]);
      }
      tile::warp_a_b<false>(sums_[half], factors, shared().others[warp_], 0);
    }
  }

  ATTENTILE_DEVICE void store() {
    const RowOutput& gradient = params_.gradient.first;
    const int32_t slab = params_.by_queries() ? sequence_.q_slab : sequence_.k_slab;
    const float scale = params_.makes == Makes::kValues ? 1 : params_.inputs.score.scale;
    const int columns = greater(gradient.columns - first_column(), 0);
    ATTENTILE_UNROLL
    for (int i = 0; i < kHalves * tile::kThreadRows; ++i) {
      const int32_t row = rows_.begin + LogitTile::query_offset(i);
      Element* const target =
          static_cast<Element*>(gradient.tensor.data) + (columns > 0 ? first_column() : 0) +
          offset_of(gradient.tensor.strides, slab, lesser(row, rows_.end - 1), head_);
      tile::store_row(target, row < rows_.end ? columns : 0, sums_[i / 2], i % 2, scale);
    }
  }

  const WideGradientParams& params_;
  Sequence sequence_;
  int32_t head_;
  Range rows_;
  int warp_ = tile::warp_index();
  tile::Accumulator<tile::kPanelColumns> sums_[kHalves]{};
};

template <class Element>
ATTENTILE_KERNEL(kThreads)
void write_wide_gradient(const ATTENTILE_GRID_CONSTANT WideGradientParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  clear_unused_rows(params.by_queries() ? params.queries : params.keys, params.batch,
                    params.gradient, ptx::block_index() * kWarps + tile::warp_index(),
                    ptx::block_count() * kWarps);
  for (int64_t work = ptx::block_index(); work < params.works(); work += ptx::block_count()) {
    const auto batch = static_cast<int32_t>(work / params.spread / params.gradient.heads);
    const auto head = static_cast<int32_t>(work / params.spread % params.gradient.heads);
    const Extent queries = params.queries.extent(batch);
    const Extent keys = params.keys.extent(batch);
    if (const uint32_t errors = queries.errors | keys.errors;
        errors != 0 && params.error_flag != nullptr) {
      ptx::atomic_or(params.error_flag, errors);
    }
    const int32_t length = params.by_queries() ? queries.length : keys.length;
    for (auto first = static_cast<int32_t>(work % params.spread) * kCell; first < length;
         first += params.spread * kCell) {
      OwnedRows<Element>(params, make_sequence(batch, queries, keys), head,
                         {first, lesser(first + kCell, length)})
          .run();
    }
  }
}

Status launch_gradient(ptx::Launch launch, const BackwardCall& call, Makes makes) {
  constexpr int32_t kUnevenness = 4;  // a packed sequence this much over the mean is still spread
  const auto& [problem, tensors, gradients, rows] = call;
  WideGradientParams params{
      .inputs = logit_inputs(call),
      .makes = makes,
      .band = Band::transposed(problem),
      .queries = query_lengths(problem, tensors),
      .keys = key_lengths(problem, tensors),
      .others = tensors.q,
      .gradient = {narrow(problem.k_heads), {gradients.d_k, narrow(problem.head_dim)}, {}, {}},
      .batch = narrow(problem.batch),
      .spread = 0,
      .error_flag = tensors.error_flag};
  if (makes == Makes::kQueries) {
    params.band = Band(problem);
    params.others = tensors.k;
    params.gradient.heads = narrow(problem.q_heads);
    params.gradient.first.tensor = gradients.d_q;
  } else if (makes == Makes::kValues) {
    params.others = gradients.d_out;
    params.gradient.first = {gradients.d_v, narrow(problem.value_dim)};
  }
  const Lengths& side = params.by_queries() ? params.queries : params.keys;
  const int32_t mean = side.tokens / (side.starts != nullptr ? greater(params.batch, 1) : 1);
  params.spread = clamped(ceil_div(lesser(side.max_length, side.tokens), kCell), 1,
                          kUnevenness * (mean / kCell + 1));
  // Without query heads, no key has a group to add up.
  if (problem.q_heads == 0) params.queries = {nullptr, nullptr, 0, 0, 0};

  launch.threads = kThreads;
  launch.shared_bytes = sizeof(WideGradientShared<Bf16>);
  return problem.dtype == ATTENTILE_DTYPE_BF16
             ? ptx::launch<write_wide_gradient<Bf16>>(launch, params)
             : ptx::launch<write_wide_gradient<Fp16>>(launch, params);
}

}  // namespace

Status launch_wide_statistics(ptx::Launch launch, attentile_dtype dtype,
                              const WideStatisticsParams& params) {
  if (params.rows.count == 0) return {};
  launch.blocks = ceil_div<int64_t>(params.rows.count, kStatisticsWarps);
  launch.threads = kStatisticsThreads;
  return dtype == ATTENTILE_DTYPE_BF16 ? ptx::launch<write_wide_statistics<Bf16>>(launch, params)
                                       : ptx::launch<write_wide_statistics<Fp16>>(launch, params);
}

Status launch_wide_gradients(ptx::Launch launch, const BackwardCall& call) {
  const auto& [problem, tensors, gradients, rows] = call;
  ATTENTILE_TRY(launch_wide_statistics(launch, problem.dtype,
                                       {.rows = rows,
                                        .slab_tokens = narrow(problem.q_tokens),
                                        .heads = narrow(problem.q_heads),
                                        .columns = narrow(problem.value_dim),
                                        .out = {tensors.out.data, tensors.out.strides},
                                        .lse = {tensors.lse.data, tensors.lse.strides},
                                        .d_out = gradients.d_out,
                                        .d_lse = gradients.d_lse}));
  for (const Makes makes : {Makes::kQueries, Makes::kKeys, Makes::kValues}) {
    ATTENTILE_TRY(launch_gradient(launch, call, makes));
  }
  return {};
}

}  // namespace attentile::gpu
