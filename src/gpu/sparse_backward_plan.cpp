// The plan of sparse attention's backward pass, and the launches of one run.
//
// Adding each entry's term to FP32 sums in memory would move 4 KiB for it, whenever the sums
// outgrow L2. So the term is written once, in 16 bits and in the order of the lists, and gathered
// once. To bound the memory for that, the tokens are taken in rounds.
#include <cinttypes>
#include <cstdint>
#include <memory>
#include <string>

#include "gpu/plan_parts.h"
#include "gpu/planners.h"
#include "gpu/sparse_backward_params.h"
#include "gpu/wide_backward.h"
#include "ptx/driver.h"

namespace attentile::gpu {
namespace {

struct TiledShape : SparseBackwardShape {
  explicit TiledShape(const SegmentedProblem& problem)
      : SparseBackwardShape(problem),
        head_tiles(greater(ceil_div(heads, term_heads(is_hopper(problem.backend))), 1)) {}

  int64_t token_terms() const { return int64_t{entries} * head_tiles; }

  int32_t head_tiles;
};

// Whole waves of works. Every round passes over the sums, so its terms should far outweigh those.
int32_t round_tokens(const TiledShape& shape, const ptx::DeviceInfo& device) {
  const int64_t sum_bytes = int64_t{shape.slots} * shape.head_dim * 4;
  const int64_t most_bytes = 40 * device.l2_bytes;
  const int64_t usual_bytes = clamped(24 * sum_bytes, 10 * device.l2_bytes, most_bytes);
  const int64_t token_bytes = greater<int64_t>(shape.token_terms(), 1) * shape.head_dim * 2;
  const int64_t works = usual_bytes / token_bytes * shape.head_tiles;
  const int64_t waves = greater<int64_t>(works / device.multiprocessors, 1);
  const int64_t tokens =
      lesser(waves * device.multiprocessors / shape.head_tiles, most_bytes / token_bytes);
  return narrow(lesser<int64_t>(greater<int64_t>(tokens, 1), shape.tokens));
}

class Plan final : public SparseBackwardPlan {
 public:
  Plan(const SegmentedProblem& problem, const ptx::DeviceInfo& device)
      : SparseBackwardPlan(problem),
        shape_(problem),
        multiprocessors_(device.multiprocessors),
        round_tokens_(round_tokens(shape_, device)),
        rounds_(round_tokens_ > 0 ? ceil_div(shape_.tokens, round_tokens_) : 1),
        turns_(problem.v4 && problem.v4->rotary_dtype != ATTENTILE_DTYPE_NONE) {
    const size_t rows = size_t{1} * shape_.tokens * shape_.heads;
    const size_t entries = size_t{1} * round_tokens_ * shape_.entries;
    const size_t slots = shape_.slots;
    const size_t width = shape_.head_dim;
    // These two come first, so that their rows fill whole lines of a well-aligned workspace.
    at_.terms = workspace_.add(entries * shape_.head_tiles * width * sizeof(uint16_t));
    at_.sums = workspace_.add(rounds_ > 1 ? slots * width * sizeof(float) : 0);
    at_.turned = workspace_.add(turns_ ? rows * kRopeChannels * sizeof(uint16_t) : 0);
    at_.statistics = workspace_.add(rows * sizeof(RowStatistics));
    at_.slots = workspace_.add(entries * sizeof(int32_t));
    at_.ranks = workspace_.add(entries * sizeof(uint32_t));
    at_.lengths = workspace_.add(round_tokens_ * sizeof(uint32_t));
    at_.counts = workspace_.add(slots * sizeof(uint32_t));
    at_.places = workspace_.add(slots * sizeof(SlotPlaces));
    at_.entries = workspace_.add(entries * sizeof(uint32_t));
    at_.summed =
        problem.deterministic != 0 ? workspace_.add(entries * sizeof(uint32_t)) : at_.entries;
    at_.used_places = workspace_.add(sizeof(uint32_t));
  }

  size_t workspace_bytes() const override { return workspace_.bytes(); }

  std::string describe() const override {
    return describe_backend(problem().backend) +
           " kernel=sparse_backward rounds=" + std::to_string(rounds_);
  }

