// The plans of NSA's choice of blocks, and of its selection attention in both passes.
#include <cinttypes>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "gpu/nsa_params.h"
#include "gpu/plan_parts.h"
#include "gpu/planners.h"
#include "ptx/driver.h"

namespace attentile::gpu {
namespace {

struct Target {
  ptx::DeviceInfo device;
  NsaVariant variant;
  attentile_backend backend;

  const Kernels& kernels() const { return kernels_of(backend); }
};

Status find_target(const NsaProblem& problem, Target& target) {
  ATTENTILE_TRY(admit_problem(problem, target.device));
  target.backend = problem.backend;
  for (const int width : kNsaWidths) {
    target.variant = {problem.dtype, width};
    if (problem.head_dim <= width && problem.value_dim <= lesser(width, 128)) return {};
  }
  if (problem.head_dim > 192) {
    return unsupported("head_dim is %" PRId64 "; NSA on the %s back end takes up to 192",
                       problem.head_dim, backend_name(problem.backend));
  }
  return unsupported("value_dim is %" PRId64 "; NSA on the %s back end takes up to 128",
                     problem.value_dim, backend_name(problem.backend));
}

std::string describe_kernel(const char* name, const Target& target) {
  return describe_backend(target.backend) + " kernel=" + name + "_d" +
         std::to_string(target.variant.width);
}

int64_t token_count(const NsaProblem& problem) {
  return SideRows::count(packed_q(problem), problem.batch, problem.q_tokens);
}

class Select final : public SelectPlan {
 public:
  Select(const NsaProblem& problem, const Target& target)
      : SelectPlan(problem),
        target_(target),
        tile_tokens_(narrow(clamped<int64_t>(problem.max_seqlen_q, 1, kMostTileTokens))),
        row_floats_(narrow(round_up<int64_t>(problem.max_seqlen_k, 8))),
        tiles_(TileSlots::count(packed_q(problem), problem.batch, problem.q_tokens,
                                problem.max_seqlen_q, tile_tokens_)),
        round_tiles_(lesser(
            tiles_, greater<int64_t>(kRoundInL2s * target.device.l2_bytes / tile_bytes(), 1))) {}

  size_t workspace_bytes() const override { return round_tiles_ * tile_bytes(); }

  std::string describe() const override {
    return describe_kernel("nsa_select", target_) +
           " rounds=" + std::to_string(tiles_ > 0 ? ceil_div(tiles_, round_tiles_) : 0);
  }

  Status run(const AttentionTensors& tensors, const SelectOutputs& outputs, void* workspace,
             const Stream& stream) const override {
    ATTENTILE_TRY(check_layout("q", tensors.q));
    ATTENTILE_TRY(check_layout("k", tensors.k));
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));
    const Sequences sequences(problem(), tensors);
    SelectParams params{.sequences = sequences,
                        .tiles = {sequences.queries, sequences.batch, tile_tokens_},
                        .ranking = BlockRanking(problem()),
                        .q = {tensors.q, narrow(problem().head_dim)},
                        .k = {tensors.k, narrow(problem().head_dim)},
                        .lse = tensors.lse,
                        .outputs = outputs,
                        .error_flag = tensors.error_flag,
                        .weights = static_cast<float*>(workspace),
                        .row_floats = row_floats_,
                        .k_heads = narrow(problem().k_heads),
                        .group = problem().group(),
                        .first_tile = 0,
                        .round_tiles = 0,
                        .scale = problem().scale};
    const ptx::Launch launch = base_launch(problem(), target_.device.multiprocessors, stream);
    if (has_device_lengths(problem())) ATTENTILE_TRY(launch_list_clearing(launch, params));
    for (; params.first_tile < tiles_; params.first_tile += params.round_tiles) {
      params.round_tiles = narrow(lesser(round_tiles_, tiles_ - params.first_tile));
      ATTENTILE_TRY(launch_select_round(launch, target_.kernels(), target_.variant, params));
    }
    return {};
  }

 private:
  static constexpr int64_t kMostTileTokens = 128;
  static constexpr int64_t kRoundInL2s = 4;

