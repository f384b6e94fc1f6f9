// prepare_query and write_cache on the CPU.
#include "core/preparation.h"

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "core/append.h"
#include "core/validate.h"
#include "cpu/channels.h"
#include "cpu/convert.h"
#include "cpu/elementwise.h"
#include "cpu/tasks.h"

namespace attentile::cpu {
namespace {

using MlaRow = std::array<float, kLatentChannels + kRopeChannels>;
using IndexRow = std::array<float, kIndexChannels>;

void prepare_heads(const PrepareProblem& problem, const PrepareTensors& tensors, int32_t token,
                   int32_t position) {
  const Angles angles = read_angles(tensors.rotary_table, problem.rotary_dtype, position);
  const float factor = tensors.q_scale != nullptr ? inverse_query_scale(*tensors.q_scale) : 1;
  MlaRow storage;
  const Channels row = Channels(storage).first(problem.latent_dim + kRopeChannels);
  const Channels latent = row.first(problem.latent_dim);
  const Channels rope = row.last(kRopeChannels);
  for (int64_t head = 0; head < problem.heads; ++head) {
    if (!latent.empty()) read(tensors.q_latent, problem.dtype, token, head, latent);
    read(tensors.q_rope, problem.dtype, token, head, rope);
    if (problem.format == ATTENTILE_QUERY_V4) {
      const float normaliser = norm_factor(row, problem.norm_eps);
      for (float& value : row) value *= normaliser;
    }
    rotate(rope, angles, true);
    for (float& value : row) value *= factor;
    write(row, problem.out_dtype, tensors.out.data, offset_of(tensors.out.strides, 0, token, head));
  }
}

void prepare_index_heads(const PrepareProblem& problem, const PrepareTensors& tensors,
                         int32_t token, int32_t position) {
  const Angles angles =
      read_angles(tensors.index_rotary_table, problem.index_rotary_dtype, position);
  const attentile_output& codes = tensors.index_q_out;
  const attentile_output& weights = tensors.index_weights_out;
  const int first_turned =
      problem.format == ATTENTILE_QUERY_V4 ? kIndexChannels - kRopeChannels : 0;
  for (int64_t head = 0; head < problem.index_heads; ++head) {
    IndexRow row;
    float weight = 0;
    read(tensors.index_q, problem.dtype, token, head, row);
    read(tensors.index_weights, problem.index_weights_dtype, token, head, {&weight, 1});
    rotate(Channels(row).subspan(first_turned), angles, problem.index_interleaved != 0);
    const float scale = quantise(row, false, codes.data, offset_of(codes.strides, 0, token, head));
    static_cast<float*>(weights.data)[offset_of(weights.strides, 0, token, head)] =
        weight * scale * static_cast<float>(problem.index_weight_scale);
  }
}

class PrepareOnCpu final : public PreparePlan {
 public:
  using PreparePlan::PreparePlan;

  std::string describe() const override { return "backend=cpu kernel=prepare_query"; }

