// What the operators that prepare DeepSeek's queries and caches share.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>

#include "attentile/preparation.h"
#include "checks.h"
#include "inputs.h"

namespace attentile::binding {

using Optional = std::optional<Tensor>;

inline constexpr ScalarType kFp8 = ScalarType::Float8_e4m3fn;
inline constexpr std::array kByteTypes{ScalarType::Byte, ScalarType::Char, kFp8};
inline constexpr int64_t kRopeDim = 64;
inline constexpr int64_t kIndexDim = 128;
inline constexpr int64_t kV4Dim = 512;
inline constexpr int64_t kIndexTokenBytes = 132;
inline constexpr int64_t kV4TokenBytes = 584;
inline constexpr int64_t kRowAlignment = 16;

inline void check_table_shape(const char* name, const Tensor& table) {
  if (table.dim() == 2 && table.size(1) == kRopeDim) return;
  reject_shape(name, table, "it must be [positions, 64]: 32 cosines, then 32 sines");
}

// The checks of a call, whose first input sets the device, the dtype and the number of tokens.
class Checker {
 public:
  Checker(const char* name, const Tensor& first, int64_t rank, const char* axes)
      : name_(name), first_(first) {
    check_dtype(name, first, kInputTypes);
    if (first.dim() != rank) reject_shape(name, first, "it must be ", axes);
  }

  int64_t tokens() const { return first_.size(0); }
  ScalarType dtype() const { return first_.scalar_type(); }

  void kind(const char* name, const Tensor& tensor, Dtypes dtypes) const {
    check_device(name, tensor, first_.device(), name_);
    check_dtype(name, tensor, dtypes);
  }

  void rows(const char* name, const Tensor& tensor, Dtypes dtypes, const char* axes,
            std::initializer_list<int64_t> sizes) const {
    kind(name, tensor, dtypes);
    check_shape(name, tensor, axes, sizes);
  }

  // Returns whether they are int64.
  int32_t numbers(const char* name, const Tensor& tensor) const {
    rows(name, tensor, kLengthTypes, "[tokens]", {tokens()});
    return static_cast<int32_t>(tensor.scalar_type() == ScalarType::Long);
  }

  attentile_dtype parameter(const char* name, const Tensor& tensor) const {
    const std::array dtypes{ScalarType::Float, dtype()};
    kind(name, tensor, Dtypes(dtypes).first(dtypes[0] == dtypes[1] ? 1 : 2));
    return api_dtype(tensor.scalar_type());
  }

  attentile_dtype table(const char* name, const Tensor& tensor) const {
    check_table_shape(name, tensor);
    return parameter(name, tensor);
  }

  void scale(const char* name, const Optional& tensor, std::optional<double> value,
             attentile_dtype owner_dtype, const char* owner) const {
    if (tensor) {
      check_device(name, *tensor, first_.device(), name_);
      if (tensor->numel() != 1) reject_shape(name, *tensor, "it must hold one number");
    }
    check_scale(name, tensor, value, owner_dtype, {1, 1}, owner);
  }

 private:
  const char* name_;
  const Tensor& first_;
};

inline RowFormat aligned_rows(const Operand& rows) {
  return {rows.dtype(), rows.size(Operand::kRow), kRowAlignment};
}

inline attentile_input add_rows(Inputs& inputs, const Operand& rows) {
  return inputs.add_input(rows, aligned_rows(rows));
}

// Of a matrix with a row for each token or position.
template <class Rows>
Rows by_token(const Rows& rows) {
  return {rows.data, {0, rows.strides.head, 0}};
}

inline Operand writable(const Tensor& tensor) {
  tensor.mutable_data_ptr();  // gives a copy-on-write tensor memory of its own
  return Operand(tensor);
}

// Returns the length of its last axis.
inline int64_t check_cache(const Tensor& cache) {
  if (cache.dim() != 3 && (cache.dim() != 4 || cache.size(2) != 1)) {
    reject_shape("cache", cache,
                 "it must be [pages, page_size, width] or [pages, page_size, 1, width]");
  }
  if (cache.strides().back() != 1) {
    reject("cache has strides ", sizes_text(cache.strides()),
           "; a cache is never copied, so its last axis must be contiguous");
  }
  return cache.sizes().back();
}

// Of a cache whose scales follow the whole page's codes.
inline void check_whole_pages(const Tensor& cache, const Checker& check) {
  check.kind("cache", cache, kByteTypes);
  if (cache.size(1) > 1 && cache.stride(1) != cache.sizes().back()) {
    reject("cache has strides ", sizes_text(cache.strides()), "; each page must be contiguous");
  }
}

}  // namespace attentile::binding
