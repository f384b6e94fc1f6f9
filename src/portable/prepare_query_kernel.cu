// prepare_query on the GPU. A warp takes up to four heads of one token, attention's or the
// indexer's, and asks for all their bytes before it uses any. A prefill is bound by memory.
//
// A small call, which does not fill the card, is bound by the chain of reads from position to
// angles. So it guesses the position and brings its inputs to L2 before the wait for the previous
// kernel, and afterwards needs one round of loads. It also gives each latent row a warp.
#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>

#include "core/append.h"
#include "core/preparation.h"
#include "portable/chunk.h"
#include "portable/elementwise.h"
#include "portable/grid.h"
#include "portable/octet.h"
#include "ptx/async_copy.h"
#include "ptx/driver.h"
#include "ptx/global.h"
#include "ptx/thread.h"

namespace attentile::gpu::portable {
namespace {

constexpr int kBlockThreads = 128;
constexpr int kBlockWarps = kBlockThreads / kWarpLanes;
constexpr int kPassChannels = kWarpLanes * kWideChunk;
constexpr int kLatentPasses = kLatentChannels / kPassChannels;

struct Params {
  PrepareTensors tensors;
  Positions positions;
  RotaryTable table;
  RotaryTable index_table;
  Divisor token_warps;  // MLA's, and then the indexer's
  int32_t warps;
  int32_t mla_warps;   // of one token
  int32_t warp_heads;  // of one of MLA's warps
  int32_t heads;
  int32_t index_heads;
  int32_t latent_dim;
  attentile_dtype weights_dtype;
  float weight_scale;
  bool to_fp8;
  bool index_interleaved;
  float norm_eps;  // V4's
};

struct Task {
  int32_t token;
  int32_t first_head;
  int32_t heads;

  ATTENTILE_DEVICE bool has_own_head() const { return octet_in_warp() < heads; }

  // The octet's head. An octet without one repeats the last, and stores nothing.
  ATTENTILE_DEVICE int own_head() const { return lesser(octet_in_warp(), heads - 1); }

  template <class Tensor>
  ATTENTILE_DEVICE auto* row(const Tensor& tensor, int element_bytes, int head) const {
    using Byte = std::conditional_t<std::is_same_v<Tensor, attentile_input>, const char, char>;
    return static_cast<Byte*>(tensor.data) +
           offset_of(tensor.strides, 0, token, first_head + head) * element_bytes;
  }
};

// Each lane of an octet asks for an eighth of the row.
ATTENTILE_DEVICE void prefetch_row(const char* row, int bytes) {
  ptx::prefetch_to_l2(row + lane_in_octet() * (bytes / kOctetLanes));
}

// Finds a token's angles. A small call guesses the position while the previous kernel still runs.
template <class Element, bool kIsSmall>
class AngleFinder {
 public:
  ATTENTILE_DEVICE AngleFinder(const Params& params, const RotaryTable& table, int32_t token)
      : params_(params), table_(table), token_(token) {
    if constexpr (kIsSmall) guess_ = ptx::peek(params.positions.numbers.low_word(token));
  }

  // Waits for the previous kernel, and asks for the guessed angles.
  ATTENTILE_DEVICE void start() {
    const bool has_guess = kIsSmall && params_.positions.holds(guess_);
    const int row_bytes = kRopeChannels * (table_.is_fp32 ? sizeof(float) : sizeof(Element));
    if (has_guess) prefetch_row(table_.row(guess_), row_bytes);
    ptx::wait_for_previous_kernel();
    ptx::allow_next_kernel();
    if (has_guess) table_.load_angles(guess_, angles_);
  }

  // False for a position outside the tables.
  ATTENTILE_DEVICE bool find() {
    const int32_t position = params_.positions.numbers[token_];
    if (!params_.positions.holds(position)) {
      uint32_t* flag = params_.tensors.error_flag;
      if (flag != nullptr) ptx::atomic_or(flag, ATTENTILE_BAD_ROTARY_POSITION);
      return false;
    }
    if (!kIsSmall || position != guess_) table_.load_angles(position, angles_);
    return true;
  }

  ATTENTILE_DEVICE Values angles() const { return angles_.values(); }

