// V4's compressor on the CPU, and its backward pass.
#include "core/compress.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/entry_cache.h"
#include "core/validate.h"
#include "cpu/channels.h"
#include "cpu/convert.h"
#include "cpu/elementwise.h"
#include "cpu/tasks.h"

namespace attentile::cpu {
namespace {

using Row = std::array<float, V4Format::kChannels>;

// One entry, pooled. Only the first head_dim of each row count.
template <class Element>
class PooledEntry {
 public:
  PooledEntry(const CompressMap& map, const NewTokens& tokens, int32_t entry)
      : map_(map), tokens_(tokens), entry_(entry) {
    // Not minus infinity, so that gates of minus infinity weigh nothing even if all are.
    largest_.fill(-FLT_MAX);
    for_each_channel([&](int /*member*/, int channel, float /*content*/, float logit) {
      largest_[channel] = greater(largest_[channel], logit);
    });
    for_each_channel([&](int /*member*/, int channel, float content, float logit) {
      const float weight = std::exp(logit - largest_[channel]);
      sums_[channel] += weight;
      means_[channel] += weight * content;
    });
    for (size_t channel = 0; channel < sums_.size(); ++channel) {
      sums_[channel] = greater(sums_[channel], 1.0F);
      means_[channel] /= sums_[channel];
    }
  }

  const Row& means() const { return means_; }

  float weight(int channel, float logit) const {
    return std::exp(logit - largest_[channel]) / sums_[channel];
  }

  // Calls visit(member, channel, content, logit).
  template <class Visit>
  void for_each_channel(const Visit& visit) const {
    const Pooling& pooling = map_.pooling();
    for (int member = pooling.first_member(entry_); member < pooling.members(); ++member) {
      const auto [content, gate] = map_.rows<Element>(tokens_, pooling.position(entry_, member));
      const float* bias = map_.tensors().position_bias + pooling.bias_offset(member);
      const int column = pooling.column(member);
      for (int channel = 0; channel < pooling.head_dim; ++channel) {
        visit(member, channel, to_float(content[column + channel]),
              to_float(gate[column + channel]) + bias[channel]);
      }
    }
  }

 private:
  const CompressMap& map_;
  NewTokens tokens_;
  int32_t entry_;
  Row largest_{};
  Row sums_{};
  Row means_{};
};

Row read_gains(const CompressProblem& problem, const CompressTensors& tensors) {
  Row gains{};
  if (tensors.norm_weight == nullptr) return gains;
  read({tensors.norm_weight, {}}, problem.norm_dtype, 0, 0,
       Channels(gains).first(problem.head_dim));
  return gains;
}

Angles entry_angles(const CompressProblem& problem, const CompressTensors& tensors, int32_t entry) {
  return read_angles(tensors.rotary_table, problem.rotary_dtype, entry * narrow(problem.ratio));
}

Status check_sequences(const CompressMap& map) {
  uint32_t errors = 0;
  for (int32_t batch = 0; batch < map.batch(); ++batch) {
    const NewTokens tokens = map.sequence(batch);
    const Range entries = map.entries(tokens);
    errors |= tokens.errors;
    for (int32_t entry = entries.begin; entry < entries.end; ++entry) {
      if (map.place(tokens, entry).page < 0) errors |= ATTENTILE_BAD_PAGE_TABLE;
    }
  }
  return check_error_bits(errors);
}

class CompressOnCpu final : public CompressPlan {
 public:
  using CompressPlan::CompressPlan;

  std::string describe() const override { return "backend=cpu kernel=compress"; }

  Status run(const CompressTensors& tensors, const Stream& stream) const override {
    const CompressMap map(problem(), tensors, 1);
    ATTENTILE_TRY(check_sequences(map));
    with_element_type(problem().dtype, [&]<class Element>(Element) {
      write_entries<Element>(map, stream);
      update_state<Element>(map, stream);
    });
    return {};
  }

 private:
  template <class Element>
  void write_entries(const CompressMap& map, const Stream& stream) const {
    const CompressTensors& tensors = map.tensors();
    const EntryCache cache(tensors.cache, problem().format, problem().out_dtype,
                           problem().page_size);
    const Row gains = read_gains(problem(), tensors);
    const auto write_entry = [&](int64_t index) {
      const EntryTile tile = map.tile(narrow(index));
      if (tile.entries.empty()) return;
      const int32_t entry = tile.entries.begin;
      Row means = PooledEntry<Element>(map, tile.tokens, entry).means();
      const Channels row = Channels(means).first(problem().head_dim);
      if (tensors.norm_weight != nullptr) {
        const float factor = norm_factor(row, problem().norm_eps);
        for (size_t at = 0; at < row.size(); ++at) row[at] = row[at] * factor * gains[at];
      }
      rotate(row.last(kRopeChannels), entry_angles(problem(), tensors, entry), true);
      store_entry(row, cache, map.place(tile.tokens, entry));
    };
    for_each_row(stream, problem().cpu_threads, CompressMap::count_tiles(problem(), 1),
                 map.pooling().members() * problem().head_dim, write_entry);
  }

  template <class Element>
  void update_state(const CompressMap& map, const Stream& stream) const {
    const int width = map.pooling().width();
    for_each_row(stream, problem().cpu_threads, problem().batch, width, [&](int64_t batch) {
      const NewTokens tokens = map.sequence(narrow(batch));
      const Range kept = map.kept(tokens);
      for (int32_t position = kept.begin; position < kept.end; ++position) {
        const auto source = map.new_rows<Element>(tokens, position);
        const auto target = map.state_rows<Element>(tokens, position);
        std::copy_n(source.content, width, target.content);
        std::copy_n(source.gate, width, target.gate);
      }
    });
  }
};

// The tiles are dealt into parts whose number does not depend on the threads, and each part sums
// the parameters' gradients by itself.
class CompressBackwardOnCpu final : public CompressBackwardPlan {
 public:
  using CompressBackwardPlan::CompressBackwardPlan;

