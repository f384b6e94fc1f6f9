// write_cache on the GPU. A warp takes one of MLA's keys, with an octet to each group that shares a
// scale, or four of the indexer's, or the strips of one of V4's. A decoding step is bound by the
// chain of reads from position to angles, which the norm runs under, and a prefill by memory.
#include <cstdint>
#include <memory>
#include <string>

#include "core/append.h"
#include "core/entry_cache.h"
#include "core/preparation.h"
#include "portable/chunk.h"
#include "portable/elementwise.h"
#include "portable/grid.h"
#include "portable/octet.h"
#include "portable/strip.h"
#include "ptx/driver.h"
#include "ptx/global.h"
#include "ptx/thread.h"

namespace attentile::gpu::portable {
namespace {

constexpr int kBlockThreads = 128;

struct Params {
  WriteTensors tensors;
  SlotMap map;
  RotaryTable table;
  int32_t tokens;
  attentile_write_format format;
  float norm_eps;
  bool fp32_norm;
  bool index_interleaved;
  bool tight_scales;
  EntryCache entries;  // for V4's formats
};

// A lane's part of 128 channels. Only the low half may be split for RoPE.
struct Group {
  Values low;
  Values high;
};

// A group as it is loaded, so that all loads are under way before any is waited for.
template <class Element, bool kInterleaved>
class LoadedGroup {
 public:
  ATTENTILE_DEVICE LoadedGroup(const void* data, bool is_fp32, int64_t first) {
    if (data == nullptr) return;
    low_.template load<kInterleaved>(data, is_fp32, first);
    high_.template load<true>(data, is_fp32, first + kRopeChannels);
  }

  // Zeros if the tensor is absent.
  ATTENTILE_DEVICE Group values() const { return {low_.values(), high_.values()}; }

