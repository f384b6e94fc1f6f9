// Which back end serves a call. One that is asked for by name serves it or refuses; none stands in.
#pragma once

#include <cstdint>

#include "core/append.h"
#include "core/compress.h"
#include "core/fp8.h"
#include "core/indexer.h"
#include "core/indexer_loss.h"
#include "core/key_segments.h"
#include "core/merge.h"
#include "core/nsa.h"
#include "core/pooling.h"
#include "core/preparation.h"
#include "core/problem.h"
#include "core/sparse_backward.h"
#include "core/status.h"
#include "core/topk.h"
#include "core/two_segment.h"

namespace attentile {

struct Planners {
  AttentionPlanner* attention;
  BackwardPlanner* backward;
  AppendPlan::Planner* append_kv;
  MergePlan::Planner* merge_states;
  Fp8Planner* fp8_attention;
  PreparePlan::Planner* prepare_query;
  WritePlan::Planner* write_cache;
  CompressPlan::Planner* compress;
  CompressBackwardPlan::Planner* compress_backward;
  IndexerBackendPlan::Planner* indexer;
  LossPlan::Planner* indexer_loss;
  TopkBackendPlan::Planner* topk;
  SparsePlan::Planner* sparse_attention;
  SparseBackwardPlan::Planner* sparse_backward;
  TwoSegmentPlan::Planner* two_segment_attention;
  PoolPlan::Planner* nsa_compress;
  SelectPlan::Planner* nsa_select;
  SelectionPlan::Planner* nsa_selection;
  SelectionBackwardPlan::Planner* nsa_selection_backward;
};

struct Backend {
  attentile_backend id;
  const char* name;
  bool takes_host_memory;
  const Planners* planners;  // null if this build lacks the back end
};

Status select_backend(attentile_backend requested, int32_t device, const Backend*& selected);

const char* built_backend_names();

}  // namespace attentile
