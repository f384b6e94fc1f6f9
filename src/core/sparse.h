// Sparse attention: which keys a token's list names, and what a row's results are.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "attentile/sparse.h"
#include "core/cache_formats.h"
#include "core/numeric.h"
#include "core/problem.h"
#include "core/score.h"
#include "core/status.h"

namespace attentile {

using SparseProblem = attentile_sparse_attention_problem;
using SparseTensors = attentile_sparse_attention_tensors;

// Whether it has what only DeepSeek-V4's decoding has.
inline bool has_v4_keys(const SparseProblem& problem) {
  return problem.extra_keys.entries > 0 || problem.key_format == ATTENTILE_KEYS_584_BYTES;
}

// Afterwards `scale` is set.
Status validate_problem(SparseProblem& problem);
// Afterwards the caches' strides count bytes.
Status validate_tensors(const SparseProblem& problem, SparseTensors& tensors,
                        const std::array<const char*, 2>& cache_names = {"cache",
                                                                         "the extra cache"});

struct TokenPlace {
  int32_t batch;
  int32_t token;

  template <class Element>
  ATTENTILE_HOST_DEVICE const Element* in(const attentile_input& tensor, int32_t head = 0) const {
    return static_cast<const Element*>(tensor.data) + offset_of(tensor.strides, batch, token, head);
  }

  template <class Element>
  ATTENTILE_HOST_DEVICE Element* in(const attentile_output& tensor, int32_t head) const {
    return static_cast<Element*>(tensor.data) + offset_of(tensor.strides, batch, token, head);
  }
};

// The one way to a listed key. Lengths and indices are untrusted.
class KeyList {
 public:
  KeyList(const attentile_key_list_shape& shape, const attentile_key_list& tensors)
      : tensors_(tensors),
        pages_{Divisor(narrow(shape.page_size)), tensors.cache.strides.batch},
        slots_(static_cast<uint32_t>(shape.pages * shape.page_size)),
        entries_(narrow(shape.entries)) {}

  ATTENTILE_HOST_DEVICE int32_t entries() const { return entries_; }

  ATTENTILE_HOST_DEVICE uint32_t slots() const { return slots_; }

  // All entries() may be read, whatever the length.
  ATTENTILE_HOST_DEVICE const int32_t* indices(TokenPlace at) const {
    return at.in<int32_t>(tensors_.indices);
  }

  // May be negative, or over entries().
  ATTENTILE_HOST_DEVICE int32_t given_length(TokenPlace at) const {
    return tensors_.lengths.data != nullptr ? *at.in<int32_t>(tensors_.lengths) : entries_;
  }

  ATTENTILE_HOST_DEVICE bool holds(int32_t slot) const {
    return static_cast<uint32_t>(slot) < slots_;
  }

  // Means nothing unless the slot is held.
  ATTENTILE_HOST_DEVICE uintptr_t key_address(int32_t slot) const {
    const SlotPlace at = pages_.place(slot & INT32_MAX);
    const auto bytes = [](uint32_t count, uint64_t stride) { return count * stride; };
    return reinterpret_cast<uintptr_t>(tensors_.cache.data) + bytes(at.page, pages_.page_stride) +
           bytes(at.token, tensors_.cache.strides.token);
  }

  // In the 584-byte format: from a key's address to its scales'.
  ATTENTILE_HOST_DEVICE uint32_t bytes_to_scales(int32_t slot) const {
    const SlotPlace at{0, pages_.place(slot & INT32_MAX).token};
    return static_cast<uint32_t>(V4Format::scales(pages_, at) - V4Format::codes(pages_, at));
  }

 private:
  attentile_key_list tensors_;
  CachePages pages_;
  uint32_t slots_;
  int32_t entries_;
};

// A softmax over some of a row's keys, in logits.
struct alignas(16) KeySums {
  float reference = -kInfinity;
  float sum = 0;  // of exp(logit - reference)
  float largest = -kInfinity;
  float padding = 0;  // named, or the compiler stores the rest byte by byte
};

class SparseResults {
 public:
  SparseResults(const SparseProblem& problem, const SparseTensors& tensors)
      : out_(tensors.out),
        lse_(tensors.lse),
        max_logits_(tensors.max_logits),
        sinks_(tensors.sinks),
        flash_mla_lse_(problem.flash_mla_lse != 0) {}

  template <class Element>
  ATTENTILE_HOST_DEVICE Element* output(TokenPlace at, int32_t head) const {
    return at.in<Element>(out_, head);
  }

  ATTENTILE_HOST_DEVICE float sink(int32_t head) const {
    return sinks_ != nullptr ? sinks_[head] : -kInfinity;
  }

  // Gives the factor that turns the row's weighted values into its output.
  template <class Math>
  ATTENTILE_HOST_DEVICE float finish(TokenPlace at, int32_t head, const KeySums& sums,
                                     bool writes_statistics) const {
    return finish<Math>(at, head, sums, writes_statistics, sink(head));
  }

  template <class Math>
  ATTENTILE_HOST_DEVICE float finish(TokenPlace at, int32_t head, const KeySums& sums,
                                     bool writes_statistics, float sink) const {
    RowResult result = finish_row<Math>(sums.reference, sums.sum, sink);
    if (sink == kInfinity) result = {0, kInfinity};
    if (flash_mla_lse_) {
      result.lse = sums.sum == 0 ? kInfinity : sums.reference + Math::log(sums.sum);
    }
    if (writes_statistics && lse_.data != nullptr) *at.in<float>(lse_, head) = result.lse;
    if (writes_statistics && max_logits_.data != nullptr) {
      *at.in<float>(max_logits_, head) = sums.largest;
    }
    return result.output_scale;
  }

 private:
  attentile_output out_;
  attentile_output lse_;
  attentile_output max_logits_;
  const float* sinks_;
  bool flash_mla_lse_;
};

}  // namespace attentile
