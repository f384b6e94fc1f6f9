// NSA's mean pooling on the CPU, forward and backward.
#include "core/pooling.h"

#include <array>
#include <cstdint>
#include <memory>
#include <string>

#include "core/validate.h"
#include "cpu/convert.h"
#include "cpu/elementwise.h"
#include "cpu/tasks.h"

namespace attentile::cpu {
namespace {

uint32_t find_errors(const MeanPooling& pooling) {
  uint32_t errors = 0;
  for (int32_t sequence = 0; sequence < pooling.batch; ++sequence) {
    errors |= pooling.errors_of(sequence);
  }
  for (int32_t index = 0; index < pooling.rows; ++index) {
    const PooledRow row = pooling.row(index, errors);
    for (int32_t at = row.sources.begin; at < row.sources.end; ++at) {
      pooling.source_offset(row, at, errors);
    }
  }
  return errors;
}

template <class Element>
void pool_head(const MeanPooling& pooling, const PooledRow& row, int32_t head) {
  constexpr int32_t kChannels = 256;
  const auto* source = static_cast<const Element*>(pooling.source.data);
  auto* target = static_cast<Element*>(pooling.target.data) +
                 offset_of(pooling.target.strides, row.place.slab, row.place.token, head);
  uint32_t errors = 0;
  for (int32_t first = 0; first < pooling.dim; first += kChannels) {
    const int32_t count = lesser(kChannels, pooling.dim - first);
    std::array<float, kChannels> sums{};
    for (int32_t at = row.sources.begin; at < row.sources.end; ++at) {
      const Element* terms = source + pooling.source_offset(row, at, errors) +
                             head * pooling.source.strides.head + first;
      for (int32_t channel = 0; channel < count; ++channel)
        sums[channel] += to_float(terms[channel]);
    }
    for (int32_t channel = 0; channel < count; ++channel) {
      target[first + channel] = from_float<Element>(sums[channel] * pooling.factor);
    }
  }
}

class Plan final : public PoolPlan {
 public:
  using PoolPlan::PoolPlan;

  std::string describe() const override { return "backend=cpu kernel=nsa_compress"; }

  Status run(const MeanPooling& pooling, const Stream& stream) const override {
    ATTENTILE_TRY(check_error_bits(find_errors(pooling)));
    if (pooling.rows == 0) return {};
    const int64_t row_elements = int64_t{pooling.heads} * pooling.dim;
    for_each_row(stream, problem().cpu_threads, pooling.rows, row_elements, [&](int64_t index) {
      uint32_t errors = 0;
      const PooledRow row = pooling.row(narrow(index), errors);
      with_element_type(problem().dtype, [&]<class Element>(Element) {
        for (int32_t head = 0; row.is_written && head < pooling.heads; ++head) {
          pool_head<Element>(pooling, row, head);
        }
      });
    });
    return {};
  }
};

}  // namespace

Status plan_pooling(const PoolProblem& problem, std::unique_ptr<PoolPlan>& plan) {
  plan = std::make_unique<Plan>(problem);
  return {};
}

}  // namespace attentile::cpu
