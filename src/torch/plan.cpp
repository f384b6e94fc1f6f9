#include "plan.h"

#include <torch/csrc/stable/ops.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstddef>
#include <utility>
#include <vector>

#include "errors.h"

namespace attentile::binding {
namespace {

using Problem = attentile_attention_problem;

// The GPU kernels move rows in units of 16 bytes, which is 8 elements, or 16 of FP8.
constexpr int64_t kGpuRowAlignment = 16;
constexpr int64_t kGpuWidthStep = 8;
constexpr int64_t kMaxHeadDim = 576;
constexpr int64_t kMaxValueDim = 512;
constexpr int64_t kMaxFp8Dim = 256;
constexpr int64_t kMaxRepairedDim = 128;

// A width that is refused anyway stays as it is, so that the message shows the user's own.
int64_t padded_width(int64_t width, int64_t limit, int64_t step) {
  if (width < 0 || width > limit) return width;
  return (width + step - 1) / step * step;
}

void pad_rows(Problem& problem) {
  const bool has_fp8_output = problem.out_dtype == ATTENTILE_DTYPE_FP8_E4M3;
  const int64_t head_dim = padded_width(problem.head_dim, kMaxHeadDim, kGpuWidthStep);
  const int64_t value_dim = padded_width(problem.value_dim, kMaxValueDim,
                                         has_fp8_output ? kGpuRowAlignment : kGpuWidthStep);
  if (head_dim == problem.head_dim && value_dim == problem.value_dim) return;
  const bool is_latent = (problem.optional_inputs & ATTENTILE_INPUT_Q_LATENT) != 0;
  const double width = static_cast<double>(problem.head_dim) +
                       static_cast<double>(is_latent ? problem.value_dim : 0);
  if (problem.has_scale == 0 && width > 0) {
    problem.has_scale = 1;
    problem.scale = static_cast<float>(1 / std::sqrt(width));
  }
  problem.head_dim = head_dim;
  problem.value_dim = value_dim;
}

std::shared_ptr<const Plan> make_plan(Problem problem, const Planner& planner, Padding padding) {
  check(attentile_select_backend(ATTENTILE_BACKEND_AUTO, problem.device, &problem.backend));
  const bool on_cpu = problem.backend == ATTENTILE_BACKEND_CPU;
  if (!on_cpu && padding == Padding::kAllowed && !planner.refuses_widths(problem))
    pad_rows(problem);
  attentile_plan* handle = nullptr;
  check(planner.plan(problem, &handle));
  Plan plan{problem, on_cpu ? 1 : kGpuRowAlignment, {handle, attentile_plan_destroy}};
  return std::make_shared<const Plan>(std::move(plan));
}

// Planning reads some of the ATTENTILE_ variables, and a program may change them between calls.
// setenv gives each new value an address of its own, so no text needs reading.
class EnvironmentWatch {
 public:
  bool has_changed() {
    if (environ == nullptr) return !std::exchange(entries_, {}).empty();
    // Stops at the first difference, and so at the end of a shorter environment.
    const auto differs = std::mismatch(entries_.begin(), entries_.end(), environ).first;
    if (!entries_.empty() && differs == entries_.end()) return false;
    entries_.clear();
    for (char** entry = environ; *entry != nullptr; ++entry) entries_.push_back(*entry);
    entries_.push_back(nullptr);
    return true;
  }

 private:
  std::vector<char*> entries_;
};

class RecentPlans {
 public:
  std::shared_ptr<const Plan> find(const Problem& problem, const Planner& planner,
                                   Padding padding) {
    if (environment_.has_changed()) entries_ = {};
    const Key key{std::bit_cast<Words>(problem), planner, padding};
    for (const Entry& entry : entries_) {
      if (entry.key == key) return entry.plan;
    }
    Entry& oldest = entries_[made_++ % entries_.size()];
    oldest = {key, make_plan(problem, planner, padding)};
    return oldest.plan;
  }

 private:
  using Words = std::array<uint64_t, sizeof(Problem) / sizeof(uint64_t)>;

  struct Key {
    Words problem{};
    Planner planner{attentile_attention_plan};
    Padding padding{};

    bool operator==(const Key&) const = default;
  };

  struct Entry {
    Key key;
    std::shared_ptr<const Plan> plan;
  };

  std::array<Entry, 8> entries_{};
  size_t made_ = 0;
  EnvironmentWatch environment_;
};

}  // namespace

Planner::Planner(const attentile_fp8_method& method)
    : method_(std::bit_cast<decltype(method_)>(method)) {}

Planner::Planner(NsaFunction& function, const attentile_nsa_lists& lists)
    : nsa_function_(&function), lists_(std::bit_cast<decltype(lists_)>(lists)) {}

attentile_status Planner::plan(const Problem& problem, attentile_plan** plan) const {
  if (function_ != nullptr) return function_(&problem, plan);
  if (nsa_function_ != nullptr) {
    const auto lists = std::bit_cast<attentile_nsa_lists>(lists_);
    return nsa_function_(&problem, &lists, plan);
  }
  const auto method = std::bit_cast<attentile_fp8_method>(method_);
  return attentile_fp8_attention_plan(&problem, &method, plan);
}

bool Planner::refuses_widths(const Problem& problem) const {
  if (function_ != nullptr || nsa_function_ != nullptr) return false;
  const bool repairs = std::bit_cast<attentile_fp8_method>(method_).repair_tau >= 0;
  return std::max(problem.head_dim, problem.value_dim) > (repairs ? kMaxRepairedDim : kMaxFp8Dim);
}

std::shared_ptr<const Plan> find_plan(const Problem& problem, const Planner& planner,
                                      Padding padding) {
  thread_local RecentPlans recent;
  if (problem.device != ATTENTILE_DEVICE_CPU) return recent.find(problem, planner, padding);
  Problem threaded = problem;
  threaded.cpu_threads = static_cast<int32_t>(torch::stable::get_num_threads());
  return recent.find(threaded, planner, padding);
}

}  // namespace attentile::binding
