// append_kv on the GPU. A team of threads finds a new token's slot and moves its chunks there: K's
// heads, then V's. A decode step is bound by the chain of reads from length to page to slot, and a
// prefill by memory.
#include <cstdint>
#include <memory>
#include <string>
#include <type_traits>

#include "core/append.h"
#include "portable/chunk.h"
#include "portable/elementwise.h"
#include "portable/grid.h"
#include "ptx/driver.h"
#include "ptx/thread.h"

namespace attentile::gpu::portable {
namespace {

struct Side {
  AppendSide tensors;
  Divisor head_chunks;
  int32_t chunks;  // of one token
};

struct Params {
  AppendMap map;
  int64_t tokens;
  int32_t team_shift;  // a team has 2^this threads
  Side keys;
  Side values;
  Pairing pairing;
  attentile_input cos;
  attentile_input sin;
  bool fp32_tables;
  uint32_t* error_flag;
};

template <class Element, int kPairs>
ATTENTILE_DEVICE Floats<kPairs> load_angles(const Params& params, const attentile_input& table,
                                            int32_t position, int32_t channel) {
  const int64_t offset = position * table.strides.token + params.pairing.pair(channel);
  if (params.fp32_tables) return load_chunk<float, kPairs>(table.data, offset);
  return widened(load_chunk<Element, kPairs>(table.data, offset));
}

// `own` starts at `channel` of the row of k at `row`.
template <class Element, int kChannels>
ATTENTILE_DEVICE Floats<kChannels> rotate(const Params& params, const Floats<kChannels>& own,
                                          int64_t row, int32_t channel, int32_t position) {
  Floats<kChannels> turned;
  if constexpr (kChannels > 1) {
    if (params.pairing.interleaved) {
      const auto cos = load_angles<Element, kChannels / 2>(params, params.cos, position, channel);
      const auto sin = load_angles<Element, kChannels / 2>(params, params.sin, position, channel);
      ATTENTILE_UNROLL
      for (int i = 0; i < kChannels; ++i) {
        turned.at[i] = rotated(own.at[i], own.at[i ^ 1], i % 2 == 0, cos.at[i / 2], sin.at[i / 2]);
      }
      return turned;
    }
  }
  const auto partner = widened(load_chunk<Element, kChannels>(
      params.keys.tensors.source.data, row + params.pairing.partner(channel)));
  const auto cos = load_angles<Element, kChannels>(params, params.cos, position, channel);
  const auto sin = load_angles<Element, kChannels>(params, params.sin, position, channel);
  const bool is_first = params.pairing.is_first(channel);
  ATTENTILE_UNROLL
  for (int i = 0; i < kChannels; ++i) {
    turned.at[i] = rotated(own.at[i], partner.at[i], is_first, cos.at[i], sin.at[i]);
  }
  return turned;
}

template <class Element, class Stored, int kChannels, bool kIsKey>
ATTENTILE_DEVICE void move_chunk(const Params& params, const NewToken& token, int32_t chunk) {
  const Side& side = kIsKey ? params.keys : params.values;
  const auto& [source, cache, scales, width] = side.tensors;
  const int32_t head = side.head_chunks.quotient(chunk);
  const int32_t channel = side.head_chunks.remainder(chunk) * kChannels;
  const int64_t row = offset_of(source.strides, token.slab, token.token, head);
  const int64_t slot = offset_of(cache.strides, token.place.slab, token.place.token, head);
  const auto given = load_chunk<Element, kChannels>(source.data, row + channel);
  const bool turns = kIsKey && params.pairing.turns(channel);
  constexpr bool kToFp8 = std::is_same_v<Stored, Fp8>;
  if (!kToFp8 && !turns) return store_chunk(cache.data, slot + channel, given);

  Floats<kChannels> values = widened(given);
  if (turns) values = rotate<Element>(params, values, row, channel, token.position);
  if constexpr (kToFp8) {
    const float scale = cache_scale(scales, token.batch, head);
    ATTENTILE_UNROLL
    for (float& value : values.at) value = unscaled(value, scale);
  }
  store_chunk(cache.data, slot + channel, rounded<Stored>(values));
}

template <class Element, class Stored, int kChannels>
ATTENTILE_KERNEL(kMultiprocessorThreads)
void append_kv(const ATTENTILE_GRID_CONSTANT Params params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  uint32_t errors = 0;
  for (int64_t batch = grid_thread(); batch < params.map.batch_size(); batch += grid_threads()) {
    errors |= params.map.addition(static_cast<int32_t>(batch)).errors;
  }

  const int32_t team = 1 << params.team_shift;
  for (int64_t index = grid_thread() >> params.team_shift; index < params.tokens;
       index += grid_threads() >> params.team_shift) {
    const NewToken token = params.map.find(index);
    errors |= token.errors;
    if (!token.is_written) continue;
    int32_t chunk = ptx::thread_index() & (team - 1);
    ATTENTILE_NO_UNROLL
    for (; chunk < params.keys.chunks; chunk += team) {
      move_chunk<Element, Stored, kChannels, true>(params, token, chunk);
    }
    ATTENTILE_NO_UNROLL
    for (chunk -= params.keys.chunks; chunk < params.values.chunks; chunk += team) {
      move_chunk<Element, Stored, kChannels, false>(params, token, chunk);
    }
  }
  if (errors != 0 && params.error_flag != nullptr) ptx::atomic_or(params.error_flag, errors);
}

bool takes_wide_chunks(const AppendProblem& problem, const AppendTensors& tensors) {
  return (problem.head_dim | problem.value_dim | problem.rotary_dim / 2) % kWideChunk == 0 &&
         allows_wide_chunks(tensors.k, problem.dtype) &&
         allows_wide_chunks(tensors.v, problem.dtype) &&
         allows_wide_chunks(tensors.k_cache, problem.cache_dtype) &&
         allows_wide_chunks(tensors.v_cache, problem.cache_dtype) &&
         allows_wide_chunks(tensors.rotary_cos, problem.rotary_dtype) &&
         allows_wide_chunks(tensors.rotary_sin, problem.rotary_dtype);
}

class Plan final : public AppendPlan {
 public:
  Plan(const AppendProblem& problem, const Grid& grid) : AppendPlan(problem), grid_(grid) {}