  int64_t tile_bytes() const {
    return greater<int64_t>(row_floats_, 1) * tile_tokens_ * problem().k_heads * 4;
  }

  Target target_;
  int32_t tile_tokens_;
  int32_t row_floats_;
  int64_t tiles_;
  int64_t round_tiles_;
};

// The launch of a kernel whose rows are queries.
class RowPass {
 public:
  RowPass(const NsaProblem& problem, const Target& target, bool makes_d_q,
          WorkspaceLayout& workspace)
      : target_(target),
        shape_{
            problem.dtype,         0,    0, 16 * selection_warps(target.variant.width, makes_d_q),
            BlockSpans::kMostKeys, false},
        schedule_(problem, tile(problem), target.device.multiprocessors, workspace) {}

  std::string describe() const { return schedule_.describe("nsa_selection", shape_); }

  template <class Start>
  Status run(const NsaProblem& problem, const SelectionTensors& tensors, const RowOutputs& outputs,
             SelectionParams& params, void* workspace, ptx::Launch launch, Start start) const {
    ATTENTILE_TRY(schedule_.prepare(launch, problem, tensors, outputs, workspace, params.schedule));
    if (schedule_.blocks() == 0) return {};
    params.pages = make_page_table(problem, tensors);
    params.scale = SoftmaxScale::of(problem.scale);
    params.out = outputs.first.tensor;
    params.error_flag = tensors.error_flag;
    if (!is_paged(problem) && is_hopper(problem.backend)) {
      const TensorMapper keys(problem, RowAxis::kKeys, 1, params.spans.keys(), tensors.q.data);
      ATTENTILE_TRY(keys.map(tensors.k, problem.head_dim, params.k_map));
      ATTENTILE_TRY(keys.map(tensors.v, problem.value_dim, params.v_map));
    }
    launch.blocks = schedule_.blocks();
    return start(launch, target_.variant, params);
  }

 private:
  // Heads share a list, so a tile takes as many as it can.
  TiledProblem tile(const NsaProblem& problem) const {
    int32_t heads = clamped(problem.group(), 1, shape_.rows);
    while (problem.group() % heads != 0) --heads;
    TiledProblem tiled =
        tile_with(problem, target_.device, {Divisor(heads), Divisor(shape_.rows / heads)});
    tiled.uneven = true;
    return tiled;
  }

  Target target_;
  TileShape shape_;
  SchedulePlan schedule_;
};

SelectionInputs make_inputs(const NsaProblem& problem, const SelectionTensors& tensors) {
  return {.q = {tensors.q, narrow(problem.head_dim)},
          .k = {tensors.k, narrow(problem.head_dim)},
          .v = {tensors.v, narrow(problem.value_dim)},
          .lists = {problem, tensors},
          .spans = BlockSpans(problem.lists.block_size),
          .d_out = {},
          .statistics = nullptr,
          .statistics_strides = {}};
}

Status check_layouts(const NsaProblem& problem, const SelectionTensors& tensors) {
  ATTENTILE_TRY(check_forward_layouts(problem, tensors));
  ATTENTILE_TRY(check_layout("compression_out", tensors.nsa.compression_out));
  ATTENTILE_TRY(check_layout("window_out", tensors.nsa.window_out));
  return check_layout("selection_out", tensors.nsa.selection_out);
}

class Selection final : public SelectionPlan {
 public:
  Selection(const NsaProblem& problem, const Target& target)
      : SelectionPlan(problem), target_(target), pass_(problem, target, false, workspace_) {}

  size_t workspace_bytes() const override { return workspace_.bytes(); }

  std::string describe() const override {
    return describe_backend(problem().backend) + " " + pass_.describe();
  }

  Status run(const SelectionTensors& tensors, void* workspace,
             const Stream& stream) const override {
    if (problem().q_heads == 0) return {};
    ATTENTILE_TRY(check_layouts(problem(), tensors));
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));
    SelectionParams params{};
    static_cast<SelectionInputs&>(params) = make_inputs(problem(), tensors);
    params.lse = tensors.lse;
    params.nsa = tensors.nsa;
    const attentile_output& own = tensors.nsa.selection_out;
    const RowOutputs outputs{narrow(problem().q_heads),
                             {tensors.out, params.v.columns},
                             {own, own.data != nullptr ? params.v.columns : 0},
                             tensors.lse,
                             tensors.nsa.max_logits};
    return pass_.run(problem(), tensors, outputs, params, workspace,
                     base_launch(problem(), target_.device.multiprocessors, stream),
                     target_.kernels().selection);
  }

 private:
  Target target_;
  WorkspaceLayout workspace_;
  RowPass pass_;
};

