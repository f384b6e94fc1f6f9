// The explicit mask, as terms to add to logits, of which -inf hides its key; and a custom mask, as
// bits.
#pragma once

#include <cstdint>
#include <span>

#include "cpu/convert.h"
#include "cpu/kernel.h"

namespace attentile::cpu::ATTENTILE_ISA {

enum class MaskEffect : uint8_t { kNone, kSome, kHidesAll };

inline float mask_term(uint8_t visible) { return visible != 0 ? 0.0F : -kInfinity; }

template <class Element>
float mask_term(Element added) {
  return to_float(added);
}

// Reads the mask of `rows` at `keys`. Only with kSome does it write `terms`, as [key][row].
inline MaskEffect read_mask(const Score& score, const Sequence& sequence,
                            std::span<const RowIndex> rows, Range keys, float* terms) {
  if (score.mask_dtype == ATTENTILE_DTYPE_NONE) return MaskEffect::kNone;
  const int32_t count = keys.size();
  const auto read = [&]<class Element>(Element) {
    const auto entries_of = [&](RowIndex row) {
      return score.mask_of<Element>(sequence, row.token, row.head) + keys.begin;
    };
    uint32_t shows = 0;
    uint32_t changes = 0;
    for (const RowIndex row : rows) {
      const Element* entries = entries_of(row);
      for (int32_t key = 0; key < count; ++key) {
        shows |= static_cast<uint32_t>(mask_term(entries[key]) != -kInfinity);
        changes |= static_cast<uint32_t>(mask_term(entries[key]) != 0);
      }
    }
    if (shows == 0) return MaskEffect::kHidesAll;
    if (changes == 0) return MaskEffect::kNone;

    for (size_t row = 0; row < rows.size(); ++row) {
      const Element* entries = entries_of(rows[row]);
      // Converting apart from the scattered stores vectorises, and so does not branch on entries.
      float row_terms[kBlockKeys];
      for (int32_t key = 0; key < count; ++key) row_terms[key] = mask_term(entries[key]);
      for (int32_t key = 0; key < count; ++key) terms[key * rows.size() + row] = row_terms[key];
    }
    return MaskEffect::kSome;
  };
  if (score.mask_dtype == ATTENTILE_DTYPE_BOOL) return read(uint8_t{});
  return with_element_type(score.mask_dtype, read);
}

class CustomBits {
 public:
  // For up to 128 keys.
  // NOLINTNEXTLINE(*-member-init): most calls have no mask, and must not pay for the words
  CustomBits(const CustomMask& mask, int32_t batch, std::span<const RowIndex> rows, Range keys)
      : rows_(static_cast<int32_t>(rows.size())), keys_(keys.size()) {
    if (!mask.exists()) return;
    uint32_t shows = 0;
    uint32_t hides = 0;
    for (int32_t word = 0; 32 * word < keys_; ++word) {
      const int32_t first = keys.begin + 32 * word;
      const uint32_t existing = bits_within(keys, first);
      for (int32_t row = 0; row < rows_; ++row) {
        words_[word][row] = mask.bits({batch, rows[row].head}, rows[row].token, first);
        shows |= words_[word][row] & existing;
        hides |= ~words_[word][row] & existing;
      }
    }
    if (hides != 0) effect_ = shows != 0 ? MaskEffect::kSome : MaskEffect::kHidesAll;
  }

  bool hides_all() const { return effect_ == MaskEffect::kHidesAll; }

  // `logits` is [key][row].
  void hide(float* logits) const {
    if (effect_ == MaskEffect::kNone) return;
    for (int32_t key = 0; key < keys_; ++key, logits += rows_) {
      for (int32_t row = 0; row < rows_; ++row) {
        logits[row] = (words_[key / 32][row] >> key % 32 & 1U) != 0 ? logits[row] : -kInfinity;
      }
    }
  }

 private:
  int32_t rows_;
  int32_t keys_;
  MaskEffect effect_ = MaskEffect::kNone;
  uint32_t words_[4][kMaxStripRows];
};

}  // namespace attentile::cpu::ATTENTILE_ISA
