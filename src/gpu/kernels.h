// What each GPU back end brings to the plans that they share: the kernels that multiply.
#pragma once

#include <span>

#include "core/status.h"
#include "core/two_segment.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

struct BackwardKernel;
struct DecodeKernel;
struct ForwardKernel;
struct Fp8Kernel;
struct IndexerParams;
struct KeyGradientParams;
struct NsaVariant;
struct SelectionParams;
struct SelectParams;
struct SparseBackwardParams;
struct SparseKernel;

// Each fills in the launch's threads and shared memory.
template <class Params>
using Launcher = Status(ptx::Launch launch, const Params& params);
template <class Params>
using NsaLauncher = Status(ptx::Launch launch, NsaVariant variant, const Params& params);

struct Kernels {
  // The rows of the back end's kernels.cmake.
  std::span<const ForwardKernel* const> forward;
  std::span<const BackwardKernel* const> backward;
  std::span<const DecodeKernel* const> decode;
  std::span<const Fp8Kernel* const> fp8;
  std::span<const SparseKernel* const> sparse;

  Launcher<IndexerParams>* indexer;
  NsaLauncher<SelectParams>* weigher;
  NsaLauncher<SelectionParams>* selection;
  NsaLauncher<SelectionParams>* selection_d_q;
  NsaLauncher<KeyGradientParams>* key_products;
  Launcher<SparseBackwardParams>* terms;
  TwoSegmentPlan::Planner* plan_two_segment;
};

const Kernels& kernels_of(attentile_backend backend);

namespace hopper {
const Kernels& kernels();
Launcher<IndexerParams> launch_indexer;
NsaLauncher<SelectParams> launch_weigher;
NsaLauncher<SelectionParams> launch_selection;
NsaLauncher<SelectionParams> launch_selection_d_q;
NsaLauncher<KeyGradientParams> launch_key_products;
Launcher<SparseBackwardParams> launch_terms;
TwoSegmentPlan::Planner plan_two_segment;
}  // namespace hopper

namespace portable {
const Kernels& kernels();
Launcher<IndexerParams> launch_indexer;
NsaLauncher<SelectParams> launch_weigher;
NsaLauncher<SelectionParams> launch_selection;
NsaLauncher<SelectionParams> launch_selection_d_q;
NsaLauncher<KeyGradientParams> launch_key_products;
Launcher<SparseBackwardParams> launch_terms;
TwoSegmentPlan::Planner plan_two_segment;
}  // namespace portable

}  // namespace attentile::gpu