int64_t block_count(const NsaProblem& problem) {
  return TileSlots::count(packed_k(problem), problem.batch, problem.k_tokens, problem.max_seqlen_k,
                          problem.lists.block_size);
}

class SelectionBackward final : public SelectionBackwardPlan {
 public:
  SelectionBackward(const NsaProblem& problem, const Target& target)
      : SelectionBackwardPlan(problem), target_(target), pass_(problem, target, true, workspace_) {
    const int64_t rows = token_count(problem) * problem.q_heads;
    const int64_t lists = problem.k_heads * block_count(problem);
    const int64_t entries = token_count(problem) * problem.k_heads * problem.lists.count;
    const int64_t piece_floats = int64_t{BlockSpans(problem.lists.block_size).count()} *
                                 BlockSpans::kMostKeys * (problem.head_dim + problem.value_dim);
    piece_readers_ =
        greater(ceil_div(entries, kPiecesToAMultiprocessor * target.device.multiprocessors),
                ceil_div<int64_t>(kLeastPieceRows, greater(problem.group(), 1)));
    // Pieces are over half full.
    most_pieces_ = piece_readers_ < problem.max_seqlen_q ? 2 * entries / piece_readers_ : 0;
    at_.gated_d_out =
        workspace_.add(problem.lists.gated != 0 ? rows * problem.value_dim * sizeof(uint16_t) : 0);
    at_.statistics = workspace_.add(rows * sizeof(SelectionStatistics));
    at_.marks = workspace_.add(lists * mark_words() * sizeof(uint32_t));
    at_.claimed = workspace_.add(2 * sizeof(uint32_t));
    at_.readers = workspace_.add(lists * sizeof(Readers));
    at_.reader_tokens = workspace_.add(entries * sizeof(int32_t));
    at_.piece_owners = workspace_.add(most_pieces_ * sizeof(int32_t));
    at_.piece_sums = workspace_.add(most_pieces_ * piece_floats * sizeof(float));
  }

  size_t workspace_bytes() const override { return workspace_.bytes(); }

  std::string describe() const override {
    return describe_kernel("nsa_key_gradients", target_) +
           " most_pieces=" + std::to_string(most_pieces_) + " " + pass_.describe();
  }