  std::string describe() const override { return describe_plan(problem().backend, "append_kv"); }

  Status run(const AppendTensors& tensors, const Stream& stream) const override {
    if (problem().batch == 0) return {};
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));
    return takes_wide_chunks(problem(), tensors) ? launch<kWideChunk>(tensors, stream)
                                                 : launch<1>(tensors, stream);
  }

 private:
  Side make_side(const AppendSide& tensors, int32_t channels) const {
    const int32_t head_chunks = tensors.width / channels;
    return {tensors, Divisor(greater(head_chunks, 1)), narrow(problem().heads * head_chunks)};
  }

  // A small team finds its slot with less work, so teams grow past a warp only to fill the card.
  int32_t choose_team_shift(int64_t tokens, int32_t chunks) const {
    constexpr int kWarpThreads = 32;
    int32_t shift = 0;
    while (1 << shift < lesser(chunks, kThreads) &&
           (1 << shift < kWarpThreads || tokens < grid_.resident_threads() >> shift)) {
      ++shift;
    }
    return shift;
  }

  template <int kChannels>
  Status launch(const AppendTensors& tensors, const Stream& stream) const {
    const int64_t tokens = token_count(problem());
    const Side keys = make_side(key_side(problem(), tensors), kChannels);
    const Side values = make_side(value_side(problem(), tensors), kChannels);
    const Params params{.map = AppendMap(problem(), tensors),
                        .tokens = tokens,
                        .team_shift = choose_team_shift(tokens, keys.chunks + values.chunks),
                        .keys = keys,
                        .values = values,
                        .pairing = make_pairing(problem()),
                        .cos = tensors.rotary_cos,
                        .sin = tensors.rotary_sin,
                        .fp32_tables = problem().rotary_dtype == ATTENTILE_DTYPE_FP32,
                        .error_flag = tensors.error_flag};
    const int64_t threads = lesser<int64_t>(tokens, kTokenLimit) << params.team_shift;
    const ptx::Launch launch = grid_.launch(greater(threads, problem().batch), stream);
    const auto launch_from = [&]<class Element>(Element) {
      return problem().cache_dtype == ATTENTILE_DTYPE_FP8_E4M3
                 ? ptx::launch<append_kv<Element, Fp8, kChannels>>(launch, params)
                 : ptx::launch<append_kv<Element, Element, kChannels>>(launch, params);
    };
    return problem().dtype == ATTENTILE_DTYPE_BF16 ? launch_from(Bf16{}) : launch_from(Fp16{});
  }

  Grid grid_;
};

}  // namespace

Status plan_append(const AppendProblem& problem, std::unique_ptr<AppendPlan>& plan) {
  if (problem.dtype == ATTENTILE_DTYPE_FP32) {
    return unsupported("dtype is fp32; append_kv on the GPU takes bf16 or fp16");
  }
  Grid grid;
  ATTENTILE_TRY(grid.fit(problem.backend, problem.device));
  plan = std::make_unique<Plan>(problem, grid);
  return {};
}

}  // namespace attentile::gpu::portable