 private:
  const Params& params_;
  const RotaryTable& table_;
  int32_t token_;
  int32_t guess_ = -1;
  Constants<Element> angles_;
};

template <class Element, class Stored, bool kIsSmall>
ATTENTILE_DEVICE void prepare_mla_heads(const Params& params, const Task& task) {
  constexpr int kMostHeads = kIsSmall ? 1 : kWarpOctets;
  const PrepareTensors& tensors = params.tensors;
  AngleFinder<Element, kIsSmall> finder(params, params.table, task.token);
  const int latent_heads = params.latent_dim > 0 ? task.heads : 0;
  const int channel = lane_in_warp() * kWideChunk;
  const char* rope_row = task.row(tensors.q_rope, sizeof(Element), task.own_head());
  const char* latent_row = task.row(tensors.q_latent, sizeof(Element), 0);
  char* out_row = task.row(tensors.out, sizeof(Stored), 0);
  if constexpr (kIsSmall) {
    prefetch_row(rope_row, kRopeChannels * sizeof(Element));
    if (latent_heads > 0) prefetch_row(latent_row, kLatentChannels * sizeof(Element));
  }
  finder.start();

  Share<Element> latent[kMostHeads][kLatentPasses];
  ATTENTILE_UNROLL
  for (int head = 0; head < kMostHeads; ++head) {
    if (head >= latent_heads) continue;
    ATTENTILE_UNROLL
    for (int pass = 0; pass < kLatentPasses; ++pass) {
      latent[head][pass] = load_eight<Element>(
          latent_row, head * tensors.q_latent.strides.head + channel + pass * kPassChannels);
    }
  }
  const auto rope = load_share<Element>(rope_row);
  const float scale = tensors.q_scale != nullptr ? *tensors.q_scale : 1;
  if (!finder.find()) return;

  constexpr bool kToFp8 = std::is_same_v<Stored, Fp8>;
  const float factor = kToFp8 ? inverse_query_scale(scale) : 1;
  const int64_t head_stride = tensors.out.strides.head;
  ATTENTILE_UNROLL
  for (int head = 0; head < kMostHeads; ++head) {
    if (head >= latent_heads) continue;
    ATTENTILE_UNROLL
    for (int pass = 0; pass < kLatentPasses; ++pass) {
      const int64_t offset = head * head_stride + channel + pass * kPassChannels;
      if constexpr (kToFp8) {
        store_eight(out_row, offset, share_of<Fp8>(times(values_of(latent[head][pass]), factor)));
      } else {
        store_eight(out_row, offset, latent[head][pass]);
      }
    }
  }
  if (!task.has_own_head()) return;
  store_share(out_row, task.own_head() * head_stride + params.latent_dim,
              share_of<Stored>(times(turned(values_of(rope), finder.angles()), factor)));
}

// The last octet's second pass is a head's rotary part.
template <class Element, bool kIsSmall>
ATTENTILE_DEVICE void prepare_v4_heads(const Params& params, const Task& task) {
  constexpr int kMostHeads = kIsSmall ? 1 : kWarpOctets;
  const PrepareTensors& tensors = params.tensors;
  AngleFinder<Element, kIsSmall> finder(params, params.table, task.token);
  const bool turns = octet_in_warp() == kWarpOctets - 1;
  const int channel = lane_in_warp() * kWideChunk;
  const auto source = [&](int head, int pass) {
    const bool is_rope = pass == 1 && turns;
    const int first = is_rope ? first_channel<true>(0) : channel + pass * kPassChannels;
    const char* row = is_rope ? task.row(tensors.q_rope, sizeof(Element), head)
                              : task.row(tensors.q_latent, sizeof(Element), head);
    return row + first * sizeof(Element);
  };
  if constexpr (kIsSmall) ptx::prefetch_to_l2(source(0, lane_in_warp() % kLatentPasses));
  finder.start();

  Share<Element> given[kMostHeads][kLatentPasses];
  ATTENTILE_UNROLL
  for (int head = 0; head < kMostHeads; ++head) {
    ATTENTILE_UNROLL
    for (int pass = 0; pass < kLatentPasses; ++pass) {
      if (head < task.heads) given[head][pass] = load_eight<Element>(source(head, pass), 0);
    }
  }
  if (!finder.find()) return;

  const Values angles = finder.angles();
  ATTENTILE_UNROLL
  for (int head = 0; head < kMostHeads; ++head) {
    if (head >= task.heads) continue;
    const Values low = values_of(given[head][0]);
    Values high = values_of(given[head][1]);
    float squares = 0;
    ATTENTILE_UNROLL
    for (int i = 0; i < kWideChunk; ++i) {
      squares = ptx::fma(low.at[i], low.at[i], ptx::fma(high.at[i], high.at[i], squares));
    }
    const float factor =
        inverse_root_mean(sum_over_warp(squares), V4Format::kChannels, params.norm_eps);
    high = times(high, factor);
    if (turns) high = turned(high, angles);
    char* out_row = task.row(tensors.out, sizeof(Element), head);
    store_eight(out_row, channel, share_of<Element>(times(low, factor)));
    store_eight(out_row, channel + kPassChannels, share_of<Element>(high));
  }
}

// As bits, since a conversion here would hold up the loads that follow.
ATTENTILE_DEVICE uint32_t load_weight(const void* weight, attentile_dtype dtype) {
  return dtype == ATTENTILE_DTYPE_FP32 ? *static_cast<const uint32_t*>(weight)
                                       : *static_cast<const uint16_t*>(weight);
}

ATTENTILE_DEVICE float weight_of(uint32_t bits, attentile_dtype dtype) {
  const auto half = static_cast<uint16_t>(bits);
  if (dtype == ATTENTILE_DTYPE_FP32) return ptx::float_of(bits);
  return dtype == ATTENTILE_DTYPE_BF16 ? ptx::to_float(Bf16{half}) : ptx::to_float(Fp16{half});
}

// RoPE turns the 64 channels from kRopeAt.
template <class Element, bool kInterleaved, bool kIsSmall, int kRopeAt = 0>
ATTENTILE_DEVICE void prepare_index_heads(const Params& params, const Task& task) {
  constexpr int kRestAt = kRopeChannels - kRopeAt;
  const PrepareTensors& tensors = params.tensors;
  AngleFinder<Element, kIsSmall> finder(params, params.index_table, task.token);
  const int head = task.own_head();
  const char* row = task.row(tensors.index_q, sizeof(Element), head);
  const char* weight_in =
      task.row(tensors.index_weights, element_bytes(params.weights_dtype), head);
  char* out_row = task.row(tensors.index_q_out, sizeof(Fp8), head);
  char* weight_out = task.row(tensors.index_weights_out, sizeof(float), head);
  if constexpr (kIsSmall) {
    prefetch_row(row, kIndexChannels * sizeof(Element));
    ptx::prefetch_to_l2(weight_in);
  }
  finder.start();

  const auto given_rope = load_share<Element, kInterleaved>(row, kRopeAt);
  const auto given_rest = load_share<Element>(row, kRestAt);
  const uint32_t weight = load_weight(weight_in, params.weights_dtype);
  if (!finder.find()) return;

  const Values rope = turned<kInterleaved>(values_of(given_rope), finder.angles());
  const Values rest = values_of(given_rest);
  const auto [scale, inverse] = power_of_two_scale(largest_magnitude(rope, rest));
  if (!task.has_own_head()) return;
  store_share<kInterleaved>(out_row, kRopeAt, share_of<Fp8>(times(rope, inverse)));
  store_share(out_row, kRestAt, share_of<Fp8>(times(rest, inverse)));
  ptx::store_if(lane_in_octet() == 0, reinterpret_cast<float*>(weight_out),
                weight_of(weight, params.weights_dtype) * scale * params.weight_scale);
}

template <class Element, bool kIsSmall, bool kIsV4>
ATTENTILE_KERNEL(kMultiprocessorThreads)
void prepare_query(const ATTENTILE_GRID_CONSTANT Params params) {
  const int32_t warp = ptx::block_index() * kBlockWarps + ptx::thread_index() / kWarpLanes;
  if (warp >= params.warps) return;
  const int32_t token = params.token_warps.quotient(warp);
  const int32_t part = params.token_warps.remainder(warp);
  if (part < params.mla_warps) {
    const int32_t first = part * params.warp_heads;
    const Task task{token, first, lesser(params.warp_heads, params.heads - first)};
    if constexpr (kIsV4) {
      return prepare_v4_heads<Element, kIsSmall>(params, task);
    } else {
      if (params.to_fp8) return prepare_mla_heads<Element, Fp8, kIsSmall>(params, task);
      return prepare_mla_heads<Element, Element, kIsSmall>(params, task);
    }
  }
  const int32_t first = (part - params.mla_warps) * kWarpOctets;
  const Task task{token, first, lesser(kWarpOctets, params.index_heads - first)};
  if constexpr (kIsV4) {
    prepare_index_heads<Element, true, kIsSmall, kIndexChannels - kRopeChannels>(params, task);
  } else {
    if (params.index_interleaved) return prepare_index_heads<Element, true, kIsSmall>(params, task);
    prepare_index_heads<Element, false, kIsSmall>(params, task);
  }
}

Status check_layouts(const PrepareProblem& problem, const PrepareTensors& tensors) {
  ATTENTILE_TRY(check_row_alignment("q_rope", tensors.q_rope, problem.dtype));
  ATTENTILE_TRY(check_row_alignment("q_latent", tensors.q_latent, problem.dtype));
  ATTENTILE_TRY(check_row_alignment("rotary_table", tensors.rotary_table, problem.rotary_dtype));
  ATTENTILE_TRY(check_row_alignment("out", tensors.out, problem.out_dtype));
  ATTENTILE_TRY(check_row_alignment("index_q", tensors.index_q, problem.dtype));
  ATTENTILE_TRY(check_row_alignment("index_rotary_table", tensors.index_rotary_table,
                                    problem.index_rotary_dtype));
  return check_row_alignment("index_q_out", tensors.index_q_out, ATTENTILE_DTYPE_FP8_E4M3);
}

int64_t count_token_warps(const PrepareProblem& problem, int64_t warp_heads) {
  return ceil_div(problem.heads, warp_heads) + ceil_div<int64_t>(problem.index_heads, kWarpOctets);
}

class Plan final : public PreparePlan {
 public:
  Plan(const PrepareProblem& problem, const Grid& grid) : PreparePlan(problem) {
    const int32_t fewest_heads = problem.latent_dim > 0 ? 1 : kWarpOctets;
    const int64_t most_warps = problem.tokens * count_token_warps(problem, fewest_heads);
    is_small_ = most_warps <= grid.resident_threads() / kWarpLanes;
    warp_heads_ = is_small_ ? fewest_heads : kWarpOctets;
  }

