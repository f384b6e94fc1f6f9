// The passes over q's rows before and after the backward products. Memory bounds both.
//
// A warp takes a patch: a few consecutive tokens of one head, with 16 bytes of a row to a lane.
// Neighbouring warps take neighbouring heads. So together they sweep token-major tensors in order,
// while each touches whole sectors of the head-major workspace.
#include <bit>
#include <cinttypes>
#include <cstdint>

#include "gpu/backward_support.h"
#include "gpu/weights.h"
#include "ptx/driver.h"
#include "ptx/global.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace attentile::gpu {
namespace {

constexpr int kThreads = 1024;
constexpr int kWarps = kThreads / tile::kWarpThreads;
constexpr int kChunkElements = 8;
constexpr int kLaneRows = 4;  // a lane has loads in flight for all of them

struct alignas(16) Floats {
  float at[4];
};

// Tokens are counted through the whole batch, so that short sequences share a patch.
struct Patch {
  int32_t first_token;
  int32_t head;
};

struct Patches {
  int32_t count;
  int32_t tokens;
  Divisor slab_tokens;
  Divisor heads;
  int32_t row_chunks;
  int32_t lane_bits;  // a row has 2^lane_bits lanes, and at least kLaneRows

  ATTENTILE_HOST_DEVICE int32_t patch_tokens() const {
    return kLaneRows * tile::kWarpThreads >> lane_bits;
  }

  ATTENTILE_DEVICE int lane_chunk() const { return ptx::lane_index() & ((1 << lane_bits) - 1); }

  ATTENTILE_DEVICE int32_t lane_token(Patch patch, int row) const {
    return patch.first_token + ((row * tile::kWarpThreads + ptx::lane_index()) >> lane_bits);
  }

  // Tokens past the end stand for the last one, so that loads need no branch.
  ATTENTILE_DEVICE int64_t offset(const Strides& strides, int32_t token, int32_t head) const {
    token = lesser(token, tokens - 1);
    return offset_of(strides, slab_tokens.quotient(token), slab_tokens.remainder(token), head);
  }

  ATTENTILE_DEVICE int64_t workspace_row(int32_t token, int32_t head) const {
    return int64_t{head} * tokens + lesser(token, tokens - 1);
  }

  // From the last patch back. The products start at the first rows and end at the last, so each
  // side of them finds its neighbour's latest rows still in L2.
  template <class Visit>
  ATTENTILE_DEVICE void for_each_of_warp(Visit visit) const {
    for (int32_t index = count - 1 - ptx::block_index() * kWarps - tile::warp_index(); index >= 0;
         index -= ptx::block_count() * kWarps) {
      visit(Patch{heads.quotient(index) * patch_tokens(), heads.remainder(index)});
    }
  }
};

struct RowParams {
  Patches patches;
  BackwardRows rows;
  attentile_output out;
  attentile_output lse;
  attentile_input d_out;
  attentile_input d_lse;
  attentile_output d_q;
  float scale;
};

// d_out·out, of the lane's row whose number is the lane's chunk.
template <class Element>
ATTENTILE_DEVICE float output_product(const RowParams& params, Patch patch) {
  const Patches& patches = params.patches;
  const int chunk = patches.lane_chunk();
  const auto load = [&](const auto& tensor, int row) {
    const Element* start =
        static_cast<const Element*>(tensor.data) +
        patches.offset(tensor.strides, patches.lane_token(patch, row), patch.head);
    return reinterpret_cast<const tile::Chunk*>(start)[lesser(chunk, patches.row_chunks - 1)];
  };
  tile::Chunk out[kLaneRows];
  tile::Chunk d_out[kLaneRows];
  ATTENTILE_UNROLL
  for (int row = 0; row < kLaneRows; ++row) {
    out[row] = load(params.out, row);
    d_out[row] = load(params.d_out, row);
  }
  float sums[kLaneRows];
  ATTENTILE_UNROLL
  for (int row = 0; row < kLaneRows; ++row) {
    const float sum = dot<Element>(out[row], d_out[row]);
    sums[row] = chunk < patches.row_chunks ? sum : 0.0F;
  }
  ATTENTILE_NO_UNROLL
  for (int bit = 0; bit < patches.lane_bits; ++bit) {
    ATTENTILE_UNROLL
    for (float& sum : sums) sum += ptx::shuffle_xor(sum, 1 << bit);
  }
  float own = sums[0];
  ATTENTILE_UNROLL
  for (int row = 1; row < kLaneRows; ++row) own = chunk == row ? sums[row] : own;
  return own;
}

// The patches' rows tile the sums, whatever their layout.
ATTENTILE_DEVICE void clear_sums(const RowParams& params, Patch patch) {
  const Patches& patches = params.patches;
  const int32_t columns = params.rows.sum_columns;
  const int32_t tokens = lesser(patches.patch_tokens(), patches.tokens - patch.first_token);
  auto* sums = reinterpret_cast<Floats*>(
      params.rows.d_q_sums + patches.workspace_row(patch.first_token, patch.head) * columns);
  for (int i = ptx::lane_index(); i < tokens * columns / 4; i += tile::kWarpThreads) sums[i] = {};
}

template <class Element>
ATTENTILE_KERNEL(kThreads)
void write_row_statistics(const ATTENTILE_GRID_CONSTANT RowParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const Patches& patches = params.patches;
  patches.for_each_of_warp([&](Patch patch) {
    const int32_t token = patches.lane_token(patch, patches.lane_chunk() % kLaneRows);
    const auto load = [&](const auto& tensor) {
      const int64_t offset = patches.offset(tensor.strides, token, patch.head);
      return static_cast<const float*>(tensor.data)[offset];
    };
    const float lse = load(params.lse);
    const float d_lse = params.d_lse.data != nullptr ? load(params.d_lse) : 0.0F;
    const float delta = output_product<Element>(params, patch) - d_lse;
    if (patches.lane_chunk() < kLaneRows && token < patches.tokens) {
      params.rows.statistics[patches.workspace_row(token, patch.head)] = row_statistics(lse, delta);
    }
    if (params.rows.d_q_sums != nullptr) clear_sums(params, patch);
  });
}

// Two lanes share 16 columns. The even one has read fours 0 and 2 of them, and the odd one 1 and 3.
// Half of those sums belong to the other's chunk of d_q, so they trade.
template <class Element>
ATTENTILE_DEVICE tile::Chunk gather_chunk(const RowParams& params, const Floats (&fours)[2]) {
  const bool odd = ptx::lane_index() % 2 != 0;
  const bool by_matrices = params.rows.sums_order == SumsOrder::kByMatrices;
  const auto pair = [&](int four, int half) {
    const float* sums = &fours[four].at[2 * half];
    return ptx::pack<Element>(sums[0] * params.scale, sums[1] * params.scale);
  };
  tile::Chunk chunk;
  ATTENTILE_UNROLL
  for (int i = 0; i < 2; ++i) {
    const uint32_t for_even = by_matrices ? pair(0, i) : pair(i, 0);
    const uint32_t for_odd = by_matrices ? pair(1, i) : pair(i, 1);
    const uint32_t traded = ptx::shuffle_xor(odd ? for_even : for_odd, 1);
    const uint32_t of_even = odd ? traded : for_even;
    const uint32_t of_odd = odd ? for_odd : traded;
    chunk.words[2 * i] = by_matrices ? ptx::permute_bytes(of_even, of_odd, 0x5410) : of_even;
    chunk.words[2 * i + 1] = by_matrices ? ptx::permute_bytes(of_even, of_odd, 0x7632) : of_odd;
  }
  return chunk;
}

template <class Element>
ATTENTILE_KERNEL(kThreads)
void write_d_q(const ATTENTILE_GRID_CONSTANT RowParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const Patches& patches = params.patches;
  const int chunk = patches.lane_chunk();
  const bool swizzled = params.rows.sums_order == SumsOrder::kByMatrices;
  const int sixteen = lesser(chunk, patches.row_chunks - 1) / 2;
  patches.for_each_of_warp([&](Patch patch) {
    Floats fours[kLaneRows][2];
    ATTENTILE_UNROLL
    for (int row = 0; row < kLaneRows; ++row) {
      const int64_t place = patches.workspace_row(patches.lane_token(patch, row), patch.head);
      ATTENTILE_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int four = sixteen % 4 * 4 + 2 * i + chunk % 2;
        fours[row][i] = *reinterpret_cast<const Floats*>(
            params.rows.sums_of(place, sixteen / 4) +
            BackwardRows::swizzled_place(swizzled ? static_cast<uint32_t>(place) : 0, four));
      }
    }
    ATTENTILE_UNROLL
    for (int row = 0; row < kLaneRows; ++row) {
      const tile::Chunk gathered = gather_chunk<Element>(params, fours[row]);
      const int32_t token = patches.lane_token(patch, row);
      Element* d_q = static_cast<Element*>(params.d_q.data) +
                     patches.offset(params.d_q.strides, token, patch.head);
      ptx::store_if(token < patches.tokens && chunk < patches.row_chunks,
                    d_q + chunk * kChunkElements, gathered.words);
    }
  });
}

