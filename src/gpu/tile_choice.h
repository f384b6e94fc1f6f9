// Which kernel serves a problem, with what tiling: a function of shapes alone.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <tuple>

#include "core/problem.h"
#include "core/schedule.h"
#include "core/status.h"
#include "gpu/device.h"
#include "ptx/host_types.h"

namespace attentile::gpu {

// What a kernel's rows are. Its columns are the other side.
enum class RowAxis : uint8_t { kQueries, kKeys };

// What every kernel's row of kernels.cmake says.
struct TileShape {
  attentile_dtype dtype;
  int head_dim;
  int value_dim;
  int rows;
  int columns;
  bool general;  // applies every score option and dropout; the others only scale and apply the band
  bool custom = false;  // only for problems with a custom mask, which general kernels take too
};

struct TiledProblem {
  RowAxis axis;
  Tiling tiling;
  int64_t works;        // at most, where lengths are on the device
  bool uneven;          // the works differ in length
  double mean_columns;  // of a work
  double time;          // in units of one row's work on one column
  int resident = 1;     // blocks on a multiprocessor
};

inline bool has_device_lengths(const AttentionProblem& problem) {
  return has_input(problem, ATTENTILE_INPUT_CU_SEQLENS_Q | ATTENTILE_INPUT_CU_SEQLENS_K |
                                ATTENTILE_INPUT_SEQLENS_Q | ATTENTILE_INPUT_SEQLENS_K);
}

inline bool may_skip_blocks(const AttentionProblem& problem) {
  return problem.mask_dtype != ATTENTILE_DTYPE_NONE || has_custom_mask(problem) ||
         has_input(problem, ATTENTILE_INPUT_KEY_MASK);
}

bool needs_general_kernel(const AttentionProblem& problem);
bool can_serve(const TileShape& shape, const AttentionProblem& problem);
TiledProblem tile_problem(const AttentionProblem& problem, const ptx::DeviceInfo& device,
                          const TileShape& shape, RowAxis axis, Footprint footprint = {});

// For a kernel of queries that packs its rows by a rule of its own. Nothing is estimated.
TiledProblem tile_with(const AttentionProblem& problem, const ptx::DeviceInfo& device,
                       RowTiling rows);

// Whether the name ends with ATTENTILE_GPU_KERNEL, if that is set.
bool is_allowed_by_pin(std::string_view name);

Status no_kernel_for(const AttentionProblem& problem);
Status check_work_count(const TiledProblem& tiled);
Status check_mask_cells(const AttentionProblem& problem);

template <class Kernel>
struct Choice : TiledProblem {
  const Kernel* kernel;
};

// Of the kernels that `admit` lets through: the narrowest, then a plain one, then the quickest.
template <class Kernel, class Admit>
Status choose_kernel(std::span<const Kernel* const> kernels, Admit admit, RowAxis axis,
                     const AttentionProblem& problem, const ptx::DeviceInfo& device,
                     Choice<Kernel>& choice) {
  choice = {};
  std::tuple<int, bool, double> best_rank;
  for (const Kernel* kernel : kernels) {
    const TileShape& shape = kernel->shape.tile;
    if (!can_serve(shape, problem) || !kernel->footprint.fits(device) || !admit(*kernel)) continue;
    const int width = shape.head_dim + shape.value_dim;
    if (choice.kernel != nullptr && width > std::get<0>(best_rank)) continue;
    const TiledProblem tiled = tile_problem(problem, device, shape, axis, kernel->footprint);
    const std::tuple rank(width, shape.general, tiled.time);
    if (choice.kernel == nullptr || rank < best_rank) {
      choice = {tiled, kernel};
      best_rank = rank;
    }
  }
  ATTENTILE_TRY(check_mask_cells(problem));
  return choice.kernel != nullptr ? check_work_count(choice) : no_kernel_for(problem);
}

}  // namespace attentile::gpu
