// The backward kernel's compile-time configuration and its shared memory.
#pragma once

#include <cstdint>
#include <type_traits>

#include "gpu/backward_params.h"
#include "gpu/block.h"
#include "gpu/weights.h"
#include "gpu/work_queue.h"
#include "hopper/column_terms.h"
#include "hopper/tile_config.h"
#include "ptx/math.h"
#include "ptx/mbarrier.h"
#include "tile/pipeline.h"
#include "tile/shared.h"

namespace attentile::gpu::hopper {

// `Row::kShape` is a BackwardShape.
template <class Row>
struct BackwardConfig : TileConfig<Row> {
  using Whole = BackwardConfig;
  static constexpr int kRowStages = Row::kShape.row_stages;
  static constexpr int kColumnStages = Row::kShape.column_stages;
  static constexpr Makes kMakes = Row::kShape.makes;

  static constexpr bool kByKeys = kMakes != Makes::kQueries;
  static constexpr bool kMakesScoring = kMakes != Makes::kValues;  // dQ or dK, and so needs dS
  static constexpr bool kMakesValues = kByKeys && kMakes != Makes::kKeys;
  static constexpr bool kFindsStatistics = Row::kShape.finds_statistics();
  static constexpr bool kFused = kMakes == Makes::kAll;

  // Where one warpgroup has no room for both dK and dV, two share 64 keys: see SplitHalf.
  static constexpr bool kSplit = Row::kShape.tile.rows == tile::kWarpgroupRows;
  static_assert(!kSplit || (kMakes == Makes::kKeysAndValues && !Row::kShape.tile.general));

  // Whether the tensor cores add the statistics of queries that are columns. A split kernel has no
  // room for that, and a general one changes its scores first.
  static constexpr bool kAddsTerms = kByKeys && !kSplit && !Row::kShape.tile.general;

  // The first 64 channels of V stay in registers, to spare shared memory's bandwidth. If those are
  // all, V's place is free at once, and one stage is enough. Otherwise they arrive in a buffer of
  // dS, which leaves room for a third stage of columns.
  static constexpr bool kHoldsPanel = kFused;
  static constexpr bool kFreesMixing = kHoldsPanel && Row::kShape.tile.value_dim == 64;
  static constexpr bool kOverlaysMixing = kHoldsPanel && !kFreesMixing;
  static_assert(!kOverlaysMixing || (kRowStages == 1 && Row::kShape.tile.columns == 64));

  // Where partial blocks are common, their masks are made under the product. That costs the others
  // a branch.
  static constexpr bool kMasksEarly = !kFused || Row::kShape.tile.custom;

  // At head size 64 the exponentials take long, so the consumers take turns at them, and one's run
  // under the others' products. A fused kernel's fall out of step by themselves.
  static constexpr bool kTakesTurns =
      !kFused && !Row::kShape.tile.general && Row::kShape.tile.head_dim == 64;
};

// One consumer of a split kernel. The first makes P and dV, and passes P on; the second makes dK.
template <class Config, bool kFirst>
struct SplitHalf : Config {
  static constexpr bool kMakesScoring = !kFirst;
  static constexpr bool kMakesValues = kFirst;
};

template <class Config>
struct BackwardShared {
  template <int kRows, int kColumns>
  using Tile = tile::SharedTile<typename Config::Element, kRows, kColumns>;
  static constexpr int kRowStages = Config::kRowStages;
  static constexpr int kColumnStages = Config::kColumnStages;
  static_assert(kRowStages + 3 <= kWorkSlots);
  using RowMixing = Tile<Config::kRows, Config::kValueDim>;

  // The places need no release: a block's terms have left when the third after it is released.
  static constexpr int kSumsPlaces = 8;
  static_assert(kColumnStages + 3 <= kSumsPlaces);

  // A square of dQ's terms, on its way to memory.
  struct alignas(128) QuerySums {
    float at[64][BackwardRows::kPlaneColumns];
  };

  struct SumsPlace {
    int64_t first_row;  // of the block, in BackwardRows
    int32_t skipped;    // queries before query 0; negative when the schedule has ended
  };

  // P, on its way from each thread of one consumer to the same thread of the other.
  using PassedWeights = tile::FourSlots[Config::kColumns / 8][tile::kWarpgroupThreads];

