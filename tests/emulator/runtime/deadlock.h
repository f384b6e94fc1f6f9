#pragma once

#include <deque>
#include <string>

#include "runtime/machine.h"

namespace attentile::emulator {

// One line for each run of threads that wait on the same thing.
std::string describe_deadlock(const std::deque<Block>& blocks);

}  // namespace attentile::emulator
