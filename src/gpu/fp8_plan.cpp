// Plans the 8-bit kernels, for fp8_attention and for inputs that are FP8 already.
#include <cinttypes>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "core/fp8.h"
#include "gpu/fp8_params.h"
#include "gpu/fp8_quantise.h"
#include "gpu/plan_parts.h"
#include "gpu/planners.h"
#include "gpu/tile_choice.h"
#include "ptx/driver.h"

namespace attentile::gpu {
namespace {

// Whether a tile must be one head's span of queries.
bool tiles_are_spans(const Fp8Problem& problem) {
  if (has_fp8_queries(problem)) return false;
  return !has_int8_dots(problem.method) || problem.method.diagonal_first != 0;
}

Status choose_fp8_kernel(const Fp8Problem& problem, const ptx::DeviceInfo& device,
                         Choice<Fp8Kernel>& choice) {
  const bool spans = tiles_are_spans(problem);
  const auto admit = [&](const Fp8Kernel& kernel) {
    const TileShape& tile = kernel.shape.tile;
    return kernel.shape.repairs == repairs(problem.method) &&
           tile.custom == has_custom_mask(problem) && (!spans || tile.rows == kSpanTokens) &&
           (has_fp8_queries(problem) || tile.columns == fp8_block_keys(problem)) &&
           is_allowed_by_pin(kernel.name);
  };
  AttentionProblem stored = problem;
  stored.dtype = problem.method.qk_dtype;
  // Without groups, no heads are packed.
  if (spans) stored.k_heads = greater<int64_t>(problem.q_heads, 1);
  ATTENTILE_TRY(choose_kernel(kernels_of(problem.backend).fp8, admit, RowAxis::kQueries, stored,
                              device, choice));
  if (spans) {
    choice.tiling.units_per_k_head = Divisor(narrow(ceil_div(stored.k_heads, problem.k_heads)));
  }
  return {};
}

// For the quantising kernels, to which all tiles of keys are alike.
AttentionProblem without_masks(AttentionProblem problem) {
  problem.causal = 0;
  problem.window_left = problem.window_right = -1;
  problem.chunk = 0;
  problem.key_range_count = problem.mask_block_size = 0;
  problem.optional_inputs &= ~ATTENTILE_INPUT_KEY_MASK;
  return problem;
}

TiledProblem tile_keys(const AttentionProblem& problem, const ptx::DeviceInfo& device,
                       TileShape shape) {
  shape.rows = shape.columns;
  return tile_problem(without_masks(problem), device, shape, RowAxis::kKeys);
}

// One side's tiles in the workspace.
struct Side {
  Side(const AttentionProblem& problem, const TiledProblem& tiled, int multiprocessors) {
    constexpr int64_t kMostBlocksEach = 64;
    const bool queries = tiled.axis == RowAxis::kQueries;
    const int64_t tile_tokens = tiled.tiling.rows.tokens.value();
    slots.tokens = tiled.tiling.rows.tokens;
    if (queries ? packed_q(problem) : packed_k(problem)) {
      slots.per_unit =
          (queries ? problem.q_tokens : problem.k_tokens) / tile_tokens + problem.batch;
    } else {
      const int64_t longest = queries ? problem.max_seqlen_q : problem.max_seqlen_k;
      slots.per_sequence = narrow(greater<int64_t>(ceil_div(longest, tile_tokens), 1));
      slots.per_unit = problem.batch * slots.per_sequence;
    }
    units = tiled.tiling.units_per_sequence.value();
    blocks = narrow(clamped<int64_t>(tiled.works, 1, kMostBlocksEach * multiprocessors));
  }

  size_t count() const { return static_cast<size_t>(units) * slots.per_unit; }

  // So that no size in bytes overflows.
  Status check() const {
    if (slots.per_unit < (int64_t{1} << 40) / units) return {};
    return unsupported("the problem has %" PRId64 " tiles for each of %d heads, which is too many",
                       slots.per_unit, units);
  }

