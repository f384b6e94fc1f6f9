// The back ends that take host memory, as a parameter of tests.
#pragma once

#include <gtest/gtest.h>

#include <ostream>
#include <string>
#include <vector>

#include "support.h"

namespace attentile::test {

struct Target {
  const char* name;
  attentile_backend backend;
  const char* instruction_set;
};

inline void PrintTo(const Target& target, std::ostream* stream) { *stream << target.name; }

inline std::vector<Target> built_targets() {
  std::vector<Target> targets{{"cpu", ATTENTILE_BACKEND_CPU, ""},
                              {"cpu_baseline", ATTENTILE_BACKEND_CPU, "baseline"}};
  if (is_built("emulated-hopper")) {
    targets.push_back({"emulated_hopper", ATTENTILE_BACKEND_EMULATED_HOPPER, ""});
    targets.push_back({"emulated_portable", ATTENTILE_BACKEND_EMULATED_PORTABLE, ""});
  }
  return targets;
}

inline bool has_fused_backward(const Problem& problem) {
  return GradientPlan(problem).describe().find("_all_") != std::string::npos;
}

class Backend : public testing::TestWithParam<Target> {
 protected:
  ScopedVariable instruction_set{"ATTENTILE_CPU_ISA", GetParam().instruction_set};
  Problem problem = small_problem(GetParam().backend);
};

}  // namespace attentile::test