  std::string describe() const override { return "backend=cpu kernel=compress_backward"; }
  size_t workspace_bytes() const override { return sizeof(float) * parts() * part_floats(); }

  Status run(const CompressTensors& tensors, const CompressGradients& gradients, void* workspace,
             const Stream& stream) const override {
    const CompressMap map(problem(), tensors, 1);
    ATTENTILE_TRY(check_sequences(map));
    auto* sums = static_cast<float*>(workspace);
    std::fill_n(sums, parts() * part_floats(), 0.0F);
    const int64_t tiles = CompressMap::count_tiles(problem(), 1);
    with_element_type(problem().dtype, [&]<class Element>(Element) {
      clear_unpooled<Element>(map, gradients);
      for_each_row(stream, problem().cpu_threads, parts(), part_floats(), [&](int64_t part) {
        for (int64_t index = part; index < tiles; index += parts()) {
          const EntryTile tile = map.tile(narrow(index));
          if (tile.entries.empty()) continue;
          differentiate<Element>(map, tile, gradients, sums + part * part_floats());
        }
      });
    });
    add_parts(sums, bias_floats(), gradients.d_position_bias);
    if (gradients.d_norm_weight != nullptr) {
      add_parts(sums + bias_floats(), problem().head_dim, gradients.d_norm_weight);
    }
    return {};
  }

 private:
  static constexpr int32_t kMostParts = 64;

  int64_t parts() const { return clamped(CompressMap::count_tiles(problem(), 1), 1, kMostParts); }
  // A part holds the bias's gradient, and then the gains'.
  int64_t bias_floats() const { return problem().ratio * Pooling(problem()).width(); }
  int64_t part_floats() const { return bias_floats() + problem().head_dim; }

  void add_parts(const float* sums, int64_t count, float* total) const {
    std::copy_n(sums, count, total);
    for (int64_t part = 1; part < parts(); ++part) {
      for (int64_t at = 0; at < count; ++at) total[at] += sums[part * part_floats() + at];
    }
  }

  template <class Element>
  static Element* row_of(const attentile_output& tensor, int32_t slab, int32_t token) {
    return static_cast<Element*>(tensor.data) + offset_of(tensor.strides, slab, token, 0);
  }

  template <class Element>
  void clear_unpooled(const CompressMap& map, const CompressGradients& gradients) const {
    for (int32_t index = 0; index < count_tokens(problem()); ++index) {
      const auto [slab, token, columns] = map.unpooled(index);
      std::fill_n(row_of<Element>(gradients.d_content, slab, token), columns, Element{});
      std::fill_n(row_of<Element>(gradients.d_gate, slab, token), columns, Element{});
    }
  }

  // Takes `gradient` from after the norm to before it.
  void undo_norm(const CompressTensors& tensors, Row means, Channels gradient,
                 float* d_gains) const {
    const Row gains = read_gains(problem(), tensors);
    const float factor = norm_factor(Channels(means).first(gradient.size()), problem().norm_eps);
    double dot = 0;
    for (size_t at = 0; at < gradient.size(); ++at) {
      means[at] *= factor;
      d_gains[at] += gradient[at] * means[at];
      gradient[at] *= gains[at];
      dot += gradient[at] * means[at];
    }
    const auto along = static_cast<float>(dot / static_cast<double>(gradient.size()));
    for (size_t at = 0; at < gradient.size(); ++at) {
      gradient[at] = factor * (gradient[at] - along * means[at]);
    }
  }

  template <class Element>
  void differentiate(const CompressMap& map, const EntryTile& tile,
                     const CompressGradients& gradients, float* sums) const {
    const Pooling& pooling = map.pooling();
    const int32_t entry = tile.entries.begin;
    const PooledEntry<Element> pooled(map, tile.tokens, entry);
    const SlotPlace place = map.place(tile.tokens, entry);
    Row storage;
    const Channels d_means = Channels(storage).first(pooling.head_dim);
    read_row(gradients.d_entries, problem().out_dtype,
             offset_of(gradients.d_entries.strides, place.page, place.token, 0), pooling.head_dim,
             d_means.data());
    Angles backwards = entry_angles(problem(), map.tensors(), entry);
    for (float& sin : Channels(backwards).last(kRopePairs)) sin = -sin;
    rotate(d_means.last(kRopeChannels), backwards, true);
    if (map.tensors().norm_weight != nullptr) {
      undo_norm(map.tensors(), pooled.means(), d_means, sums + bias_floats());
    }

    pooled.for_each_channel([&](int member, int channel, float content, float logit) {
      const float d_content = pooled.weight(channel, logit) * d_means[channel];
      const float d_gate = d_content * (content - pooled.means()[channel]);
      const auto store = [&](const attentile_output& tensor, float value) {
        auto* row = row_of<Element>(tensor, tile.tokens.slab, pooling.position(entry, member));
        row[pooling.column(member) + channel] = from_float<Element>(value);
      };
      store(gradients.d_content, d_content);
      store(gradients.d_gate, d_gate);
      sums[pooling.bias_offset(member) + channel] += d_gate;
    });
  }
};

}  // namespace

Status plan_compress(const CompressProblem& problem, std::unique_ptr<CompressPlan>& plan) {
  plan = std::make_unique<CompressOnCpu>(problem);
  return {};
}

Status plan_compress_backward(const CompressProblem& problem,
                              std::unique_ptr<CompressBackwardPlan>& plan) {
  plan = std::make_unique<CompressBackwardOnCpu>(problem);
  return {};
}

}  // namespace attentile::cpu