// Launches the kernel of the problem's type over rows of `columns` elements.
template <auto kBf16Kernel, auto kFp16Kernel>
Status launch_on_rows(ptx::Launch launch, const BackwardCall& call, int64_t columns) {
  const auto& [problem, tensors, gradients, rows] = call;
  if (rows.count == 0) return {};
  const auto narrow = [](int64_t checked) { return static_cast<int32_t>(checked); };
  const int64_t tokens = rows.count / problem.q_heads;
  const int32_t chunks = narrow(columns / kChunkElements);
  Patches patches{
      .count = 0,
      .tokens = narrow(tokens),
      .slab_tokens = Divisor(narrow(problem.q_tokens)),
      .heads = Divisor(narrow(problem.q_heads)),
      .row_chunks = chunks,
      .lane_bits = std::countr_zero(std::bit_ceil<uint32_t>(greater(chunks, kLaneRows)))};
  const int64_t count = ceil_div<int64_t>(tokens, patches.patch_tokens()) * problem.q_heads;
  if (greater(tokens, count) >= kTokenLimit) {
    return unsupported("q has %" PRId64 " tokens of %" PRId64
                       " heads, which is too many for one backward call; split the batch",
                       tokens, problem.q_heads);
  }
  patches.count = narrow(count);

  const RowParams params{patches,         rows,          tensors.out,  tensors.lse, gradients.d_out,
                         gradients.d_lse, gradients.d_q, problem.scale};
  launch.blocks = lesser(launch.blocks, ceil_div<int64_t>(count, kWarps));
  launch.threads = kThreads;
  launch.shared_bytes = 0;
  return problem.dtype == ATTENTILE_DTYPE_BF16 ? ptx::launch<kBf16Kernel>(launch, params)
                                               : ptx::launch<kFp16Kernel>(launch, params);
}

}  // namespace

Status launch_row_statistics(ptx::Launch launch, const BackwardCall& call) {
  return launch_on_rows<write_row_statistics<Bf16>, write_row_statistics<Fp16>>(
      launch, call, call.problem.value_dim);
}

Status launch_d_q_from_sums(ptx::Launch launch, const BackwardCall& call) {
  return launch_on_rows<write_d_q<Bf16>, write_d_q<Fp16>>(launch, call, call.problem.head_dim);
}

}  // namespace attentile::gpu