  ImageSlots slots{};
  int32_t units;
  int32_t blocks;
};

class ImagePlan final : public Fp8Plan {
 public:
  ImagePlan(const Fp8Problem& problem, const Choice<Fp8Kernel>& choice,
            const TiledProblem& key_tiles, int multiprocessors)
      : problem_(problem),
        kernel_(*choice.kernel),
        shape_(kernel_.shape.images()),
        multiprocessors_(multiprocessors),
        queries_(problem, choice, multiprocessors),
        keys_(problem, key_tiles, multiprocessors),
        query_images_(workspace_.add(queries_.count() * shape_.query_bytes())),
        key_images_(workspace_.add(keys_.count() * shape_.key_stride())),
        value_images_(workspace_.add(keys_.count() * shape_.value_stride())),
        row_scales_(workspace_.add(queries_.count() * shape_.rows * sizeof(RowScale))),
        schedule_(problem, choice, multiprocessors, workspace_),
        key_schedule_(without_masks(problem), key_tiles, multiprocessors, workspace_),
        mask_tiles_(problem, choice, shape_.keys, workspace_),
        relays_(count_relays(choice)),
        signals_(workspace_.add(relays_ * sizeof(uint32_t))),
        batons_(workspace_.add(sizeof(float) * relays_ * 2 * shape_.rows *
                               Relays::baton_floats(shape_.width))) {
    const auto heads = static_cast<size_t>(problem.batch * problem.k_heads);
    if (has_key_terms()) live_keys_ = workspace_.add(heads * sizeof(Range));
    if (!has_fp8_queries(problem))
      channels_ = workspace_.add(heads * shape_.width * sizeof(ChannelScale));
  }

  Status check_sizes() const {
    ATTENTILE_TRY(queries_.check());
    return keys_.check();
  }

  size_t workspace_bytes() const override { return workspace_.bytes(); }

  std::string describe() const override {
    return describe_backend(problem_.backend) + " " +
           schedule_.describe(kernel_.name, kernel_.shape.tile) + " splits=1" +
           (relays_ > 0 ? " relays=" + std::to_string(relays_) : "");
  }

  Status run(const AttentionTensors& tensors, void* workspace,
             const Stream& stream) const override {
    if (problem_.q_heads == 0) return {};
    ATTENTILE_TRY(check_forward_layouts(problem_, tensors));
    ptx::DeviceScope scope;
    ATTENTILE_TRY(scope.enter(problem_.device));

    Fp8Params params = attention_params(tensors, workspace);
    ptx::Launch launch = base_launch(problem_, multiprocessors_, stream);
    ATTENTILE_TRY(schedule_.prepare(launch, problem_, tensors, row_outputs(tensors), workspace,
                                    params.schedule));
    if (schedule_.blocks() == 0) return {};
    ATTENTILE_TRY(mask_tiles_.prepare(launch, params.custom_mask, workspace, params.mask_tiles));
    ATTENTILE_TRY(quantise(launch, tensors, params, workspace));
    launch.blocks = schedule_.blocks();
    return kernel_.launch(launch, params);
  }

 private:
  bool has_key_terms() const {
    return has_input(problem_, ATTENTILE_INPUT_KEY_MASK | ATTENTILE_INPUT_KEY_BIAS);
  }

  // Truncation over 1024 keys adds about 2% to the error of 8-bit attention, and over 2048 about
  // 13%. Values of one sign lose about 1% to it, so a method that leaves them uncentred takes
  // fewer.
  Divisor blocks_in_sum() const {
    constexpr int kKeysInSum = 1152;  // a multiple of every block size
    const bool is_short = !has_fp8_queries(problem_) && problem_.method.smooth_v == 0;
    return Divisor((is_short ? 256 : kKeysInSum) / shape_.keys);
  }

  int32_t count_relays(const TiledProblem& tiled) const {
    constexpr int64_t kFewestKeys = 2048;  // fewer would not pay for the baton
    const bool is_possible = is_hopper(problem_.backend) && schedule_.is_static() &&
                             !shape_.repairs && problem_.method.diagonal_first == 0;
    const int64_t last_wave = tiled.works % multiprocessors_;
    const bool pays = tiled.works > multiprocessors_ && 2 * last_wave <= multiprocessors_ &&
                      tiled.mean_columns >= kFewestKeys;
    return is_possible && pays ? narrow(last_wave) : 0;
  }

  // Rows of FP8 are cleared as half as many 16-bit numbers.
  RowOutputs row_outputs(const AttentionTensors& tensors) const {
    const int32_t per_pair = 2 / element_bytes(problem_.out_dtype);
    const Strides& strides = tensors.out.strides;
    const attentile_output out{
        tensors.out.data,
        {strides.batch / per_pair, strides.token / per_pair, strides.head / per_pair}};
    return {
        narrow(problem_.q_heads), {out, narrow(problem_.value_dim) / per_pair}, {}, tensors.lse};
  }

