// The backward pass of one tile. A tile of queries walks its keys for d_q, and a tile of keys walks
// its queries for d_k and d_v. Both recompute the weights, which makes seven products where five
// would do; in return each sum has one owner and one order, and no gradient needs an FP32 copy.
#include "cpu/backward_kernel.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "cpu/backward_strip.h"
#include "cpu/convert.h"
#include "cpu/key_block.h"
#include "cpu/products.h"
#include "cpu/simd.h"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

// Writes `channels` sums, which lie `step` apart, to the row of `tensor` at `offset`.
void write_row(attentile_dtype dtype, const attentile_output& tensor, int64_t offset,
               const float* sums, ptrdiff_t step, int32_t channels, float scale) {
  with_element_type(dtype, [&]<class Element>(Element) {
    Element* row = static_cast<Element*>(tensor.data) + offset;
    for (int32_t at = 0; at < channels; ++at)
      row[at] = from_float<Element>(sums[at * step] * scale);
  });
}

void write_query_gradients(const BackwardCall& call, const Tile& tile, float* scratch) {
  const Call& forward = call.forward;
  const auto head_dim = static_cast<int32_t>(forward.problem.head_dim);
  const Range rows{0, tile.queries.size() * forward.tiling.heads.value()};
  const Matrix d_queries{scratch + call.layout.d_queries, call.layout.key_stride};
  std::fill_n(d_queries.data, round_up(rows.end, kFullWidth) * d_queries.stride, 0.0F);
  std::array<std::optional<BackwardStrip>, kTileRows / kFullWidth> strips;
  for (int32_t row = 0; row < rows.end; row += kFullWidth) {
    strips[row / kFullWidth]
        .emplace(call, tile, rows.intersect({row, row + kFullWidth}), scratch)
        .write_deltas(scratch);
  }
  const auto for_each_strip = [&](const auto& visit) {
    for (int32_t row = 0; auto& strip : strips) {
      if (strip) visit(*strip, d_queries.from(row));
      row += kFullWidth;
    }
  };

  Floats no_decay[kStripVectors];
  std::fill_n(no_decay, kStripVectors, splat(1));
  const Range all_keys = forward.band.keys_of_any(tile.sequence, tile.queries);
  for (int32_t key = all_keys.begin; key < all_keys.end; key += kBlockKeys) {
    KeyBlock block(forward, tile.sequence, tile.first_head / group_size(forward.problem),
                   all_keys.intersect({key, key + kBlockKeys}), scratch + call.layout.block);
    if (block.hidden()) continue;
    for_each_strip([&](BackwardStrip& strip, Matrix sums) {
      const Range keys = strip.differentiate(block);
      if (keys.empty()) return;
      multiply_values<kFullWidth>(strip.d_scores(keys), block.keys(keys.begin), keys.size(),
                                  head_dim, no_decay, sums);
    });
  }

  const attentile_output& d_q = call.gradients.d_q;
  for_each_strip([&](const BackwardStrip& strip, Matrix sums) {
    for (int32_t row = 0; row < strip.rows().row_count(); ++row) {
      write_row(forward.problem.dtype, d_q, strip.rows().offset(d_q.strides, row), sums.data + row,
                kFullWidth, head_dim, forward.score.scale);
    }
  });
}

// The blocks of a tile of keys, which stay in cache while the strips that see them go by.
class KeyWalk {
 public:
  KeyWalk(const BackwardCall& call, const KeyTile& tile, float* scratch)
      : call_(call), tile_(tile), scratch_(scratch) {
    for (int32_t index = 0; index * kBlockKeys < tile.keys.size(); ++index) {
      const int32_t key = tile.keys.begin + index * kBlockKeys;
      blocks_[index].emplace(call.forward, tile.sequence, tile.head,
                             tile.keys.intersect({key, key + kBlockKeys}),
                             scratch + call.layout.blocks + index * call.layout.block_size());
    }
  }

  template <class Visit>
  void for_each_strip(const Visit& visit) const {
    const int32_t group = group_size(call_.forward.problem);
    const int32_t heads = call_.forward.tiling.heads.value();
    const int32_t tokens = call_.forward.tiling.tokens.value();
    const Range queries = call_.transposed_band.keys_of_any(transposed(tile_.sequence), tile_.keys);
    for (int32_t head = tile_.head * group; head < (tile_.head + 1) * group; head += heads) {
      for (int32_t query = queries.begin; query < queries.end; query += tokens) {
        const Tile tile{tile_.sequence, queries.intersect({query, query + tokens}), head};
        const Range rows{0, tile.queries.size() * heads};
        for (int32_t row = 0; row < rows.end; row += kFullWidth) {
          BackwardStrip strip(call_, tile, rows.intersect({row, row + kFullWidth}), scratch_);
          strip.read_deltas();
          visit(strip);
        }
      }
    }
  }