  Status run(const SelectionTensors& tensors, const SelectionGradients& gradients, void* workspace,
             const Stream& stream) const override {
    ATTENTILE_TRY(check_layouts(problem(), tensors));
    ATTENTILE_TRY(check_layout("d_out", gradients.d_out));
    ATTENTILE_TRY(check_layout("d_q", gradients.d_q));
    ATTENTILE_TRY(check_layout("d_k", gradients.d_k));
    ATTENTILE_TRY(check_layout("d_v", gradients.d_v));
    ATTENTILE_TRY(check_layout("d_compression_out", gradients.nsa.d_compression_out));
    ATTENTILE_TRY(check_layout("d_window_out", gradients.nsa.d_window_out));
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem().device));
    const ptx::Launch launch = base_launch(problem(), target_.device.multiprocessors, stream);
    const KeyGradientParams by_keys = make_params(tensors, gradients, workspace);
    ATTENTILE_TRY(launch_selection_statistics(launch, problem().dtype, by_keys));
    ATTENTILE_TRY(launch_key_gradients(launch, target_.kernels(), target_.variant, by_keys));
    if (problem().q_heads == 0) return {};
    SelectionParams by_queries{};
    static_cast<SelectionInputs&>(by_queries) = static_cast<const SelectionInputs&>(by_keys);
    const RowOutputs outputs{narrow(problem().q_heads), {gradients.d_q, by_keys.q.columns}, {}, {}};
    return pass_.run(problem(), tensors, outputs, by_queries, workspace, launch,
                     target_.kernels().selection_d_q);
  }

 private:
  static constexpr int64_t kPiecesToAMultiprocessor = 4;
  static constexpr int64_t kLeastPieceRows = 256;

  struct Offsets {
    size_t gated_d_out, statistics, marks, claimed, readers, reader_tokens, piece_owners,
        piece_sums;
  };

  int32_t mark_words() const { return narrow(ceil_div<int64_t>(problem().max_seqlen_q, 32)); }

  Strides dense_strides(int64_t columns) const {
    const int64_t token = problem().q_heads * columns;
    return {packed_q(problem()) ? token : problem().q_tokens * token, token, columns};
  }

  KeyGradientParams make_params(const SelectionTensors& tensors,
                                const SelectionGradients& gradients, void* workspace) const {
    KeyGradientParams params{};
    static_cast<SelectionInputs&>(params) = make_inputs(problem(), tensors);
    params.given_d_out = gradients.d_out;
    params.d_out = {gradients.d_out, params.v.columns};
    if (problem().lists.gated != 0) {
      params.gated_d_out = {part_of<uint16_t>(workspace, at_.gated_d_out),
                            dense_strides(problem().value_dim)};
      params.d_out.tensor = {params.gated_d_out.data, params.gated_d_out.strides};
    }
    params.statistics = part_of<SelectionStatistics>(workspace, at_.statistics);
    params.statistics_strides = dense_strides(1);
    params.sequences = {problem(), tensors};
    params.tokens = {params.sequences.queries, params.sequences.batch};
    params.blocks = {params.sequences.keys, params.sequences.batch, problem().lists.block_size};
    params.k_heads = Divisor(narrow(problem().k_heads));
    params.group = Divisor(greater(problem().group(), 1));
    params.token_count = problem().q_heads > 0 ? narrow(token_count(problem())) : 0;
    params.block_count = narrow(block_count(problem()));
    params.scale = problem().scale;
    params.d_lse = gradients.d_lse;
    params.lse = tensors.lse;
    params.d_k = gradients.d_k;
    params.d_v = gradients.d_v;
    params.nsa = tensors.nsa;
    params.nsa_gradients = gradients.nsa;
    params.marks = part_of<uint32_t>(workspace, at_.marks);
    params.mark_words = mark_words();
    params.claimed = part_of<uint32_t>(workspace, at_.claimed);
    params.readers = part_of<Readers>(workspace, at_.readers);
    params.reader_tokens = part_of<int32_t>(workspace, at_.reader_tokens);
    params.piece_readers = narrow(piece_readers_);
    params.most_pieces = narrow(most_pieces_);
    params.piece_owners = part_of<int32_t>(workspace, at_.piece_owners);
    params.piece_sums = part_of<float>(workspace, at_.piece_sums);
    return params;
  }

  Target target_;
  WorkspaceLayout workspace_;
  RowPass pass_;
  int64_t piece_readers_ = 0;
  int64_t most_pieces_ = 0;
  Offsets at_{};
};

}  // namespace

Status plan_select(const NsaProblem& problem, std::unique_ptr<SelectPlan>& plan) {
  NsaProblem without_values = problem;
  without_values.value_dim = 0;
  Target target{};
  ATTENTILE_TRY(find_target(without_values, target));
  plan = std::make_unique<Select>(problem, target);
  return {};
}

Status plan_selection(const NsaProblem& problem, std::unique_ptr<SelectionPlan>& plan) {
  Target target{};
  ATTENTILE_TRY(find_target(problem, target));
  plan = std::make_unique<Selection>(problem, target);
  return {};
}

Status plan_selection_backward(const NsaProblem& problem,
                               std::unique_ptr<SelectionBackwardPlan>& plan) {
  Target target{};
  ATTENTILE_TRY(find_target(problem, target));
  if (block_count(problem) >= kTokenLimit / 4 / problem.k_heads) {
    return unsupported("k has too many blocks for one backward call; split the batch");
  }
  plan = std::make_unique<SelectionBackward>(problem, target);
  return {};
}

}  // namespace attentile::gpu
