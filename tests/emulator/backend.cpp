// The library's one exported symbol: the Hopper back end, running on the emulator.
#include "api/backends.h"
#include "hopper/attention.h"
#include "hopper/indexer_plan.h"
#include "hopper/nsa_params.h"
#include "hopper/sparse_backward_params.h"
#include "hopper/sparse_params.h"
#include "hopper/two_segment_params.h"
#include "portable/elementwise.h"

namespace attentile {

ATTENTILE_API extern const Planners kEmulatedHopperPlanners;
const Planners kEmulatedHopperPlanners{hopper::plan_attention,
                                       hopper::plan_backward,
                                       portable::plan_append,
                                       portable::plan_merge,
                                       hopper::plan_fp8_attention,
                                       portable::plan_prepare_query,
                                       portable::plan_write_cache,
                                       portable::plan_compress,
                                       portable::plan_compress_backward,
                                       hopper::plan_indexer,
                                       portable::plan_indexer_loss,
                                       hopper::plan_topk,
                                       hopper::plan_sparse_attention,
                                       hopper::plan_sparse_backward,
                                       hopper::plan_two_segment_attention,
                                       portable::plan_pooling,
                                       hopper::plan_select,
                                       hopper::plan_selection,
                                       hopper::plan_selection_backward};

}  // namespace attentile
