// The indexer's logits, compiled once for each instruction set. Heads lie along the vectors.
#include "cpu/indexer_kernel.h"

#include <cstdint>

#include "cpu/simd.h"

namespace attentile::cpu::ATTENTILE_ISA {
namespace {

// A step's sums fill half of the oldest instruction set's registers.
constexpr int32_t kStepKeys = 4;
constexpr int32_t kStepVectors = 2;
constexpr int32_t kStepHeads = kStepVectors * kLanes;

using Channels = float[kIndexChannels];

// One row's heads, with zeros up to a whole step.
class Query {
 public:
  Query(const LogitsCall& call, RowPlace at) : heads_(call.heads) {
    for (int32_t head = 0; head < heads_; ++head) {
      Channels row;
      widen(call.query(at, head), kIndexChannels, 1, row);
      for (int32_t channel = 0; channel < kIndexChannels; ++channel) {
        values_[channel][head] = row[channel];
      }
      weights_[head] = call.weights.row(at)[head];
    }
  }

  void score(const Channels (&keys)[kStepKeys], float (&sums)[kStepKeys]) const {
    Floats totals[kStepKeys]{};
    for (int32_t first = 0; first < heads_; first += kStepHeads) {
      Floats dots[kStepKeys][kStepVectors]{};
      for (int32_t channel = 0; channel < kIndexChannels; ++channel) {
        for (int32_t vector = 0; vector < kStepVectors; ++vector) {
          const Floats heads = load(&values_[channel][first + vector * kLanes]);
          for (int32_t key = 0; key < kStepKeys; ++key) {
            dots[key][vector] += heads * keys[key][channel];
          }
        }
      }
      for (int32_t vector = 0; vector < kStepVectors; ++vector) {
        const Floats weights = load(&weights_[first + vector * kLanes]);
        for (int32_t key = 0; key < kStepKeys; ++key) {
          totals[key] += weights * maximum(Floats{}, dots[key][vector]);
        }
      }
    }
    for (int32_t key = 0; key < kStepKeys; ++key) {
      sums[key] = 0;
      for (int32_t lane = 0; lane < kLanes; ++lane) sums[key] += totals[key][lane];
    }
  }

 private:
  alignas(64) float values_[kIndexChannels][kMaxIndexHeads]{};
  float weights_[kMaxIndexHeads]{};
  int32_t heads_;
};

}  // namespace

uint32_t score_keys(const LogitsCall& call, RowPlace at, Range keys, float* logits) {
  const Query query(call, at);
  uint32_t errors = 0;
  Channels widened[kStepKeys]{};
  for (int32_t first = keys.begin; first < keys.end; first += kStepKeys) {
    const int32_t count = lesser(kStepKeys, keys.end - first);
    const float* scales[kStepKeys]{};
    for (int32_t key = 0; key < count; ++key) {
      const KeyPlace place = call.keys.table.locate(at.batch, first + key);
      if (!call.keys.table.holds(place)) continue;
      widen(call.keys.codes_at(place), kIndexChannels, 1, widened[key]);
      scales[key] = call.keys.scale_at(place);
    }
    float sums[kStepKeys];
    query.score(widened, sums);
    for (int32_t key = 0; key < count; ++key) {
      if (scales[key] == nullptr) errors = ATTENTILE_BAD_PAGE_TABLE;
      *logits++ = scales[key] != nullptr ? sums[key] * *scales[key] : -kInfinity;
    }
  }
  return errors;
}

}  // namespace attentile::cpu::ATTENTILE_ISA
