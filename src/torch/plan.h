// A plan for a problem's back end. Each thread keeps its latest few, since models repeat their
// calls.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "attentile/attentile.h"
#include "attentile/nsa.h"

namespace attentile::binding {

// One of the C API's plan functions, with whatever it takes besides the problem.
class Planner {
 public:
  using Function = attentile_status(const attentile_attention_problem*, attentile_plan**);
  using NsaFunction = attentile_status(const attentile_attention_problem*,
                                       const attentile_nsa_lists*, attentile_plan**);

  explicit Planner(Function& function) : function_(&function) {}
  // Of fp8_attention.
  explicit Planner(const attentile_fp8_method& method);
  Planner(NsaFunction& function, const attentile_nsa_lists& lists);

  attentile_status plan(const attentile_attention_problem& problem, attentile_plan** plan) const;
  // Whether the problem's rows are wider than fp8_attention's method allows.
  bool refuses_widths(const attentile_attention_problem& problem) const;

  bool operator==(const Planner&) const = default;

 private:
  template <class Struct>
  using Words = std::array<uint64_t, sizeof(Struct) / sizeof(uint64_t)>;

  Function* function_ = nullptr;
  NsaFunction* nsa_function_ = nullptr;
  Words<attentile_fp8_method> method_{};
  Words<attentile_nsa_lists> lists_{};
};

// Whether the back end may be given wider rows than the problem's, which takes copies.
enum class Padding : uint8_t { kAllowed, kRefused };

struct Plan {
  attentile_attention_problem problem;  // with its back end chosen, and padded as that needs
  int64_t row_alignment;                // in bytes
  std::unique_ptr<attentile_plan, decltype(&attentile_plan_destroy)> handle;
};

std::shared_ptr<const Plan> find_plan(const attentile_attention_problem& problem,
                                      const Planner& planner, Padding padding);

}  // namespace attentile::binding
