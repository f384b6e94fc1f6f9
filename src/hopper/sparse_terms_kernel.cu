#include <cstdint>

#include "gpu/device.h"
#include "gpu/sparse_backward_params.h"
#include "hopper/sparse_backward_terms.h"
#include "ptx/driver.h"

namespace attentile::gpu::hopper {
namespace {

template <class Element, int kWidth>
Status launch_terms_of(ptx::Launch launch, const SparseBackwardParams& params) {
  static_assert(sizeof(TermsShared<Element, kWidth>) <= kMostSharedBytes);
  launch.blocks = lesser<int64_t>(launch.blocks, params.works());
  launch.threads = 3 * tile::kWarpgroupThreads;
  launch.shared_bytes = sizeof(TermsShared<Element, kWidth>);
  return ptx::launch<write_terms<Element, kWidth>>(launch, params);
}

template <class Element>
Status launch_terms_of(const ptx::Launch& launch, const SparseBackwardParams& params) {
  return params.call.shape.head_dim == kLatentChannels
             ? launch_terms_of<Element, kLatentChannels>(launch, params)
             : launch_terms_of<Element, kLatentChannels + kRopeChannels>(launch, params);
}

}  // namespace

Status launch_terms(ptx::Launch launch, const SparseBackwardParams& params) {
  return params.call.shape.dtype == ATTENTILE_DTYPE_BF16 ? launch_terms_of<Bf16>(launch, params)
                                                         : launch_terms_of<Fp16>(launch, params);
}

}  // namespace attentile::gpu::hopper
