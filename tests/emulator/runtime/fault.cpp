#include "runtime/fault.h"

#include <array>
#include <cstdarg>
#include <cstdio>

namespace attentile::emulator {
namespace {

using Line = std::array<char, 512>;

}  // namespace

std::string format(const char* pattern, ...) {
  Line line;
  va_list arguments;
  va_start(arguments, pattern);
  std::vsnprintf(line.data(), line.size(), pattern, arguments);
  va_end(arguments);
  return line.data();
}

void fault(const char* pattern, ...) {
  Line line;
  va_list arguments;
  va_start(arguments, pattern);
  std::vsnprintf(line.data(), line.size(), pattern, arguments);
  va_end(arguments);
  throw Fault(line.data());
}

}  // namespace attentile::emulator
