// Levels the last wave of the 8-bit kernel. If its works would leave half of the blocks idle, each
// is a relay: one block begins by taking the first half of its keys, and another ends with the
// rest.
//
// The baton is the consumers' FP32 totals, passed where a tensor-core sum starts, so no bit of the
// result changes. Nobody waits for it: a block that finds it missing does the whole work.
#pragma once

#include <cstdint>

#include "core/schedule.h"
#include "gpu/work_queue.h"
#include "ptx/thread.h"

namespace attentile::gpu::hopper {

enum class Leg : uint8_t { kWhole, kFirst, kSecond };

// A WorkQueue whose last works are relays. Those need a static schedule.
class RelayQueue {
 public:
  ATTENTILE_DEVICE RelayQueue(const Schedule& schedule, int32_t relays)
      : queue_(schedule),
        relays_(relays),
        whole_works_(schedule.works - relays),
        turn_(ptx::block_index() - (ptx::block_index() < relays ? ptx::block_count() : 0)) {}

  ATTENTILE_DEVICE bool is_shared() const { return queue_.is_shared(); }

  ATTENTILE_DEVICE void claim_next() {
    queue_.claim_next();
    turn_ += ptx::block_count();
  }

  ATTENTILE_DEVICE Work current(int32_t block_keys) {
    if (relays_ > 0) {
      const bool is_over = leg() == Leg::kSecond && turn_ < whole_works_ + relays_;
      if (is_over) return {};
      queue_.skip_to(leg() == Leg::kWhole ? turn_ : whole_works_ + relay());
    }
    return queue_.current(block_keys);
  }

  ATTENTILE_DEVICE Leg leg() const {
    if (relays_ == 0) return Leg::kWhole;
    if (turn_ < 0) return Leg::kFirst;
    return turn_ < whole_works_ ? Leg::kWhole : Leg::kSecond;
  }

  ATTENTILE_DEVICE int32_t relay() const {
    return turn_ < 0 ? ptx::block_index() : turn_ - whole_works_ - relays_;
  }

 private:
  WorkQueue<false> queue_;
  int32_t relays_;
  int32_t whole_works_;
  int32_t turn_;  // the block's index, plus the number of blocks for each wave
};

}  // namespace attentile::gpu::hopper
