// The checks that each operator's validation is made of.
#pragma once

#include <cstdint>

#include "core/problem.h"
#include "core/status.h"

namespace attentile {

const char* dtype_name(attentile_dtype dtype);

Status check_range(const char* name, int64_t value, int64_t low, int64_t high);
Status check_float_dtype(const char* name, attentile_dtype dtype);
Status check_cpu_threads(int32_t cpu_threads);
Status check_pool(int64_t pages, int64_t page_size);
Status check_entry_rule(int64_t length, int64_t stride);

struct Shape {
  bool packed;
  int64_t batch, tokens, heads;

  bool empty() const { return (batch == 0 && !packed) || tokens == 0 || heads == 0; }
};

Status check_pointer(const char* name, const void* data, bool expected, bool empty, int alignment);

// Afterwards a packed tensor's batch stride is its token stride (see core/sequence.h), and any
// other axis of extent 1 has stride 0.
Status normalise_strides(const char* name, Strides& strides, const Shape& shape);

template <class Tensor>
Status check_tensor(const char* name, Tensor& tensor, const Shape& shape, attentile_dtype dtype,
                    bool expected = true) {
  ATTENTILE_TRY(check_pointer(name, tensor.data, expected, shape.empty(), element_bytes(dtype)));
  return normalise_strides(name, tensor.strides, shape);
}

// Also refuses rows that overlap.
Status check_output(const char* name, attentile_output& tensor, const Shape& shape,
                    attentile_dtype dtype, int64_t row_elements, bool expected = true);

}  // namespace attentile