  Status run(const PrepareTensors& tensors, const Stream& stream) const override {
    const int64_t channels = problem().heads * (problem().latent_dim + kRopeChannels) +
                             problem().index_heads * kIndexChannels;
    if (channels == 0) return {};
    const Positions positions = make_positions(problem(), tensors);
    for (int32_t token = 0; token < problem().tokens; ++token) {
      if (positions.holds(positions.numbers[token])) continue;
      return check_error_bits(ATTENTILE_BAD_ROTARY_POSITION);
    }
    for_each_row(stream, problem().cpu_threads, problem().tokens, channels, [&](int64_t row) {
      const int32_t token = narrow(row);
      const int32_t position = positions.numbers[token];
      prepare_heads(problem(), tensors, token, position);
      if (problem().index_heads > 0) prepare_index_heads(problem(), tensors, token, position);
    });
    return {};
  }
};

// An RMS norm, which for the indexer follows centring and so is a layer norm.
void normalise(const WriteProblem& problem, const WriteTensors& tensors, Channels row) {
  if (problem.norm_dtype == ATTENTILE_DTYPE_NONE) return;
  const int channels = narrow(std::ssize(row));
  if (problem.format == ATTENTILE_WRITE_INDEXER) {
    double sum = 0;
    for (const float value : row) sum += value;
    for (float& value : row) value -= static_cast<float>(sum / channels);
  }
  const float factor = norm_factor(row, problem.norm_eps);
  MlaRow weight;
  read_row({tensors.norm_weight, {}}, problem.norm_dtype, 0, channels, weight.data());
  for (int channel = 0; channel < channels; ++channel) {
    row[channel] = row[channel] * factor * weight[channel];
  }
  if (tensors.norm_bias == nullptr) return;
  IndexRow bias;
  read({tensors.norm_bias, {}}, problem.norm_dtype, 0, 0, bias);
  for (int channel = 0; channel < kIndexChannels; ++channel) row[channel] += bias[channel];
}

void write_scale(float scale, void* cache, int64_t byte) {
  static_cast<float*>(cache)[byte / sizeof(float)] = scale;
}

void write_mla_key(const WriteProblem& problem, const WriteTensors& tensors, int32_t token,
                   const Placement& placement) {
  MlaRow row;
  const Channels latent = Channels(row).first(kLatentChannels);
  const Channels rope = Channels(row).last(kRopeChannels);
  read(tensors.k, problem.dtype, token, 0, latent);
  read(tensors.k_rope, problem.dtype, token, 0, rope);
  normalise(problem, tensors, latent);
  rotate(rope, read_angles(tensors.rotary_table, problem.rotary_dtype, placement.position), true);

  const auto& [cache, strides] = tensors.cache;
  const int64_t slot = offset_of(strides, placement.place.page, placement.place.token, 0);
  if (problem.format != ATTENTILE_WRITE_SPARSE_MLA) {
    if (tensors.cache_scale != nullptr) {
      for (float& value : row) value = unscaled(value, *tensors.cache_scale);
    }
    return write(row, cache_dtype(problem), cache, slot);
  }
  for (int group = 0; group < SparseFormat::kScaleCount; ++group) {
    const int first = group * kScaleGroupChannels;
    const float scale = quantise(latent.subspan(first, kScaleGroupChannels),
                                 problem.tight_scales != 0, cache, slot + first);
    write_scale(scale, cache, slot + SparseFormat::kScalesAt + 4 * group);
  }
  write(rope, ATTENTILE_DTYPE_BF16, cache, (slot + SparseFormat::kRopeAt) / 2);
}

void write_index_key(const WriteProblem& problem, const WriteTensors& tensors, int32_t token,
                     const Placement& placement, const CachePages& pages) {
  IndexRow row;
  read(tensors.k, problem.dtype, token, 0, row);
  normalise(problem, tensors, row);
  rotate(row, read_angles(tensors.rotary_table, problem.rotary_dtype, placement.position),
         problem.index_interleaved != 0);
  void* cache = tensors.cache.data;
  const float scale = quantise(row, false, cache, IndexFormat::codes(pages, placement.place));
  write_scale(scale, cache, IndexFormat::scale(pages, placement.place));
}

void write_v4_key(const WriteProblem& problem, const WriteTensors& tensors, int32_t token,
                  const Placement& placement, const EntryCache& cache) {
  std::array<float, V4Format::kChannels> row;
  read(tensors.k, problem.dtype, token, 0, row);
  normalise(problem, tensors, row);
  rotate(Channels(row).last(kRopeChannels),
         read_angles(tensors.rotary_table, problem.rotary_dtype, placement.position), true);
  store_entry(row, cache, placement.place);
}

class WriteOnCpu final : public WritePlan {
 public:
  using WritePlan::WritePlan;

  std::string describe() const override { return "backend=cpu kernel=write_cache"; }

  Status run(const WriteTensors& tensors, const Stream& stream) const override {
    const SlotMap map(problem(), tensors);
    uint32_t errors = 0;
    for (int32_t token = 0; token < problem().tokens; ++token) errors |= map.find(token).errors;
    ATTENTILE_TRY(check_error_bits(errors));

    const EntryCache entries(tensors.cache, problem().format, problem().dtype, problem().page_size);
    const bool is_index = problem().format == ATTENTILE_WRITE_INDEXER;
    const int64_t channels = is_index ? kIndexChannels : kLatentChannels;
    for_each_row(stream, problem().cpu_threads, problem().tokens, channels, [&](int64_t row) {
      const int32_t token = narrow(row);
      const Placement placement = map.find(token);
      if (!placement.is_written) return;
      if (is_index) return write_index_key(problem(), tensors, token, placement, map.pages());
      if (is_v4(problem().format))
        return write_v4_key(problem(), tensors, token, placement, entries);
      write_mla_key(problem(), tensors, token, placement);
    });
    return {};
  }
};

}  // namespace

Status plan_prepare_query(const PrepareProblem& problem, std::unique_ptr<PreparePlan>& plan) {
  plan = std::make_unique<PrepareOnCpu>(problem);
  return {};
}

Status plan_write_cache(const WriteProblem& problem, std::unique_ptr<WritePlan>& plan) {
  plan = std::make_unique<WriteOnCpu>(problem);
  return {};
}

}  // namespace attentile::cpu
