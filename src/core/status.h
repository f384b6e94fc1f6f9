// The result of a host call. It holds its message in place, so that failing allocates nothing.
#pragma once

#include <array>
#include <cstdio>

#include "attentile/attentile.h"

namespace attentile {

class [[nodiscard]] Status {
 public:
  Status() { message_[0] = '\0'; }

  template <class... Arguments>
  Status(attentile_status code, const char* format, Arguments... arguments) : code_(code) {
    if constexpr (sizeof...(arguments) == 0) {
      std::snprintf(message_.data(), message_.size(), "%s", format);
    } else {
      std::snprintf(message_.data(), message_.size(), format, arguments...);
    }
  }

  bool ok() const { return code_ == ATTENTILE_SUCCESS; }
  attentile_status code() const { return code_; }
  const char* message() const { return message_.data(); }

 private:
  attentile_status code_ = ATTENTILE_SUCCESS;
  std::array<char, 384> message_;
};

template <class... Arguments>
Status invalid_argument(const char* format, Arguments... arguments) {
  return {ATTENTILE_INVALID_ARGUMENT, format, arguments...};
}

template <class... Arguments>
Status unsupported(const char* format, Arguments... arguments) {
  return {ATTENTILE_UNSUPPORTED, format, arguments...};
}

template <class... Arguments>
Status runtime_error(const char* format, Arguments... arguments) {
  return {ATTENTILE_RUNTIME_ERROR, format, arguments...};
}

}  // namespace attentile

#define ATTENTILE_TRY(call)                                               \
  do {                                                                    \
    if (::attentile::Status status = (call); !status.ok()) return status; \
  } while (false)
