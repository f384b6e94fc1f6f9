// This back end's instantiations of NSA's kernels whose rows are queries or entries.
#include "gpu/nsa_selection.h"
#include "gpu/nsa_weigher.h"

namespace attentile::gpu::portable {

Status launch_weigher(ptx::Launch launch, NsaVariant variant, const SelectParams& params) {
  return launch_weigher_on<false>(launch, variant, params);
}

Status launch_selection(ptx::Launch launch, NsaVariant variant, const SelectionParams& params) {
  return launch_selection_on<false, false>(launch, variant, params);
}

Status launch_selection_d_q(ptx::Launch launch, NsaVariant variant, const SelectionParams& params) {
  return launch_selection_on<false, true>(launch, variant, params);
}

}  // namespace attentile::gpu::portable
