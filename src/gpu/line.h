// A warp's view of the line of core/splitting.h. The whole warp calls each function.
#pragma once

#include <cstdint>

#include "core/splitting.h"
#include "gpu/decode_params.h"
#include "ptx/global.h"
#include "ptx/math.h"
#include "ptx/thread.h"
#include "tile/registers.h"
#include "tile/scan.h"

namespace attentile::gpu {

// Where the sequences lie on the line.
class Line {
 public:
  ATTENTILE_DEVICE Line(const int32_t* schedule, int32_t batch)
      : schedule_(schedule), batch_(batch) {}

  // Until this follows the wait for the previous kernel, reads give only a guess.
  ATTENTILE_DEVICE void trust_memory() { peeks_ = false; }
  ATTENTILE_DEVICE auto reader() const {
    return [peeks = peeks_](const int32_t* word) { return peeks ? ptx::peek(word) : *word; };
  }

  // Stands in for a schedule. Each lane gives its own sequence's.
  ATTENTILE_DEVICE void set_width(int32_t width) { own_end_ = tile::running_sum(width); }

  ATTENTILE_DEVICE int32_t length() const { return end_of(batch_ - 1); }

  ATTENTILE_DEVICE Range of(int32_t sequence) const {
    return {sequence > 0 ? end_of(sequence - 1) : 0, end_of(sequence)};
  }

  // The first sequence that ends after `place`.
  ATTENTILE_DEVICE int32_t find(int32_t place) const {
    if (schedule_ == nullptr) return ptx::count_ones(ptx::ballot(own_end_ <= place));
    int32_t first = 0;
    for (int32_t step = batch_; step > 1;) {
      step = ceil_div(step, tile::kWarpThreads);
      const int32_t probe = first + (ptx::lane_index() + 1) * step - 1;
      first += step * ptx::count_ones(ptx::ballot(probe < batch_ && end_of(probe) <= place));
    }
    return first;
  }

 private:
  ATTENTILE_DEVICE int32_t end_of(int32_t sequence) const {
    if (schedule_ == nullptr) return ptx::shuffle(own_end_, sequence);
    return clamped(reader()(schedule_ + sequence), 0, kTokenLimit);
  }

  const int32_t* schedule_;
  int32_t batch_;
  int32_t own_end_ = 0;
  bool peeks_ = true;
};

}  // namespace attentile::gpu
