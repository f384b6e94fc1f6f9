#pragma once

#include "core/append.h"
#include "core/compress.h"
#include "core/indexer_loss.h"
#include "core/merge.h"
#include "core/pooling.h"
#include "core/preparation.h"

namespace attentile::gpu::portable {

AppendPlan::Planner plan_append;
LossPlan::Planner plan_indexer_loss;
MergePlan::Planner plan_merge;
PoolPlan::Planner plan_pooling;
PreparePlan::Planner plan_prepare_query;
WritePlan::Planner plan_write_cache;
CompressPlan::Planner plan_compress;
CompressBackwardPlan::Planner plan_compress_backward;

}  // namespace attentile::gpu::portable
