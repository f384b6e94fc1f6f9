// Launches the kernels around the products of sparse attention's backward pass.
#include <cstdint>

#include "gpu/sparse_backward_params.h"
#include "gpu/sparse_backward_slots.h"
#include "ptx/driver.h"

namespace attentile::gpu {
namespace {

// A block takes a token, and a lane one pair of channels of every 16th head.
template <class Element>
ATTENTILE_KERNEL(kListThreads)
void turn_d_out(const ATTENTILE_GRID_CONSTANT SparseBackwardParams params) {
  const SparseBackwardCall& call = params.call;
  const TokenPlace token = call.shape.place(ptx::block_index());
  const int pair = ptx::lane_index();
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const int32_t position = TokenSlots(call.segments, token).position();
  if (position < 0) return;  // and nothing reads its rows
  const auto read = [&](int column) {
    return call.rotation.is_fp32() ? call.rotation.row<float>(position)[column]
                                   : ptx::to_float(call.rotation.row<Element>(position)[column]);
  };
  const OutputRotation::Angle angle{read(pair), -read(OutputRotation::kPairs + pair)};
  auto* const turned = reinterpret_cast<uint32_t*>(params.turned) + pair;
  for (int32_t head = ptx::thread_index() / tile::kWarpThreads; head < call.shape.heads;
       head += kListThreads / tile::kWarpThreads) {
    const Element* given =
        token.in<Element>(call.d_out, head) + OutputRotation::kFirstChannel + 2 * pair;
    const float even = ptx::to_float(given[0]);
    const float odd = ptx::to_float(given[1]);
    const int64_t row = int64_t{ptx::block_index()} * call.shape.heads + head;
    turned[row * OutputRotation::kPairs] =
        ptx::pack<Element>(angle.even(even, odd), angle.odd(odd, even));
  }
}

template <auto kKernel>
Status launch_threads(ptx::Launch launch, int64_t threads, const SparseBackwardParams& params) {
  launch.threads = kListThreads;
  launch.blocks = ceil_div<int64_t>(threads, kListThreads);
  return threads > 0 ? ptx::launch<kKernel>(launch, params) : Status();
}

}  // namespace

Status launch_d_out_turn(ptx::Launch launch, const SparseBackwardParams& params) {
  const int64_t threads = int64_t{params.call.shape.tokens} * kListThreads;
  return params.call.shape.dtype == ATTENTILE_DTYPE_BF16
             ? launch_threads<turn_d_out<Bf16>>(launch, threads, params)
             : launch_threads<turn_d_out<Fp16>>(launch, threads, params);
}

Status launch_list_inversion(ptx::Launch launch, const SparseBackwardParams& params,
                             bool deterministic) {
  const int64_t slots = params.call.shape.slots;
  const int64_t tokens = params.tokens;
  const int64_t entries = tokens * params.call.shape.entries;
  if (params.is_first_round) ATTENTILE_TRY(launch_threads<clear_counts>(launch, slots, params));
  ATTENTILE_TRY(launch_threads<count_entries>(launch, tokens * kListThreads, params));
  ATTENTILE_TRY(launch_threads<assign_places>(launch, slots, params));
  ATTENTILE_TRY(launch_threads<list_entries>(launch, entries, params));
  return deterministic ? launch_threads<sort_entries>(launch, entries, params) : Status();
}

Status launch_term_sums(ptx::Launch launch, const SparseBackwardParams& params) {
  constexpr int64_t kTeamsToAMultiprocessor = 64;  // several times what it holds at once
  const int64_t slots = params.call.shape.slots;
  if (slots == 0) return {};
  const int64_t teams = clamped(launch.blocks * kTeamsToAMultiprocessor,
                                ceil_div<int64_t>(slots, tile::kWarpThreads), slots);
  launch.threads = kSumThreads;
  launch.blocks = ceil_div<int64_t>(teams, kSumThreads / tile::kWarpThreads) *
                  ceil_div(params.call.shape.head_dim, kSumColumns);
  return params.call.shape.dtype == ATTENTILE_DTYPE_BF16
             ? ptx::launch<sum_terms<Bf16>>(launch, params)
             : ptx::launch<sum_terms<Fp16>>(launch, params);
}

}  // namespace attentile::gpu
