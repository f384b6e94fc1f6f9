// A cache of DeepSeek-V4's entries, in any of its formats: the window's, or a compressor's.
#pragma once

#include <cstdint>

#include "attentile/preparation.h"
#include "core/cache_formats.h"
#include "core/problem.h"

namespace attentile {

class EntryCache {
 public:
  // `dtype` is that of a plain cache.
  EntryCache(const attentile_output& cache, attentile_write_format format, attentile_dtype dtype,
             int64_t page_size)
      : data_(static_cast<char*>(cache.data)), format_(format), dtype_(dtype) {
    const int bytes = format == ATTENTILE_WRITE_V4_PLAIN ? element_bytes(dtype) : 1;
    pages_ = {Divisor(greater(narrow(page_size), 1)), cache.strides.batch * bytes};
    token_stride_bytes_ = cache.strides.token * bytes;
  }

  ATTENTILE_HOST_DEVICE attentile_write_format format() const { return format_; }
  ATTENTILE_HOST_DEVICE attentile_dtype dtype() const { return dtype_; }
  ATTENTILE_HOST_DEVICE const CachePages& pages() const { return pages_; }

  ATTENTILE_HOST_DEVICE char* plain_row(SlotPlace at) const {
    return data_ + at.page * pages_.page_stride + at.token * token_stride_bytes_;
  }

  ATTENTILE_HOST_DEVICE char* v4_codes(SlotPlace at) const {
    return data_ + V4Format::codes(pages_, at);
  }
  ATTENTILE_HOST_DEVICE uint8_t* v4_scales(SlotPlace at) const {
    return reinterpret_cast<uint8_t*>(data_ + V4Format::scales(pages_, at));
  }

  ATTENTILE_HOST_DEVICE char* index_codes(SlotPlace at) const {
    return data_ + IndexFormat::codes(pages_, at);
  }
  ATTENTILE_HOST_DEVICE float* index_scale(SlotPlace at) const {
    return reinterpret_cast<float*>(data_ + IndexFormat::scale(pages_, at));
  }

 private:
  char* data_;
  CachePages pages_{};
  int64_t token_stride_bytes_ = 0;
  attentile_write_format format_;
  attentile_dtype dtype_;
};

}  // namespace attentile
