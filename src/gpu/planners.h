// The planners of both GPU back ends. Each finds the problem's own kernels in gpu/kernels.h.
#pragma once

#include "core/planners.h"
#include "portable/elementwise.h"

namespace attentile::gpu {

AttentionPlanner plan_attention;
BackwardPlanner plan_backward;
Fp8Planner plan_fp8_attention;
IndexerBackendPlan::Planner plan_indexer;
TopkBackendPlan::Planner plan_topk;
SparsePlan::Planner plan_sparse_attention;
SparseBackwardPlan::Planner plan_sparse_backward;
TwoSegmentPlan::Planner plan_two_segment_attention;
SelectPlan::Planner plan_select;
SelectionPlan::Planner plan_selection;
SelectionBackwardPlan::Planner plan_selection_backward;

inline constexpr Planners kPlanners{plan_attention,
                                    plan_backward,
                                    portable::plan_append,
                                    portable::plan_merge,
                                    plan_fp8_attention,
                                    portable::plan_prepare_query,
                                    portable::plan_write_cache,
                                    portable::plan_compress,
                                    portable::plan_compress_backward,
                                    plan_indexer,
                                    portable::plan_indexer_loss,
                                    plan_topk,
                                    plan_sparse_attention,
                                    plan_sparse_backward,
                                    plan_two_segment_attention,
                                    portable::plan_pooling,
                                    plan_select,
                                    plan_selection,
                                    plan_selection_backward};

}  // namespace attentile::gpu
