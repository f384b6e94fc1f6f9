// Reads an explicit mask once, a warp to a cell and a lane to a key, and writes its summary.
#include <cstdint>

#include "gpu/prepare.h"
#include "ptx/driver.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"

namespace attentile::gpu {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / tile::kWarpThreads;
constexpr int kCellSize = MaskSummary::kCellSize;
static_assert(kCellSize == tile::kWarpThreads);

ATTENTILE_DEVICE float term_of(uint8_t visible) { return visible != 0 ? 0.0F : -kInfinity; }

template <class Entry>
ATTENTILE_DEVICE float term_of(Entry entry) {
  return ptx::to_float(entry);
}

template <class Entry>
ATTENTILE_KERNEL(kThreads)
void summarise_mask(const ATTENTILE_GRID_CONSTANT SummaryParams params) {
  ptx::wait_for_previous_kernel();
  ptx::allow_next_kernel();
  const MaskSummary& summary = params.summary;
  const int64_t warps = int64_t{ptx::block_count()} * kWarps;
  for (int64_t cell = int64_t{ptx::block_index()} * kWarps + tile::warp_index();
       cell < summary.size(); cell += warps) {
    const int64_t strip = cell / summary.key_cells;
    const int64_t plane = strip / summary.token_cells;
    const int64_t key = cell % summary.key_cells * kCellSize + ptx::lane_index();
    const int64_t first_token = strip % summary.token_cells * kCellSize;
    const Entry* column =
        static_cast<const Entry*>(params.mask.data) + lesser<int64_t>(key, params.keys - 1) +
        offset_of(params.mask.strides, plane / summary.heads, first_token, plane % summary.heads);
    const auto last = static_cast<int32_t>(params.tokens - 1 - first_token);

    uint32_t flags = 0;
    ATTENTILE_UNROLL
    for (int32_t token = 0; token < kCellSize; ++token) {
      flags |=
          MaskSummary::flags_of(term_of(column[lesser(token, last) * params.mask.strides.token]));
    }
    const auto merged = [&](uint32_t flag) {
      return ptx::any_lane((flags & flag) != 0) ? flag : 0;
    };
    flags = merged(MaskSummary::kSomeVisible) | merged(MaskSummary::kSomeChanged);
    if (ptx::lane_index() == 0) summary.cells[cell] = static_cast<uint8_t>(flags);
  }
}

}  // namespace

Status launch_mask_summary(ptx::Launch launch, const SummaryParams& params) {
  constexpr int kBlocksPerMultiprocessor = 4;
  launch.blocks = lesser(kBlocksPerMultiprocessor * launch.blocks,
                         ceil_div<int64_t>(params.summary.size(), kWarps));
  launch.threads = kThreads;
  switch (params.dtype) {
    case ATTENTILE_DTYPE_BOOL:
      return ptx::launch<summarise_mask<uint8_t>>(launch, params);
    case ATTENTILE_DTYPE_BF16:
      return ptx::launch<summarise_mask<Bf16>>(launch, params);
    case ATTENTILE_DTYPE_FP16:
      return ptx::launch<summarise_mask<Fp16>>(launch, params);
    default:
      return ptx::launch<summarise_mask<float>>(launch, params);
  }
}

}  // namespace attentile::gpu