  // What is known of a block whose columns are queries.
  struct alignas(16) Queries {
    float lses[Config::kColumns];
    [[no_unique_address]] Optional<!Config::kAddsTerms, float[Config::kColumns]> minus_deltas;
    [[no_unique_address]] Optional<Config::kSplit, float[Config::kColumns]> offsets;
    int32_t head;
  };

  Tile<Config::kRows, Config::kHeadDim> row_scoring[kRowStages];
  Tile<Config::kColumns, Config::kHeadDim> column_scoring[kColumnStages];
  Tile<Config::kColumns, Config::kValueDim> column_mixing[kColumnStages];
  [[no_unique_address]] Optional<Config::kMakesScoring && !Config::kOverlaysMixing,
                                 RowMixing[Config::kFreesMixing ? 1 : kRowStages]> own_row_mixing;
  [[no_unique_address]] Optional<
      Config::kFused,
      Tile<Config::kRows, round_up(Config::kColumns, 64)>[Config::kOverlaysMixing ? 3 : 2]>
      d_scores;
  [[no_unique_address]] Optional<Config::kFindsStatistics, RowMixing[kRowStages]> row_outputs;
  // For each stage, the terms of S and then those of dP.
  [[no_unique_address]] Optional<Config::kAddsTerms,
                                 ColumnTerms<Config::kColumns, 2 * kColumnStages>> terms;
  [[no_unique_address]] Optional<Config::kFused, QuerySums[Config::kConsumers]> query_sums;
  [[no_unique_address]] Optional<Config::kByKeys, Queries[kColumnStages]> queries;
  [[no_unique_address]] Optional<Config::kSplit, PassedWeights[2]> weights;
  [[no_unique_address]] Optional<Config::kFused, SumsPlace[kSumsPlaces]> sums_places;
  Work works[kWorkSlots];
  Block blocks[kColumnStages];
  // The compiler would hold these parameters in registers throughout. Read from here, it cannot.
  [[no_unique_address]] Optional<Config::kGeneral, Score> score;
  [[no_unique_address]] Optional<Config::kGeneral, Dropout> dropout;

  tile::Pipeline<1> work_pipeline;
  tile::Pipeline<kRowStages> row_pipeline;
  tile::Pipeline<kColumnStages> column_pipeline;
  tile::Pipeline<1> mixing_pipeline;  // only for its release
  [[no_unique_address]] Optional<Config::kSplit, tile::Pipeline<2>> weights_pipeline;
  [[no_unique_address]] Optional<Config::kFused, ptx::Mbarrier[2]> d_scores_stored;
  [[no_unique_address]] Optional<Config::kFused, tile::Pipeline<1>[Config::kConsumers]>
      sums_pipelines;
  ptx::Mbarrier landed;  // for blocks whose dead keys are zeroed before the consumers see them

  static constexpr int kRowLoads = Config::kFindsStatistics ? 3 : Config::kMakesScoring ? 2 : 1;
  static constexpr int kColumnLoads = 2;

  // An overlaid V lies in the second buffer of dS and in a third. That needs no barrier, since a
  // warp's dS overwrites only the rows of V that it has itself moved to registers.
  ATTENTILE_DEVICE RowMixing* row_mixing() {
    if constexpr (Config::kOverlaysMixing) {
      return reinterpret_cast<RowMixing*>(&d_scores[1]);
    } else {
      return own_row_mixing;
    }
  }

  ATTENTILE_DEVICE void init_barriers() {
    constexpr int kLoaderWarps = 2;
    work_pipeline.init(kLoaderWarps);
    row_pipeline.init(Config::kConsumerWarps, kRowLoads);
    column_pipeline.init(Config::kConsumerWarps, kColumnLoads + (Config::kByKeys ? 1 : 0));
    mixing_pipeline.init(Config::kConsumerWarps);
    if constexpr (Config::kFused) {
      for (ptx::Mbarrier& barrier : d_scores_stored)
        ptx::mbarrier_init(barrier, Config::kConsumerWarps);
      for (auto& pipeline : sums_pipelines) pipeline.init(1, Config::kConsumerWarps / 2);
    }
    if constexpr (Config::kSplit) {
      weights_pipeline.init(Config::kConsumerWarps / 2, Config::kConsumerWarps / 2);
    }
    ptx::mbarrier_init(landed, kColumnLoads);
    ptx::fence_mbarrier_init();
  }
};

}  // namespace attentile::gpu::hopper
