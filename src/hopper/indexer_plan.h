#pragma once

#include "core/indexer.h"
#include "core/topk.h"

namespace attentile::hopper {

IndexerBackendPlan::Planner plan_indexer;
TopkBackendPlan::Planner plan_topk;

}  // namespace attentile::hopper
