// The Hopper back end's plan: what it accepts, its workspace, and the launches of one run.
#include "hopper/attention.h"

#include <cinttypes>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/validate.h"
#include "hopper/forward_choice.h"
#include "hopper/forward_params.h"
#include "hopper/prepare.h"
#include "ptx/driver.h"

namespace attentile::hopper {
namespace {

#ifdef ATTENTILE_EMULATED
constexpr const char* kBackendName = "emulated-hopper";
#else
constexpr const char* kBackendName = "hopper";
#endif

constexpr int64_t kChunkElements = 8;  // TMA and the stores move 16 bytes at least

Status check_problem(const AttentionProblem& problem) {
  if (problem.dtype == ATTENTILE_DTYPE_FP32) {
    return unsupported("dtype is fp32; the %s back end takes bf16 or fp16", kBackendName);
  }
  if (problem.head_dim % kChunkElements != 0 || problem.value_dim % kChunkElements != 0) {
    return unsupported("head_dim is %" PRId64 " and value_dim %" PRId64
                       "; the %s back end takes multiples of 8, so pad them with zeros",
                       problem.head_dim, problem.value_dim, kBackendName);
  }
  return {};
}

Status check_device(const AttentionProblem& problem, const ptx::DeviceInfo& device) {
  if (device.compute_capability != 90) {
    return unsupported("device %d has compute capability %d.%d; the hopper back end takes 9.0",
                       problem.device, device.compute_capability / 10,
                       device.compute_capability % 10);
  }
  if (problem.sm_margin >= device.multiprocessors) {
    return invalid_argument("sm_margin is %d; it must be under the device's %d multiprocessors",
                            problem.sm_margin, device.multiprocessors);
  }
  return {};
}

Status check_layout(const char* name, const void* data, const Strides& strides) {
  constexpr int64_t kStrideLimit = int64_t{1} << 39;
  const int64_t all = strides.batch | strides.token | strides.head;
  if (reinterpret_cast<uintptr_t>(data) % 16 == 0 && all % kChunkElements == 0 &&
      all < kStrideLimit) {
    return {};
  }
  return unsupported("%s is at %p with strides (%" PRId64 ", %" PRId64 ", %" PRId64
                     "); the %s back end takes multiples of 16 bytes, and strides under 2^40 bytes",
                     name, data, strides.batch, strides.token, strides.head, kBackendName);
}

struct Extents {
  int64_t columns, heads, tokens, slabs;
};

// Tokens below 0 are outside the map, so a packed sequence reads zeros there, not its neighbour.
Status map_tensor(const attentile_input& tensor, const Extents& extents, int box_heads,
                  int box_tokens, ptx::TensorMap& map) {
  const auto wide = [](int64_t value) { return static_cast<uint64_t>(value); };
  const Strides& strides = tensor.strides;
  return ptx::encode_tensor_map(
      {tensor.data,
       {wide(extents.columns), wide(extents.heads), wide(extents.tokens), wide(extents.slabs)},
       {wide(2 * strides.head), wide(2 * strides.token), wide(2 * strides.batch)},
       {64, static_cast<uint32_t>(box_heads), static_cast<uint32_t>(box_tokens), 1}},
      map);
}

class HopperPlan final : public AttentionPlan {
 public:
  HopperPlan(const AttentionProblem& problem, const ForwardChoice& choice, int multiprocessors)
      : problem_(problem),
        choice_(choice),
        multiprocessors_(multiprocessors),
        summary_(mask_summary_shape(problem)),
        listed_(has_input(problem, ATTENTILE_INPUT_CU_SEQLENS_Q | ATTENTILE_INPUT_CU_SEQLENS_K |
                                       ATTENTILE_INPUT_SEQLENS_Q | ATTENTILE_INPUT_SEQLENS_K)) {
    const bool skips_blocks = summary_.size() > 0 || has_input(problem, ATTENTILE_INPUT_KEY_MASK);
    shared_queue_ = listed_ || (choice.works > multiprocessors && (choice.uneven || skips_blocks));
  }

  // The schedule's header, its list of sequences, then the mask's summary.
  size_t workspace_bytes() const override { return schedule_bytes() + summary_.size(); }

  std::string describe() const override {
    const ForwardShape& shape = choice_.kernel->shape;
    const auto number = [](int64_t value) { return std::to_string(value); };
    return std::string("backend=") + kBackendName + " kernel=" + choice_.kernel->name +
           " tile=" + number(shape.rows) + "x" + number(shape.keys) +
           " packed_heads=" + number(choice_.tiling.rows.heads.value()) +
           " schedule=" + (shared_queue_ ? "dynamic" : "static") +
           " blocks=" + number(forward_blocks()) + " splits=1";
  }

  Status run(const AttentionTensors& tensors, void* workspace,
             const Stream& stream) const override {
    if (problem_.q_heads == 0) return {};
    ATTENTILE_TRY(check_layout("q", tensors.q.data, tensors.q.strides));
    ATTENTILE_TRY(check_layout("k", tensors.k.data, tensors.k.strides));
    ATTENTILE_TRY(check_layout("v", tensors.v.data, tensors.v.strides));
    ATTENTILE_TRY(check_layout("out", tensors.out.data, tensors.out.strides));
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem_.device));

