// The slots that one token's entries name. The second segment's entries follow the first's at once.
#pragma once

#include <cstdint>

#include "core/key_segments.h"
#include "core/numeric.h"
#include "core/sparse.h"

namespace attentile {

class TokenSlots {
 public:
  static constexpr int32_t kNone = -1;

  ATTENTILE_HOST_DEVICE TokenSlots(const KeySegments& keys, TokenPlace token)
      : keys_(keys),
        token_(token),
        run_(keys.run_at(token)),
        own_key_(token.token + run_.key_shift),
        first_(keys.entries(0, token, own_key_)),
        second_(keys.entries(1, token, own_key_)) {}

  ATTENTILE_HOST_DEVICE int32_t entries() const { return first_.size() + second_.size(); }
  // Negative if the token sees nothing.
  ATTENTILE_HOST_DEVICE int32_t position() const {
    return own_key_ < 0 ? -1 : keys_.position(own_key_);
  }

  ATTENTILE_HOST_DEVICE uint32_t errors() const { return run_.errors; }
  ATTENTILE_HOST_DEVICE int segment_of(int32_t entry) const {
    return entry < first_.size() ? 0 : 1;
  }

  // Within its segment's cache. A page outside that adds to `errors`.
  ATTENTILE_HOST_DEVICE int32_t own_slot(int32_t entry, uint32_t& errors) const {
    return segment_of(entry) == 0 ? slot_in<0>(first_.begin + entry, errors)
                                  : slot_in<1>(second_.begin + entry - first_.size(), errors);
  }

  // Counted through both caches.
  ATTENTILE_HOST_DEVICE int32_t operator[](int32_t entry) const {
    uint32_t ignored = 0;
    const int32_t slot = own_slot(entry, ignored);
    if (slot == kNone || segment_of(entry) == 0) return slot;
    return slot + static_cast<int32_t>(keys_[0].list.slots());
  }

 private:
  template <int kSegment>
  ATTENTILE_HOST_DEVICE int32_t slot_in(int32_t key, uint32_t& errors) const {
    const KeySegment& segment = keys_[kSegment];
    if (segment.is_listed) {
      key = segment.list.indices(token_)[key];
      if (static_cast<uint32_t>(key) >= keys_.index_limit(kSegment, own_key_)) return kNone;
    }
    if (!segment.is_paged()) return run_.first_slots[kSegment] + key;
    const auto* page = reinterpret_cast<const int32_t*>(segment.page_address(run_.sequence, key));
    const int32_t slot = segment.slot_in(*page, key);
    if (slot == kNone) errors |= segment.bad_page;
    return slot;
  }

  const KeySegments& keys_;
  TokenPlace token_;
  TokenRun run_;
  int32_t own_key_;
  Range first_;
  Range second_;
};

}  // namespace attentile