 private:
  Constants<Element> low_;
  Constants<Element> high_;
};

// Calls change(value, the same channel of `other`) on each of the group's values.
template <class Change>
ATTENTILE_DEVICE void update(Group& group, const Group& other, const Change& change) {
  ATTENTILE_UNROLL
  for (int i = 0; i < kWideChunk; ++i) {
    change(group.low.at[i], other.low.at[i]);
    change(group.high.at[i], other.high.at[i]);
  }
}

template <int kLanes, class Term>
ATTENTILE_DEVICE float sum_over(const Group& group, const Term& term) {
  float sum = 0;
  ATTENTILE_UNROLL
  for (int i = 0; i < kWideChunk; ++i) sum += term(group.low.at[i]) + term(group.high.at[i]);
  ATTENTILE_UNROLL
  for (int mask = 1; mask < kLanes; mask *= 2) sum += ptx::shuffle_xor(sum, mask);
  return sum;
}

// `kLanes` lanes hold the row.
template <int kLanes>
ATTENTILE_DEVICE void apply_rms_norm(Group& group, const Group& weights, float eps) {
  const float squares = sum_over<kLanes>(group, [](float value) { return value * value; });
  const float factor = inverse_root_mean(squares, kLanes * 2 * kWideChunk, eps);
  update(group, weights, [&](float& value, float weight) { value = value * factor * weight; });
}

ATTENTILE_DEVICE Share<Fp8> codes_of(Values share, float scale) {
  ATTENTILE_UNROLL
  for (float& value : share.at) value = unscaled(value, scale);
  return share_of<Fp8>(share);
}

ATTENTILE_DEVICE void store_scale(void* cache, int64_t byte, float scale) {
  ptx::store_if(lane_in_octet() == 0, static_cast<float*>(cache) + byte / 4, scale);
}

ATTENTILE_DEVICE Placement find_placement(const Params& params, int32_t token) {
  const Placement placement = params.map.find(token);
  uint32_t* flag = params.tensors.error_flag;
  if (placement.errors != 0 && flag != nullptr && lane_in_octet() == 0) {
    ptx::atomic_or(flag, placement.errors);
  }
  return placement;
}

// `first` is the octet's first channel.
ATTENTILE_DEVICE void store_sparse(const Params& params, int64_t slot, int first,
                                   const Group& latent, const Values& rope) {
  void* cache = params.tensors.cache.data;
  const float largest = largest_magnitude(latent.low, latent.high);
  const auto store_codes = [&](float scale, const Share<Fp8>& low, const Share<Fp8>& high) {
    store_share(cache, slot + first, low);
    store_share(cache, slot + first + kRopeChannels, high);
    store_scale(cache, slot + SparseFormat::kScalesAt + 4 * octet_in_warp(), scale);
  };
  if (params.tight_scales) {
    const float scale = tight_scale(largest);
    store_codes(scale, codes_of(latent.low, scale), codes_of(latent.high, scale));
  } else {
    const auto [scale, inverse] = power_of_two_scale(largest);
    store_codes(scale, share_of<Fp8>(times(latent.low, inverse)),
                share_of<Fp8>(times(latent.high, inverse)));
  }
  if (first == 0) store_share(cache, (slot + SparseFormat::kRopeAt) / 2, share_of<Bf16>(rope));
}

template <class Element>
ATTENTILE_DEVICE void write_mla_key(const Params& params, int32_t token) {
  const WriteTensors& tensors = params.tensors;
  const int first = octet_in_warp() * kScaleGroupChannels;
  const LoadedGroup<Element, true> weights(tensors.norm_weight, params.fp32_norm, first);
  const LoadedGroup<Element, true> k(tensors.k.data, false,
                                     token * tensors.k.strides.token + first);
  const auto k_rope =
      load_share<Element>(tensors.k_rope.data, token * tensors.k_rope.strides.token);
  const Placement placement = find_placement(params, token);
  if (!placement.is_written) return;
  Constants<Element> angles;
  params.table.load_angles(placement.position, angles);
  Group latent = k.values();
  if (tensors.norm_weight != nullptr) {
    apply_rms_norm<kWarpLanes>(latent, weights.values(), params.norm_eps);
  }
  const Values rope = turned(values_of(k_rope), angles.values());

  void* cache = tensors.cache.data;
  const SlotPlace& place = placement.place;
  const int64_t slot = offset_of(tensors.cache.strides, place.page, place.token, 0);
  const auto store_as = [&](const auto& convert) {
    store_share(cache, slot + first, convert(latent.low));
    store_share(cache, slot + first + kRopeChannels, convert(latent.high));
    if (first == 0) store_share(cache, slot + kLatentChannels, convert(rope));
  };
  if (params.format == ATTENTILE_WRITE_SPARSE_MLA) {
    store_sparse(params, slot, first, latent, rope);
  } else if (params.format == ATTENTILE_WRITE_MLA_FP8) {
    const float scale = tensors.cache_scale != nullptr ? *tensors.cache_scale : 1;
    store_as([&](const Values& share) { return codes_of(share, scale); });
  } else {
    store_as([](const Values& share) { return share_of<Element>(share); });
  }
}

ATTENTILE_DEVICE void apply_layer_norm(Group& key, const Group& weights, const Group& biases,
                                       float eps) {
  const float mean = sum_over<kOctetLanes>(key, [](float value) { return value; }) / kIndexChannels;
  update(key, key, [&](float& value, float /*same*/) { value -= mean; });
  apply_rms_norm<kOctetLanes>(key, weights, eps);
  update(key, biases, [](float& value, float bias) { value += bias; });
}

// Octets that write nothing still take part in the shuffles.
template <class Element, bool kInterleaved>
ATTENTILE_DEVICE void write_index_key(const Params& params, int32_t own_token) {
  const WriteTensors& tensors = params.tensors;
  const int32_t token = lesser(own_token, params.tokens - 1);
  using Loaded = LoadedGroup<Element, kInterleaved>;
  const Loaded weights(tensors.norm_weight, params.fp32_norm, 0);
  const Loaded biases(tensors.norm_bias, params.fp32_norm, 0);
  const Loaded k(tensors.k.data, false, token * tensors.k.strides.token);
  const Placement placement = find_placement(params, token);
  Constants<Element> angles;
  if (placement.is_written) params.table.load_angles(placement.position, angles);
  Group key = k.values();
  if (tensors.norm_weight != nullptr) {
    apply_layer_norm(key, weights.values(), biases.values(), params.norm_eps);
  }
  key.low = turned<kInterleaved>(key.low, angles.values());
  const auto [scale, inverse] = power_of_two_scale(largest_magnitude(key.low, key.high));
  if (!placement.is_written || token != own_token) return;

  // Pages of an odd size are aligned to only 4 bytes.
  void* cache = tensors.cache.data;
  const int64_t codes = IndexFormat::codes(params.map.pages(), placement.place);
  store_runs<kInterleaved>(cache, codes, share_of<Fp8>(times(key.low, inverse)));
  store_runs<true>(cache, codes + kRopeChannels, share_of<Fp8>(times(key.high, inverse)));
  store_scale(cache, IndexFormat::scale(params.map.pages(), placement.place), scale);
}

template <class Element>
ATTENTILE_KERNEL(kBlockThreads)
void write_cache(const ATTENTILE_GRID_CONSTANT Params params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int32_t warp =
      ptx::block_index() * (kBlockThreads / kWarpLanes) + ptx::thread_index() / kWarpLanes;
  if (params.format != ATTENTILE_WRITE_INDEXER) {
    if (warp < params.tokens) write_mla_key<Element>(params, warp);
    return;
  }
  const int32_t token = warp * kWarpOctets + octet_in_warp();
  if (params.index_interleaved) return write_index_key<Element, true>(params, token);
  write_index_key<Element, false>(params, token);
}

template <class Element>
ATTENTILE_KERNEL(kBlockThreads)
void write_v4_cache(const ATTENTILE_GRID_CONSTANT Params params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const WriteTensors& tensors = params.tensors;
  const int32_t token =
      ptx::block_index() * (kBlockThreads / kWarpLanes) + ptx::thread_index() / kWarpLanes;
  if (token >= params.tokens) return;
  const attentile_dtype dtype = params.entries.dtype();
  const attentile_dtype norm_dtype = params.fp32_norm ? ATTENTILE_DTYPE_FP32 : dtype;
  const attentile_dtype rotary_dtype = params.table.is_fp32 ? ATTENTILE_DTYPE_FP32 : dtype;
  const bool normalises = tensors.norm_weight != nullptr;
  const Element* row =
      static_cast<const Element*>(tensors.k.data) + token * tensors.k.strides.token;
  LoadedQuad<Element> k[kMostStrips];
  LoadedPairs weights[kMostStrips];
  ATTENTILE_UNROLL
  for (int strip = 0; strip < kMostStrips; ++strip) {
    k[strip].load(row + quad_channel(strip));
    if (normalises) weights[strip].load(tensors.norm_weight, norm_dtype, quad_channel(strip));
  }
  const Placement placement = find_placement(params, token);
  if (!placement.is_written) return;
  LoadedPairs angles;
  angles.load_angles(tensors.rotary_table, rotary_dtype, placement.position);

  float squares = 0;
  ATTENTILE_UNROLL
  for (const auto& quad : k) squares += dot(quad.values(), quad.values());
  const float factor = inverse_root_mean(squares, V4Format::kChannels, params.norm_eps);
  ATTENTILE_UNROLL
  for (int strip = 0; strip < kMostStrips; ++strip) {
    Quad quad = k[strip].values();
    const Quad weight = weights[strip].values(norm_dtype);
    if (normalises) quad = quad_of([&](int i) { return quad.at[i] * factor * weight.at[i]; });
    if (strip == kMostStrips - 1) quad = turned(quad, angles.values(rotary_dtype));
    if (params.format == ATTENTILE_WRITE_V4_584_BYTES) {
      store_584_bytes(params.entries, placement.place, strip, quad);
    } else {
      store_quad<Element>(params.entries.plain_row(placement.place), quad_channel(strip), quad);
    }
  }
}

Status check_layouts(const WriteProblem& problem, const WriteTensors& tensors) {
  const attentile_dtype dtype = problem.dtype;
  ATTENTILE_TRY(check_row_alignment("k", tensors.k, dtype));
  ATTENTILE_TRY(check_row_alignment("k_rope", tensors.k_rope, dtype));
  ATTENTILE_TRY(check_row_alignment("rotary_table", tensors.rotary_table, problem.rotary_dtype));
  ATTENTILE_TRY(
      check_row_alignment("norm_weight", attentile_input{tensors.norm_weight, {}}, dtype));
  ATTENTILE_TRY(check_row_alignment("norm_bias", attentile_input{tensors.norm_bias, {}}, dtype));
  if (problem.format == ATTENTILE_WRITE_INDEXER || problem.format == ATTENTILE_WRITE_V4_584_BYTES) {
    return {};
  }
  return check_row_alignment("cache", tensors.cache, cache_dtype(problem));
}

class Plan final : public WritePlan {
 public:
  using WritePlan::WritePlan;