  Fp8Params attention_params(const AttentionTensors& tensors, void* workspace) const {
    const Fp8Method& method = problem_.method;
    return {
        .images = {.shape = shape_,
                   .query_slots = queries_.slots,
                   .key_slots = keys_.slots,
                   .k_heads = narrow(problem_.k_heads),
                   .queries = part_of<std::byte>(workspace, query_images_),
                   .row_scales = part_of<RowScale>(workspace, row_scales_),
                   .keys = part_of<std::byte>(workspace, key_images_),
                   .values = part_of<std::byte>(workspace, value_images_),
                   .channels =
                       has_fp8_queries(problem_) ? nullptr : part_of<float>(workspace, channels_),
                   .live_keys = has_key_terms() ? part_of<Range>(workspace, live_keys_) : nullptr},
        .schedule = {},
        .relays = {relays_, part_of<uint32_t>(workspace, signals_),
                   part_of<float>(workspace, batons_)},
        .key_bytes =
            static_cast<uint32_t>(has_key_terms() ? shape_.key_bytes() : shape_.key_terms_offset()),
        .blocks_in_sum = blocks_in_sum(),
        .range = WeightRange::of(method),
        .bit_exp = method.bit_exp != 0,
        .diagonal_first = method.diagonal_first != 0,
        .repair_tau = method.repair_tau,
        .score = make_score(problem_, tensors),
        .v_scale = tensors.v_scale,
        .out_scale = tensors.out_scale,
        .out = tensors.out,
        .lse = tensors.lse,
        .out_dtype = problem_.out_dtype,
        .value_dim = narrow(problem_.value_dim),
        .custom_mask = make_custom_mask(problem_, tensors),
        .mask_tiles = {}};
  }

  Status quantise(const ptx::Launch& launch, const AttentionTensors& tensors,
                  const Fp8Params& attention, void* workspace) const {
    QuantiseParams params{
        .images = attention.images,
        .queries = {attention.schedule, queries_.blocks},
        .keys = {{}, keys_.blocks},
        .key_lengths = key_lengths(problem_, tensors),
        .batch = narrow(problem_.batch),
        .head_dim = narrow(problem_.head_dim),
        .value_dim = narrow(problem_.value_dim),
        .dtype = problem_.dtype,
        .q = tensors.q,
        .k = tensors.k,
        .v = tensors.v,
        .q_scale = tensors.q_scale,
        .k_scale = tensors.k_scale,
        .score = attention.score,
        .int8_dots = has_int8_dots(problem_.method),
        .smooth_v = problem_.method.smooth_v != 0,
        // With bit_exp, the shift is what brings a NaN of q or k to the output.
        .needs_lse_shift =
            tensors.lse.data != nullptr || tensors.sinks != nullptr || problem_.method.bit_exp != 0,
        .tallies = part_of<ChannelTally>(workspace, value_images_),  // dead before V is written
        .relays = attention.relays};
    ATTENTILE_TRY(
        key_schedule_.prepare(launch, problem_, tensors, {}, workspace, params.keys.schedule));
    if (!has_fp8_queries(problem_)) ATTENTILE_TRY(launch_channel_scales(launch, params));
    return launch_images(launch, params);
  }

  Fp8Problem problem_;
  const Fp8Kernel& kernel_;
  ImageShape shape_;
  int multiprocessors_;
  Side queries_;
  Side keys_;
  WorkspaceLayout workspace_;
  size_t query_images_;
  size_t key_images_;
  size_t value_images_;
  size_t row_scales_;
  size_t channels_ = 0;
  size_t live_keys_ = 0;
  SchedulePlan schedule_;
  SchedulePlan key_schedule_;
  MaskTilesPlan mask_tiles_;
  int32_t relays_;
  size_t signals_;
  size_t batons_;
};

}  // namespace

Status plan_fp8_attention(const Fp8Problem& problem, std::unique_ptr<Fp8Plan>& plan) {
  ptx::DeviceInfo device{};
  ATTENTILE_TRY(admit_problem(problem, device));
  Choice<Fp8Kernel> choice{};
  ATTENTILE_TRY(choose_fp8_kernel(problem, device, choice));
  const TiledProblem key_tiles = tile_keys(problem, device, choice.kernel->shape.tile);
  ATTENTILE_TRY(check_work_count(key_tiles));
  auto made = std::make_unique<ImagePlan>(problem, choice, key_tiles, device.multiprocessors);
  ATTENTILE_TRY(made->check_sizes());
  plan = std::move(made);
  return {};
}

}  // namespace attentile::gpu
