// Follows a sparse kernel whose lists were split. A block joins the parts of one row, with four
// channels to a thread. The order of the additions depends only on how many parts there are.
#include <cstdint>

#include "gpu/decode_results.h"
#include "gpu/sparse_params.h"
#include "ptx/driver.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/softmax.h"

namespace attentile::gpu {
namespace {

constexpr int kThreads = kLatentChannels / 4;

template <class Element, int kPartsInFlight>
ATTENTILE_KERNEL(kThreads)
void merge_sparse_parts(const ATTENTILE_GRID_CONSTANT SparseParams params) {
  const SparseTiling& tiling = params.tiling;
  const int32_t list = ptx::block_index() / tiling.heads;
  const int32_t head = ptx::block_index() % tiling.heads;
  const int32_t splits = tiling.splits.value();
  const auto* values = reinterpret_cast<const FourColumns*>(params.part_values);
  ptx::allow_next_kernel();  // all kernels before the sparse one have ended
  ptx::wait_for_previous_kernel();

  PartSums all;
  float largest = -kInfinity;
  ATTENTILE_NO_UNROLL
  for (int32_t first = 0; first < splits; first += kPartsInFlight) {
    all = join({all, join_some<kPartsInFlight>(splits - first, [&](int part) -> PartSums {
                  const int64_t row = tiling.part_row(list * splits + first + part, head);
                  const KeySums sums = params.part_sums[row];
                  largest = ptx::max(largest, sums.largest);
                  return {{sums.reference, sums.sum}, values[row * kThreads + ptx::thread_index()]};
                })});
  }

  const TokenPlace token = tiling.token(list);
  const float scale = params.results.finish<tile::FastMath>(
      token, head, {all.sums.reference, all.sums.sum, largest}, ptx::thread_index() == 0);
  store_four(params.results.output<Element>(token, head) + 4 * ptx::thread_index(), all.values,
             scale);
}

// Few parts mean many rows, whose blocks must be small to run at once.
template <class Element>
Status launch_merge(const ptx::Launch& launch, const SparseParams& params) {
  return params.tiling.splits.value() <= 8
             ? ptx::launch<merge_sparse_parts<Element, 4>>(launch, params)
             : ptx::launch<merge_sparse_parts<Element, 16>>(launch, params);
}

}  // namespace

Status launch_sparse_merge(ptx::Launch launch, attentile_dtype dtype, const SparseParams& params) {
  launch.threads = kThreads;
  return dtype == ATTENTILE_DTYPE_BF16 ? launch_merge<Bf16>(launch, params)
                                       : launch_merge<Fp16>(launch, params);
}

}  // namespace attentile::gpu