  std::string describe() const override { return describe_plan(problem().backend, "write_cache"); }

  Status run(const WriteTensors& tensors, const Stream& stream) const override {
    if (problem().tokens == 0) return {};
    ATTENTILE_TRY(check_layouts(problem(), tensors));
    const Params params{
        .tensors = tensors,
        .map = SlotMap(problem(), tensors),
        .table = {tensors.rotary_table, problem().rotary_dtype},
        .tokens = narrow(problem().tokens),
        .format = problem().format,
        .norm_eps = problem().norm_eps,
        .fp32_norm = problem().norm_dtype == ATTENTILE_DTYPE_FP32,
        .index_interleaved = problem().index_interleaved != 0,
        .tight_scales = problem().tight_scales != 0,
        .entries = {tensors.cache, problem().format, problem().dtype, problem().page_size}};
    const int token_lanes = problem().format == ATTENTILE_WRITE_INDEXER ? kOctetLanes : kWarpLanes;
    const ptx::Launch launch{
        .blocks = ceil_div<int64_t>(problem().tokens * token_lanes, kBlockThreads),
        .threads = kBlockThreads,
        .overlaps_previous = true,
        .stream = stream.cuda_stream};
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));
    const auto launch_from = [&]<class Element>(Element) {
      return is_v4(problem().format) ? ptx::launch<write_v4_cache<Element>>(launch, params)
                                     : ptx::launch<write_cache<Element>>(launch, params);
    };
    return problem().dtype == ATTENTILE_DTYPE_BF16 ? launch_from(Bf16{}) : launch_from(Fp16{});
  }
};

}  // namespace

Status plan_write_cache(const WriteProblem& problem, std::unique_ptr<WritePlan>& plan) {
  if (problem.dtype == ATTENTILE_DTYPE_FP32) {
    return unsupported("dtype is fp32; write_cache on the GPU takes bf16 or fp16");
  }
  ATTENTILE_TRY(Grid().fit(problem.backend, problem.device));
  plan = std::make_unique<Plan>(problem);
  return {};
}

}  // namespace attentile::gpu::portable
