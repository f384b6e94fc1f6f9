// Gives the rows that no sequence uses their result: zeros, and an LSE of -inf. A whole warp calls
// each function; `warp` is its place among the `warps` that share the job.
#pragma once

#include <cstdint>

#include "core/numeric.h"
#include "core/sequence.h"
#include "gpu/prepare.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/shared.h"

namespace attentile::gpu {

// One warp clears every `step`th token of the range, from its `first`.
ATTENTILE_DEVICE void clear_rows(const RowOutputs& outputs, int32_t slab, Range tokens,
                                 int32_t first, int32_t step) {
  for (int32_t token = tokens.begin + first; token < tokens.end; token += step) {
    for (int32_t head = ptx::lane_index() / 8; head < outputs.heads; head += 4) {
      const auto clear = [&](const RowOutput& output) {
        auto* row = static_cast<tile::Chunk*>(output.tensor.data) +
                    offset_of(output.tensor.strides, slab, token, head) / 8;
        for (int32_t chunk = ptx::lane_index() % 8; chunk < output.columns / 8; chunk += 8) {
          row[chunk] = {};
        }
      };
      clear(outputs.first);
      if (outputs.second.columns > 0) clear(outputs.second);
      const auto set_empty = [&](const attentile_output& logits) {
        if (logits.data == nullptr) return;
        static_cast<float*>(logits.data)[offset_of(logits.strides, slab, token, head)] = -kInfinity;
      };
      set_empty(outputs.lse);
      set_empty(outputs.max_logits);
    }
  }
}

// Needs all offsets to be sound.
ATTENTILE_DEVICE void clear_gaps(const Lengths& queries, int32_t batch, const RowOutputs& outputs,
                                 int32_t warp, int32_t warps) {
  if (queries.starts != nullptr) {
    const Range span = queries.packed_span(batch);
    clear_rows(outputs, 0, {0, span.begin}, warp, warps);
    clear_rows(outputs, 0, {span.end, queries.tokens}, warp, warps);
  }
  // Few sequences share the warps out; many take one each.
  const int32_t team = greater(warps / greater(batch, 1), 1);
  const int32_t teams = warps / team;
  if (warp >= teams * team) return;
  for (int32_t sequence = warp / team; sequence < batch; sequence += teams) {
    const Extent extent = queries.extent(sequence);
    clear_rows(outputs, extent.slab, {extent.length, extent.owned}, warp % team, team);
  }
}

template <class Test>
ATTENTILE_DEVICE bool any_sequence(int32_t batch, Test test) {
  bool found = false;
  for (int32_t sequence = ptx::lane_index(); sequence < batch; sequence += tile::kWarpThreads) {
    found |= test(sequence);
  }
  return ptx::any_lane(found);
}

// Never writes a row that a sequence with sound offsets uses, so it may follow the attention.
ATTENTILE_DEVICE void clear_unused_rows(const Lengths& queries, int32_t batch,
                                        const RowOutputs& outputs, int32_t warp, int32_t warps) {
  if (queries.starts == nullptr && queries.used == nullptr) return;
  const auto is_bad = [&](int32_t sequence) { return !queries.has_sound_offsets(sequence); };
  if (queries.starts == nullptr || !any_sequence(batch, is_bad)) {
    return clear_gaps(queries, batch, outputs, warp, warps);
  }
  for (int32_t token = warp; token < queries.tokens; token += warps) {
    const auto uses_token = [&](int32_t sequence) {
      const Extent extent = queries.extent(sequence);
      return Range{extent.slab, extent.slab + extent.length}.contains(token);
    };
    if (!any_sequence(batch, uses_token)) clear_rows(outputs, 0, {token, token + 1}, 0, 1);
  }
}

}  // namespace attentile::gpu
