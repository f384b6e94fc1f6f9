// The explicit mask, as terms to add to logits. A term of -inf hides its key.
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

}  // namespace attentile::cpu::ATTENTILE_ISA