  Status run(const SegmentedTensors& tensors, const SparseGradients& gradients, void* workspace,
             const Stream& stream) const override {
    ATTENTILE_TRY(check_layouts(tensors, gradients));
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));
    // An early launch would wait on the very multiprocessors that a margin keeps free.
    const ptx::Launch launch{.blocks = multiprocessors_,
                             .threads = 0,
                             .overlaps_previous = problem().sm_margin == 0,
                             .stream = stream.cuda_stream};
    SparseBackwardParams params = make_params({problem(), tensors, gradients}, workspace);
    const SparseBackwardCall& call = params.call;
    ATTENTILE_TRY(
        launch_wide_statistics(launch, shape_.dtype,
                               {params.rows, narrow(problem().tokens), shape_.heads,
                                kLatentChannels, call.out, call.lse, call.d_out, call.d_lse}));
    if (turns_) ATTENTILE_TRY(launch_d_out_turn(launch, params));
    for (int32_t round = 0; round < rounds_; ++round) {
      params.first_token = round * round_tokens_;
      params.tokens = lesser(round_tokens_, shape_.tokens - params.first_token);
      params.is_first_round = round == 0;
      params.is_last_round = round == rounds_ - 1;
      ATTENTILE_TRY(launch_list_inversion(launch, params, problem().deterministic != 0));
      if (params.works() > 0) ATTENTILE_TRY(kernels_of(problem().backend).terms(launch, params));
      ATTENTILE_TRY(launch_term_sums(launch, params));
    }
    if (gradients.d_sinks == nullptr) return {};
    return launch_d_sinks(launch, params.rows, shape_.heads, tensors.sinks, gradients.d_sinks);
  }

 private:
  struct Offsets {
    size_t terms, sums, turned, statistics;
    size_t slots, ranks, lengths, counts, places, entries, summed, used_places;
  };

  static Status check_layouts(const SegmentedTensors& tensors, const SparseGradients& gradients) {
    ATTENTILE_TRY(check_layout("q", tensors.q));
    ATTENTILE_TRY(check_layout("out", tensors.out));
    ATTENTILE_TRY(check_layout("d_out", gradients.d_out));
    ATTENTILE_TRY(check_layout("d_q", gradients.d_q));
    ATTENTILE_TRY(check_layout("a cache", tensors.keys.cache, 1));
    ATTENTILE_TRY(check_layout("a cache", tensors.extra_keys.cache, 1));
    ATTENTILE_TRY(check_layout("a cache's gradient", gradients.d_cache, 1));
    return check_layout("a cache's gradient", gradients.d_extra_cache, 1);
  }

  SparseBackwardParams make_params(const SparseBackwardCall& call, void* workspace) const {
    const int64_t batch_tokens = problem().tokens;
    const int64_t token_stride = int64_t{shape_.heads} * kRopeChannels;
    auto* const turned = part_of<uint16_t>(workspace, at_.turned);
    const attentile_input turned_tail{turned,
                                      {batch_tokens * token_stride, token_stride, kRopeChannels}};
    const attentile_input given_tail{static_cast<const uint16_t*>(call.d_out.data) +
                                         (shape_.tokens > 0 ? OutputRotation::kFirstChannel : 0),
                                     call.d_out.strides};
    return {.call = call,
            .head_tiles = Divisor(shape_.head_tiles),
            .rows = {.strides = {batch_tokens, 1, shape_.tokens},
                     .count = int64_t{shape_.tokens} * shape_.heads,
                     .statistics = part_of<RowStatistics>(workspace, at_.statistics),
                     .d_q_sums = nullptr,
                     .sum_columns = 0},
            .d_out_tail = turns_ ? turned_tail : given_tail,
            .turned = turned,
            .lists = {.slots = part_of<int32_t>(workspace, at_.slots),
                      .ranks = part_of<uint32_t>(workspace, at_.ranks),
                      .lengths = part_of<uint32_t>(workspace, at_.lengths),
                      .counts = part_of<uint32_t>(workspace, at_.counts),
                      .places = part_of<SlotPlaces>(workspace, at_.places),
                      .used_places = part_of<uint32_t>(workspace, at_.used_places),
                      .entries = part_of<uint32_t>(workspace, at_.entries),
                      .summed = part_of<uint32_t>(workspace, at_.summed)},
            .terms = part_of<uint16_t>(workspace, at_.terms),
            .sums = part_of<float>(workspace, at_.sums)};
  }

  TiledShape shape_;
  int multiprocessors_;
  int32_t round_tokens_;
  int32_t rounds_;
  bool turns_;
  WorkspaceLayout workspace_;
  Offsets at_{};
};

}  // namespace

Status plan_sparse_backward(const SegmentedProblem& problem,
                            std::unique_ptr<SparseBackwardPlan>& plan) {
  ptx::DeviceInfo device{};
  ATTENTILE_TRY(admit_operator(problem, problem.sm_margin, device));
  if (const int64_t terms = TiledShape(problem).token_terms(); terms >= kTokenLimit) {
    return unsupported("a token has %" PRId64 " terms; the backward pass takes under 2^30", terms);
  }
  plan = std::make_unique<Plan>(problem, device);
  return {};
}

}  // namespace attentile::gpu
