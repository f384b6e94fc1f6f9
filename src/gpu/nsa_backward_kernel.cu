// Launches the backward pass of NSA's selection attention but for d_q, with the passes over rows
// before and after its products.
#include <cstdint>

#include "gpu/nsa_key_work.h"
#include "gpu/nsa_params.h"
#include "gpu/nsa_readers.h"
#include "portable/chunk.h"
#include "ptx/driver.h"
#include "ptx/global.h"
#include "ptx/thread.h"

namespace attentile::gpu {
namespace {

constexpr int kRowLanes = 16;
constexpr int kChunk = portable::kWideChunk;
constexpr int kSpanQuarters = 4;
constexpr int kResidentThreads = 1024;

// A lane's chunk of one row of the output.
template <class Element>
class RowChunk {
 public:
  using Chunk = portable::Chunk<Element, kChunk>;

  ATTENTILE_DEVICE RowChunk(SideRow row, int32_t head, bool exists, bool is_used, int columns)
      : row_(row), head_(head), exists_(exists && column() < columns), is_used_(is_used) {}

  ATTENTILE_DEVICE int64_t offset(const Strides& strides) const {
    return offset_of(strides, row_.slab, row_.token, head_);
  }

  // Zeros for a row that no sequence uses.
  template <class Tensor>
  ATTENTILE_DEVICE Chunk load(const Tensor& tensor) const {
    if (!exists_ || !is_used_ || tensor.data == nullptr) return {};
    return portable::load_chunk<Element, kChunk>(tensor.data, offset(tensor.strides) + column());
  }

  ATTENTILE_DEVICE Chunk store(const attentile_output& tensor, const Chunk& chunk,
                               float factor) const {
    portable::Floats<kChunk> wide = portable::widened(chunk);
    ATTENTILE_UNROLL
    for (float& value : wide.at) value *= factor;
    const Chunk scaled = portable::rounded<Element>(wide);
    if (exists_ && tensor.data != nullptr) {
      portable::store_chunk(tensor.data, offset(tensor.strides) + column(), scaled);
    }
    return scaled;
  }

  // Over the whole row.
  ATTENTILE_DEVICE static float dot(const Chunk& a, const Chunk& b) {
    float sum = 0;
    ATTENTILE_UNROLL
    for (int i = 0; i < kChunk; ++i)
      sum = ptx::fma(ptx::to_float(a.at[i]), ptx::to_float(b.at[i]), sum);
    ATTENTILE_UNROLL
    for (int bit = 1; bit < kRowLanes; bit *= 2) sum += ptx::shuffle_xor(sum, bit);
    return sum;
  }

 private:
  ATTENTILE_DEVICE static int column() { return ptx::lane_index() % kRowLanes * kChunk; }

