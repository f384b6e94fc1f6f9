// How the emulator stops a kernel that breaks a rule. The launcher turns it into a Status.
#pragma once

#include <stdexcept>
#include <string>

namespace attentile::emulator {

class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

[[gnu::format(printf, 1, 2)]] std::string format(const char* pattern, ...);
[[noreturn, gnu::cold, gnu::format(printf, 1, 2)]] void fault(const char* pattern, ...);

}  // namespace attentile::emulator