  // Differentiates the strip against each block that it sees, and calls visit(keys) after each.
  template <class Visit>
  void differentiate(BackwardStrip& strip, const Visit& visit) {
    for (std::optional<KeyBlock>& block : blocks_) {
      if (!block || block->hidden()) continue;
      const Range keys = strip.differentiate(*block);
      if (!keys.empty()) visit(keys);
    }
  }

 private:
  const BackwardCall& call_;
  const KeyTile& tile_;
  float* scratch_;
  std::array<std::optional<KeyBlock>, kTileBlocks> blocks_;
};

void write_key_gradients(const BackwardCall& call, const KeyTile& tile, float* scratch) {
  const Call& forward = call.forward;
  const BackwardLayout& layout = call.layout;
  const auto head_dim = static_cast<int32_t>(forward.problem.head_dim);
  const auto value_dim = static_cast<int32_t>(forward.problem.value_dim);
  const Matrix queries{scratch + layout.query_rows, layout.key_stride};
  const Matrix d_out{scratch + layout.output_rows, layout.value_stride};
  const Matrix d_keys{scratch + layout.d_keys, layout.key_stride};
  const Matrix d_values{scratch + layout.d_values, layout.value_stride};
  for (const Matrix sums : {d_keys, d_values}) {
    std::fill_n(sums.data, round_up(tile.keys.size(), kMaxLanes) * sums.stride, 0.0F);
  }

  KeyWalk walk(call, tile, scratch);
  walk.for_each_strip([&](BackwardStrip& strip) {
    const int32_t rows = strip.rows().row_count();
    strip.copy_rows(forward.tensors.q, head_dim, queries);
    strip.copy_rows(call.gradients.d_out, value_dim, d_out);
    walk.differentiate(strip, [&](Range keys) {
      const int32_t first = keys.begin - tile.keys.begin;
      multiply_rows<kFullWidth>(strip.kept_weights(keys), keys.size(), d_out, rows, value_dim,
                                d_values.from(first));
      multiply_rows<kFullWidth>(strip.d_scores(keys), keys.size(), queries, rows, head_dim,
                                d_keys.from(first));
    });
  });

  const auto write = [&](const attentile_output& tensor, Matrix sums, int32_t dim, float scale) {
    for (int32_t key = tile.keys.begin; key < tile.keys.end; ++key) {
      write_row(forward.problem.dtype, tensor,
                offset_of(tensor.strides, tile.sequence.k_slab, key, tile.head),
                sums[key - tile.keys.begin], 1, dim, scale);
    }
  };
  write(call.gradients.d_k, d_keys, head_dim, forward.score.scale);
  write(call.gradients.d_v, d_values, value_dim, forward.dropout.kept_scale);
}

void add_bias_gradient(const BackwardCall& call, const KeyTile& tile, BiasGradient sums,
                       float* scratch) {
  KeyWalk walk(call, tile, scratch);
  walk.for_each_strip([&](BackwardStrip& strip) {
    const auto sums_of = [&](int32_t row) {
      const auto [token, head] = strip.rows().row(row);
      return sums.data + token * sums.token_stride + head * sums.head_stride;
    };
    const int32_t rows = strip.rows().row_count();
    walk.differentiate(strip, [&](Range keys) {
      const int32_t count = keys.intersect(tile.keys).size();
      // Rows that share their sums are added up first, which keeps the rounding error small.
      float partial[kBlockKeys] = {};
      for (int32_t row = 0; row < rows; ++row) {
        const float* d_logits = strip.d_logits() + row;
        for (int32_t key = 0; key < count; ++key) partial[key] += d_logits[key * kFullWidth];
        if (row + 1 < rows && sums_of(row + 1) == sums_of(row)) continue;
        float* totals = sums_of(row) + keys.begin;
        for (int32_t key = 0; key < count; ++key) totals[key] += partial[key];
        std::ranges::fill(partial, 0.0F);
      }
    });
  });
}

}  // namespace

const BackwardKernels kBackwardKernels{write_query_gradients, write_key_gradients,
                                       add_bias_gradient};

}  // namespace attentile::cpu::ATTENTILE_ISA
