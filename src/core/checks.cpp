#include "core/checks.h"

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstdint>
#include <utility>

namespace attentile {
namespace {

// Taken from the smallest stride up, each axis must step over all that lies inside it.
Status check_no_overlap(const char* name, const Strides& strides, const Shape& shape,
                        int64_t row_elements) {
  if (shape.empty()) return {};
  std::array<std::pair<int64_t, int64_t>, 3> axes{{{strides.batch, shape.packed ? 1 : shape.batch},
                                                   {strides.token, shape.tokens},
                                                   {strides.head, shape.heads}}};
  std::ranges::sort(axes);
  int64_t span = row_elements;
  for (const auto& [stride, extent] : axes) {
    if (extent > 1 && stride < span) {
      return invalid_argument("%s has strides (%" PRId64 ", %" PRId64 ", %" PRId64
                              "), so its rows overlap; each needs memory of its own",
                              name, strides.batch, strides.token, strides.head);
    }
    span += stride * (extent - 1);
  }
  return {};
}

}  // namespace

const char* dtype_name(attentile_dtype dtype) {
  constexpr std::array kNames{"none", "bf16", "fp16", "fp32", "bool", "fp8_e4m3", "int8"};
  return static_cast<size_t>(dtype) < kNames.size() ? kNames[dtype] : "unknown";
}

Status check_range(const char* name, int64_t value, int64_t low, int64_t high) {
  if (low <= value && value <= high) return {};
  return invalid_argument("%s is %" PRId64 "; it must be from %" PRId64 " to %" PRId64, name, value,
                          low, high);
}

Status check_float_dtype(const char* name, attentile_dtype dtype) {
  if (dtype == ATTENTILE_DTYPE_BF16 || dtype == ATTENTILE_DTYPE_FP16 ||
      dtype == ATTENTILE_DTYPE_FP32) {
    return {};
  }
  return invalid_argument("%s is %s; it must be bf16, fp16 or fp32", name, dtype_name(dtype));
}

Status check_cpu_threads(int32_t cpu_threads) {
  return check_range("cpu_threads", cpu_threads, 1, 1 << 16);
}

Status check_entry_rule(int64_t length, int64_t stride) {
  constexpr int64_t kMostTokens = 1 << 24;
  ATTENTILE_TRY(check_range("length (of an entry)", length, 1, kMostTokens));
  return check_range("stride (between entries)", stride, 1, kMostTokens);
}

Status check_pool(int64_t pages, int64_t page_size) {
  ATTENTILE_TRY(check_range("pages", pages, 0, INT32_MAX));
  return check_range("page_size", page_size, 1, kTokenLimit - 1);
}

Status check_pointer(const char* name, const void* data, bool expected, bool empty, int alignment) {
  if (!expected && data != nullptr) {
    return invalid_argument("%s was passed, but the plan's problem does not declare it", name);
  }
  if (expected && !empty && data == nullptr) {
    return invalid_argument("%s is null; the plan needs it", name);
  }
  if (reinterpret_cast<uintptr_t>(data) % alignment != 0) {
    return invalid_argument("%s is at %p; it must be aligned to %d bytes", name, data, alignment);
  }
  return {};
}

Status normalise_strides(const char* name, Strides& strides, const Shape& shape) {
  if (shape.tokens <= 1) strides.token = 0;
  if (shape.heads <= 1) strides.head = 0;
  if (shape.batch <= 1) strides.batch = 0;
  if (shape.packed) strides.batch = strides.token;
  const int64_t lowest = std::min({strides.batch, strides.token, strides.head});
  if (lowest >= 0) return {};
  return invalid_argument("%s has a stride of %" PRId64 "; none may be negative", name, lowest);
}

Status check_output(const char* name, attentile_output& tensor, const Shape& shape,
                    attentile_dtype dtype, int64_t row_elements, bool expected) {
  ATTENTILE_TRY(check_tensor(name, tensor, shape, dtype, expected));
  return expected ? check_no_overlap(name, tensor.strides, shape, row_elements) : Status();
}

}  // namespace attentile