  SideRow row_;
  int32_t head_;
  bool exists_;
  bool is_used_;
};

// Half a warp takes a row. It also passes d_out through the gates.
template <class Element>
ATTENTILE_KERNEL(kResidentThreads)
void write_selection_statistics(const ATTENTILE_GRID_CONSTANT KeyGradientParams params) {
  const auto index = static_cast<int32_t>(enter_reader_kernel() / kRowLanes);
  const int32_t heads = params.k_heads.value() * params.group.value();
  const bool exists = index / heads < params.token_count;
  const SideRow row = params.tokens.row(exists ? index / heads : 0);
  const int32_t token =
      params.sequences.batch > 0 ? row.index_in(params.sequences.queries.extent(row.batch)) : -1;
  const bool is_used = exists && token >= 0;
  const bool leads = exists && ptx::lane_index() % kRowLanes == 0;
  const RowChunk<Element> own(row, index % heads, exists, is_used, params.v.columns);
  const auto read = [&](const auto& tensor, int place = 0) {
    const bool is_there = is_used && tensor.data != nullptr;
    return is_there ? static_cast<const float*>(tensor.data)[own.offset(tensor.strides) + place]
                    : 0;
  };

  const attentile_nsa_selection_tensors& nsa = params.nsa;
  auto d_out = own.load(params.given_d_out);
  const auto out = own.load(nsa.selection_out);
  const float lse = read(params.lse);
  const float d_lse = read(params.d_lse);
  if (nsa.gates.data != nullptr) {
    const auto compression = own.load(nsa.compression_out);
    const auto window = own.load(nsa.window_out);
    const float gates[] = {read(nsa.gates, 0), read(nsa.gates, 1), read(nsa.gates, 2)};
    const float d_gates[] = {own.dot(d_out, compression), own.dot(d_out, out),
                             own.dot(d_out, window)};
    const attentile_nsa_selection_gradients& gradients = params.nsa_gradients;
    ATTENTILE_UNROLL
    for (int branch = 0; branch < kBranches; ++branch) {
      ptx::store_if(leads,
                    static_cast<float*>(gradients.d_gates.data) +
                        own.offset(gradients.d_gates.strides) + branch,
                    d_gates[branch]);
    }
    own.store(gradients.d_compression_out, d_out, gates[kCompressionBranch]);
    own.store(gradients.d_window_out, d_out, gates[kWindowBranch]);
    d_out = own.store(params.gated_d_out, d_out, gates[kSelectionBranch]);
  }
  const float delta = own.dot(d_out, out) - d_lse;
  if (!leads) return;
  SelectionStatistics statistics{kInfinity, 0, 0};
  if (is_used && lse != -kInfinity) {
    statistics = {lse, delta, params.sequences.keys_end(params.sequences[row.batch], token)};
  }
  params.statistics_of(row.slab, row.token, index % heads) = statistics;
}

// The blocks of a list's first piece add up all of its pieces, in their order.
template <class Element>
ATTENTILE_KERNEL(kReaderThreads)
void add_pieces(const ATTENTILE_GRID_CONSTANT KeyGradientParams params) {
  constexpr int kKeys = BlockSpans::kMostKeys / kSpanQuarters;
  enter_reader_kernel();
  const int32_t unit = ptx::block_index() / kSpanQuarters;
  const auto piece = static_cast<uint32_t>(unit / params.spans.count());
  if (piece >= params.claimed[1]) return;
  const OwnedSpan span(params, params.piece_owners[piece], unit % params.spans.count());
  if (piece != span.readers.first_piece) return;
  const int chunks = (params.k.columns + params.v.columns) / kChunk;
  for (int item = ptx::thread_index(); item < kKeys * chunks; item += kReaderThreads) {
    const int key = ptx::block_index() % kSpanQuarters * kKeys + item / chunks;
    const int column = item % chunks * kChunk;
    if (key >= span.keys.size()) return;
    portable::Floats<kChunk> sums{};
    for (uint32_t other = piece; other < piece + span.readers.pieces; ++other) {
      const auto terms =
          portable::load_chunk<float, kChunk>(params.sums_of(other, span.span, key), column);
      ATTENTILE_UNROLL
      for (int i = 0; i < kChunk; ++i) sums.at[i] += terms.at[i];
    }
    const bool is_key = column < params.k.columns;
    portable::store_chunk(span.row_in<Element>(is_key ? params.d_k : params.d_v, key),
                          is_key ? column : column - params.k.columns,
                          portable::rounded<Element>(sums));
  }
}

template <auto kKernel>
Status launch_threads(ptx::Launch launch, int64_t threads, const KeyGradientParams& params) {
  launch.threads = kReaderThreads;
  launch.blocks = ceil_div<int64_t>(threads, kReaderThreads);
  return threads > 0 ? ptx::launch<kKernel>(launch, params) : Status();
}

}  // namespace

Status launch_selection_statistics(ptx::Launch launch, attentile_dtype dtype,
                                   const KeyGradientParams& params) {
  const int64_t threads =
      int64_t{params.token_count} * params.k_heads.value() * params.group.value() * kRowLanes;
  return dtype == ATTENTILE_DTYPE_BF16
             ? launch_threads<write_selection_statistics<Bf16>>(launch, threads, params)
             : launch_threads<write_selection_statistics<Fp16>>(launch, threads, params);
}

Status launch_key_gradients(ptx::Launch launch, const Kernels& kernels, NsaVariant variant,
                            const KeyGradientParams& params) {
  const int64_t lists = params.list_count();
  const int64_t spans = params.spans.count();
  const int64_t entries =
      int64_t{params.token_count} * params.k_heads.value() * params.lists.count().value();
  ATTENTILE_TRY(launch_threads<clear_marks>(launch, launch.blocks * kResidentThreads, params));
  if (lists == 0) return {};
  ATTENTILE_TRY(launch_threads<mark_readers>(launch, entries, params));
  ATTENTILE_TRY(launch_threads<list_readers>(launch, lists * tile::kWarpThreads, params));
  launch.blocks = (params.most_pieces + lists) * spans;
  ATTENTILE_TRY(kernels.key_products(launch, variant, params));
  const int64_t threads = params.most_pieces * spans * kSpanQuarters * kReaderThreads;
  return variant.dtype == ATTENTILE_DTYPE_BF16
             ? launch_threads<add_pieces<Bf16>>(launch, threads, params)
             : launch_threads<add_pieces<Fp16>>(launch, threads, params);
}

}  // namespace attentile::gpu
