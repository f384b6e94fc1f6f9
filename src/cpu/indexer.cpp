// The indexer and top-k on the CPU.
#include "cpu/indexer.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "core/validate.h"
#include "cpu/instruction_sets.h"
#include "cpu/tasks.h"

namespace attentile::cpu {
namespace {

constexpr ChunkRule kChunkRule{
    .most_bytes = int64_t{16} << 20U, .rows_in_wave = 1, .rows_in_tile = 1};

// The keys of a row that a thread takes at once: enough to pay for widening the query.
constexpr int32_t kPieceKeys = 2048;

// Calls work(item) for each item, on whichever thread is free. Each call returns error bits.
template <class Work>
Status share_out(const Stream& stream, int32_t threads, int64_t items, const Work& work) {
  std::atomic<int64_t> next = 0;
  std::atomic<uint32_t> errors = 0;
  run_tasks(stream, lesser<int64_t>(threads, items), [&](int32_t /*task*/) {
    for (int64_t item = next++; item < items; item = next++) errors |= work(item);
  });
  return check_error_bits(errors);
}

GradeWindow find_window(std::span<const float> scores, int32_t topk) {
  GradeWindow window = GradeWindow::whole(topk);
  for (auto inside = std::ssize(scores); inside > window.wanted && window.low < window.high;) {
    std::array<int32_t, GradeWindow::kBins> counts{};
    for (const float score : scores) {
      if (const uint32_t grade = grade_of(score); window.holds(grade)) ++counts[window.bin(grade)];
    }
    uint32_t bin = GradeWindow::kBins - 1;
    int32_t above = 0;
    while (above + counts[bin] < window.wanted) above += counts[bin--];
    inside = counts[bin];
    window.narrow(bin, above);
  }
  return window;
}

uint32_t choose_in_row(const TopkCall& call, RowPlace at) {
  uint32_t errors = 0;
  const Range keys = call.ranges.of(at, errors);
  int32_t* const out = call.out.row(at);
  int32_t* next = out;
  const auto list = [&](int32_t offset) {
    *next++ = call.entry(keys, offset, call.page(at, keys, offset), errors);
  };
  if (keys.size() <= call.topk) {
    for (int32_t i = 0; i < keys.size(); ++i) list(i);
  } else {
    const std::span scores(call.first_score(at, keys), keys.size());
    GradeWindow window = find_window(scores, call.topk);
    for (int32_t i = 0; i < keys.size(); ++i) {
      const uint32_t grade = grade_of(scores[i]);
      if (grade > window.high || (grade >= window.low && window.wanted-- > 0)) {
        list(i);
      }
    }
  }
  std::fill(next, out + call.topk, -1);
  return errors;
}

Status choose_in_rows(const TopkCall& call, int32_t threads, const Stream& stream) {
  return share_out(stream, threads, call.rows.size(), [&](int64_t item) {
    return choose_in_row(call, call.ranges.place(call.rows.begin + narrow(item)));
  });
}

class Indexer final : public IndexerBackendPlan {
 public:
  Indexer(const IndexerProblem& problem, const InstructionSet& instructions)
      : IndexerBackendPlan(problem, kChunkRule), instructions_(instructions) {}

  std::string describe() const override {
    return std::string("backend=cpu kernel=indexer isa=") + instructions_.name +
           " chunk_rows=" + std::to_string(chunk_rows());
  }

 private:
  Status score(const LogitsCall& call, const Stream& stream) const override {
    const int64_t pieces = greater(ceil_div(call.ranges.longest, kPieceKeys), 1);
    return share_out(stream, problem().cpu_threads, call.rows.size() * pieces, [&](int64_t item) {
      const RowPlace at = call.ranges.place(call.rows.begin + narrow(item / pieces));
      return score_piece(call, at, narrow(item % pieces) * kPieceKeys);
    });
  }

  uint32_t score_piece(const LogitsCall& call, RowPlace at, int32_t offset) const {
    uint32_t errors = 0;
    const Range keys = call.scored(at, errors);
    const Range columns = call.columns(keys);
    float* const row = call.out.row(at);
    if (offset == 0 && call.filled_columns > 0) {
      std::fill(row, row + columns.begin, -kInfinity);
      std::fill(row + columns.end, row + call.filled_columns, -kInfinity);
    }
    if (offset >= keys.size()) return errors;
    const Range piece{keys.begin + offset, lesser(keys.begin + offset + kPieceKeys, keys.end)};
    return errors | instructions_.indexer(call, at, piece, row + columns.begin + offset);
  }

  Status choose(const TopkCall& call, const Stream& stream) const override {
    return choose_in_rows(call, problem().cpu_threads, stream);
  }

  InstructionSet instructions_;
};

class Topk final : public TopkBackendPlan {
 public:
  using TopkBackendPlan::TopkBackendPlan;

  std::string describe() const override { return "backend=cpu kernel=topk"; }

  Status run(const TopkTensors& tensors, const Stream& stream) const override {
    return choose_in_rows(make_call(problem(), tensors), problem().cpu_threads, stream);
  }
};

}  // namespace

Status plan_indexer(const IndexerProblem& problem, std::unique_ptr<IndexerBackendPlan>& plan) {
  InstructionSet instructions{};
  ATTENTILE_TRY(select_instruction_set(instructions));
  plan = std::make_unique<Indexer>(problem, instructions);
  return {};
}

Status plan_topk(const TopkProblem& problem, std::unique_ptr<TopkBackendPlan>& plan) {
  plan = std::make_unique<Topk>(problem);
  return {};
}

}  // namespace attentile::cpu
