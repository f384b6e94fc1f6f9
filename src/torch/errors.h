// Failures, as the exceptions that Python should see.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "attentile/attentile.h"

namespace attentile::binding {

// The stable ABI promises no exception but RuntimeError, so the Python package looks for the
// prefixes below. This one stands for ValueError.
template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  std::ostringstream message;
  message << "invalid: ";
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// This one stands for NotImplementedError.
[[noreturn]] inline void unsupported(const std::string& message) {
  throw std::runtime_error("unsupported: " + message);
}

inline void check(attentile_status status) {
  if (status == ATTENTILE_SUCCESS) return;
  const std::string message = attentile_last_error();
  if (status == ATTENTILE_INVALID_ARGUMENT) reject(message);
  if (status == ATTENTILE_UNSUPPORTED) unsupported(message);
  throw std::runtime_error(message);
}

}  // namespace attentile::binding