    ForwardParams params = forward_params(tensors, static_cast<std::byte*>(workspace));
    // An early launch would wait on the very multiprocessors that a margin keeps free.
    ptx::Launch launch{.blocks = multiprocessors_,
                       .threads = 0,
                       .overlaps_previous = problem_.sm_margin == 0,
                       .stream = stream.cuda_stream};
    if (shared_queue_) ATTENTILE_TRY(launch_schedule(launch, schedule_params(tensors, params)));
    if (choice_.works == 0) return {};
    if (summary_.size() > 0) {
      ATTENTILE_TRY(
          launch_mask_summary(launch, {params.mask_summary, tensors.mask, problem_.mask_dtype,
                                       narrow(problem_.mask_tokens), narrow(problem_.k_tokens)}));
    }
    ATTENTILE_TRY(map_inputs(tensors, params));
    launch.blocks = forward_blocks();
    return choice_.kernel->launch(launch, params);
  }

 private:
  static int32_t narrow(int64_t validated) { return static_cast<int32_t>(validated); }

  int64_t forward_blocks() const { return lesser<int64_t>(choice_.works, multiprocessors_); }

  size_t schedule_bytes() const {
    if (!shared_queue_) return 0;
    return sizeof(ScheduleHeader) + (listed_ ? problem_.batch * sizeof(ListedSequence) : 0);
  }

  ForwardParams forward_params(const AttentionTensors& tensors, std::byte* workspace) const {
    ForwardParams params{};
    params.out = tensors.out;
    params.lse = tensors.lse;
    params.value_dim = narrow(problem_.value_dim);
    params.score = make_score(problem_, tensors);
    params.softmax_scale = SoftmaxScale::of(choice_.kernel->shape.general ? 1 : problem_.scale);
    params.mask_summary = summary_;
    params.mask_summary.cells = reinterpret_cast<uint8_t*>(workspace + schedule_bytes());

    ForwardSchedule& schedule = params.schedule;
    schedule.tiling = choice_.tiling;
    if (shared_queue_) schedule.header = reinterpret_cast<ScheduleHeader*>(workspace);
    if (listed_) {
      schedule.listed = reinterpret_cast<ListedSequence*>(schedule.header + 1);
    } else if (choice_.works > 0) {
      schedule.queries = narrow(problem_.q_tokens);
      schedule.keys = narrow(problem_.k_tokens);
      schedule.works = narrow(choice_.works);
      schedule.order =
          choice_.tiling.order(narrow(problem_.batch), schedule.queries, schedule.keys);
    }
    return params;
  }

  ScheduleParams schedule_params(const AttentionTensors& tensors,
                                 const ForwardParams& forward) const {
    return {.header = forward.schedule.header,
            .listed = forward.schedule.listed,
            .batch = narrow(problem_.batch),
            .queries = query_lengths(problem_, tensors),
            .keys = key_lengths(problem_, tensors),
            .tiling = choice_.tiling,
            .error_flag = tensors.error_flag,
            .out = tensors.out,
            .lse = tensors.lse,
            .heads = narrow(problem_.q_heads),
            .value_dim = forward.value_dim};
  }

  Status map_inputs(const AttentionTensors& tensors, ForwardParams& params) const {
    const AttentionProblem& problem = problem_;
    const RowTiling& rows = choice_.tiling.rows;
    const int64_t q_slabs = packed_q(problem) ? problem.q_tokens : problem.batch;
    ATTENTILE_TRY(map_tensor(tensors.q,
                             {problem.head_dim, problem.q_heads, problem.q_tokens, q_slabs},
                             rows.heads.value(), rows.tokens.value(), params.q));
    const auto map_keys = [&](const attentile_input& tensor, int64_t columns, ptx::TensorMap& map) {
      const int keys = choice_.kernel->shape.keys;
      // Without keys every load lies outside the map, but a map needs some memory to describe.
      if (problem.k_tokens == 0) {
        return map_tensor({tensors.q.data, {}}, {kChunkElements, 1, 1, 1}, 1, keys, map);
      }
      const int64_t slabs = packed_k(problem) ? problem.k_tokens : problem.batch;
      return map_tensor(tensor, {columns, problem.k_heads, problem.k_tokens, slabs}, 1, keys, map);
    };
    ATTENTILE_TRY(map_keys(tensors.k, problem.head_dim, params.k));
    return map_keys(tensors.v, problem.value_dim, params.v);
  }

  AttentionProblem problem_;
  ForwardChoice choice_;
  int multiprocessors_;
  MaskSummary summary_;
  bool listed_;        // the lengths are on the device
  bool shared_queue_;  // blocks claim works from one counter
};

}  // namespace

Status plan_attention(const AttentionProblem& problem, std::unique_ptr<AttentionPlan>& plan) {
  ATTENTILE_TRY(check_problem(problem));
  ptx::DeviceInfo device{};
  ATTENTILE_TRY(ptx::query_device(problem.device, device));
  ATTENTILE_TRY(check_device(problem, device));
  device.multiprocessors -= problem.sm_margin;
  ForwardChoice choice{};
  ATTENTILE_TRY(choose_forward(problem, device, choice));
  if (choice.works >= kTokenLimit) {
    return unsupported("the problem has %" PRId64 " tiles of queries; one call takes under 2^30",
                       choice.works);
  }
  plan = std::make_unique<HopperPlan>(problem, choice, device.multiprocessors);
  return {};
}

}  // namespace attentile::hopper