  std::string describe() const override {
    return describe_plan(problem().backend, "prepare_query");
  }

  Status run(const PrepareTensors& tensors, const Stream& stream) const override {
    const int64_t token_warps = count_token_warps(problem(), warp_heads_);
    const int64_t warps = problem().tokens * token_warps;
    if (warps == 0) return {};
    ATTENTILE_TRY(check_layouts(problem(), tensors));
    const Params params{.tensors = tensors,
                        .positions = make_positions(problem(), tensors),
                        .table = {tensors.rotary_table, problem().rotary_dtype},
                        .index_table = {tensors.index_rotary_table, problem().index_rotary_dtype},
                        .token_warps = Divisor(narrow(token_warps)),
                        .warps = narrow(warps),
                        .mla_warps = ceil_div(narrow(problem().heads), warp_heads_),
                        .warp_heads = warp_heads_,
                        .heads = narrow(problem().heads),
                        .index_heads = narrow(problem().index_heads),
                        .latent_dim = narrow(problem().latent_dim),
                        .weights_dtype = problem().index_weights_dtype,
                        .weight_scale = static_cast<float>(problem().index_weight_scale),
                        .to_fp8 = problem().out_dtype == ATTENTILE_DTYPE_FP8_E4M3,
                        .index_interleaved = problem().index_interleaved != 0,
                        .norm_eps = problem().norm_eps};
    const ptx::Launch launch{.blocks = ceil_div<int64_t>(warps, kBlockWarps),
                             .threads = kBlockThreads,
                             .overlaps_previous = true,
                             .stream = stream.cuda_stream};
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));
    const auto launch_from = [&]<class Element>(Element) {
      if (problem().format == ATTENTILE_QUERY_V4) {
        return is_small_ ? ptx::launch<prepare_query<Element, true, true>>(launch, params)
                         : ptx::launch<prepare_query<Element, false, true>>(launch, params);
      }
      return is_small_ ? ptx::launch<prepare_query<Element, true, false>>(launch, params)
                       : ptx::launch<prepare_query<Element, false, false>>(launch, params);
    };
    return problem().dtype == ATTENTILE_DTYPE_BF16 ? launch_from(Bf16{}) : launch_from(Fp16{});
  }

 private:
  bool is_small_;
  int32_t warp_heads_;
};

}  // namespace

Status plan_prepare_query(const PrepareProblem& problem, std::unique_ptr<PreparePlan>& plan) {
  if (problem.dtype == ATTENTILE_DTYPE_FP32) {
    return unsupported("dtype is fp32; prepare_query on the GPU takes bf16 or fp16");
  }
  if (problem.tokens * count_token_warps(problem, kWarpOctets) >= kTokenLimit) {
    return unsupported("tokens times heads is too large; the GPU takes up to 2^32");
  }
  Grid grid;
  ATTENTILE_TRY(grid.fit(problem.backend, problem.device));
  plan = std::make_unique<Plan>(problem, grid);
  return {};
}

}  // namespace attentile::gpu::portable
