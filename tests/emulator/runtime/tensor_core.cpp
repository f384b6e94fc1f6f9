#include "runtime/tensor_core.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <memory>

#include "runtime/cluster.h"
#include "runtime/fault.h"

namespace attentile::emulator {
namespace {

// A signalling NaN: any arithmetic on it changes its bits, so even an update in place shows.
constexpr uint32_t kInFlightBits = 0x7FA0DEAD;

int place_of(const Thread& thread) { return thread.index & (kWarpgroupThreads - 1); }

TensorCore& tensor_core_of(const Thread& thread) {
  const size_t warpgroup = thread.index / kWarpgroupThreads;
  if (warpgroup >= thread.block->tensor_cores.size()) fault("wgmma needs a whole warpgroup");
  return thread.block->tensor_cores[warpgroup];
}

// Visits a thread's registers, each with its place among the sums.
template <class AnySums, class Visit>
void for_each_sum(AnySums& sums, int thread, float* registers, int columns, Visit visit) {
  for (int first = 0; first < columns / 2; first += 4) {
    for (int i = 0; i < 4; ++i) {
      visit(registers[first + i],
            sums[2 * first + fragment_column(thread, i)][fragment_row(thread, i)]);
    }
  }
}

}  // namespace

// The end of a wait that the whole warpgroup has reached.
class TensorCore::Completion final : public AsyncWork {
 public:
  Completion(TensorCore& core, const Thread& member) : core_(core), member_(member) {}

  bool holds_up_a_thread() const override { return true; }

  void complete() override {
    Block& block = *member_.block;
    const int warpgroup = member_.index / kWarpgroupThreads;
    try {
      core_.retire_groups(core_.awaited_groups_, block.shared);
    } catch (const Fault& error) {
      fault("block %d, warpgroup %d: %s", block.index, warpgroup, error.what());
    }
    core_.waiters_ = 0;
    for (int i = 0; i < 4; ++i) member_.cluster->wake(block.warps[4 * warpgroup + i], kAllLanes);
  }

 private:
  TensorCore& core_;
  const Thread& member_;
};

void TensorCore::fence(const Thread& self) { progress_[place_of(self)].fenced = true; }

void TensorCore::commit(const Thread& self) { ++progress_[place_of(self)].groups; }

bool TensorCore::is_busy_for(const Thread& self) const {
  return progress_[place_of(self)].products > retired_;
}

void TensorCore::issue(Thread& self, const Product& product, float* registers,
                       const uint32_t* a_words) {
  const int thread = place_of(self);
  const int columns = product.shape.columns;
  Progress& progress = progress_[thread];
  if (!progress.fenced) fault("no wgmma_fence before the first wgmma, or the first after a wait");

  const int64_t number = progress.products++;
  if (number == retired_ + std::ssize(in_flight_)) {
    Accumulator& accumulator = accumulator_at(thread, registers, columns);
    accumulator.last_product = number;
    in_flight_.push_back({product, progress.groups, progress.waits, &accumulator, 0, {}, {}});
  }
  InFlight& entry = in_flight_[number - retired_];
  Accumulator& accumulator = *entry.accumulator;
  const bool opens_chain = accumulator.first_product == number;
  if (entry.product != product || entry.group != progress.groups ||
      (!opens_chain && accumulator.registers[thread] != registers)) {
    fault("its wgmma differs from that of other threads of its warpgroup");
  }
  if (entry.earlier_waits != progress.waits) {
    fault("it has made more or fewer wgmma_waits than other threads of its warpgroup");
  }

  if (opens_chain) {
    accumulator.registers[thread] = registers;
    if (product.accumulate) {
      for_each_sum(accumulator.sums, thread, registers, columns,
                   [](float held, float& sum) { sum = held; });
    }
    std::fill_n(reinterpret_cast<uint32_t*>(registers), columns / 2, kInFlightBits);
  }
  if (a_words != nullptr) {
    entry.a_registers[thread] = a_words;
    std::memcpy(&entry.a_words[thread], a_words, sizeof(entry.a_words[thread]));
  }
  if (++entry.issuers == kWarpgroupThreads && self.cluster->chance().completes_early()) {
    compute_until(number + 1, self.block->shared);
  }
}

void TensorCore::wait(Thread& self, int pending_groups) {
  Progress& progress = progress_[place_of(self)];
  progress.fenced = false;
  ++progress.waits;
  const int64_t groups = progress.groups - pending_groups;
  if (!is_busy_for(self) || in_flight_.front().group >= groups) return;
  if (waiters_ > 0 && awaited_groups_ != groups) {
    fault("its wgmma_wait differs from that of other threads of its warpgroup");
  }
  awaited_groups_ = groups;
  if (++waiters_ == kWarpgroupThreads)
    self.cluster->defer(std::make_unique<Completion>(*this, self));
  self.cluster->suspend(self, {.instruction = "wgmma_wait, for the rest of the warpgroup"});
}

TensorCore::Accumulator& TensorCore::accumulator_at(int thread, const float* registers,
                                                    int columns) {
  for (Accumulator& accumulator : accumulators_) {
    const float* held = accumulator.registers[thread];
    if (held == registers && accumulator.columns == columns) return accumulator;
    if (std::less{}(held, registers + columns / 2) &&
        std::less{}(registers, held + accumulator.columns / 2)) {
      fault("a wgmma's accumulators overlap those of another shape that are in flight");
    }
  }
  if (spare_accumulators_.empty()) spare_accumulators_.emplace_back();
  accumulators_.splice(accumulators_.end(), spare_accumulators_, spare_accumulators_.begin());
  Accumulator& accumulator = accumulators_.back();
  accumulator.columns = columns;
  accumulator.first_product = retired_ + std::ssize(in_flight_);
  return accumulator;
}

void TensorCore::compute_until(int64_t end, SharedMemory& shared) {
  shared.settle_fence();
  for (; computed_ < end; ++computed_) {
    const InFlight& entry = in_flight_[computed_ - retired_];
    if (entry.issuers != kWarpgroupThreads) fault("only %d threads issued a wgmma", entry.issuers);
    compute(entry.product, entry.a_words, shared, entry.accumulator->sums);
  }
}

void TensorCore::retire_groups(int64_t end, SharedMemory& shared) {
  for (; !in_flight_.empty() && in_flight_.front().group < end;
       in_flight_.pop_front(), ++retired_) {
    compute_until(retired_ + 1, shared);
    const InFlight& entry = in_flight_.front();
    if (!entry.product.a_in_registers) continue;
    for (int thread = 0; thread < kWarpgroupThreads; ++thread) {
      const auto& issued = entry.a_words[thread];
      if (!std::equal(issued.begin(), issued.end(), entry.a_registers[thread])) {
        fault("a register A operand changed while its wgmma was in flight");
      }
    }
  }
  for (auto next = accumulators_.begin(); next != accumulators_.end();) {
    const auto accumulator = next++;
    if (accumulator->last_product >= retired_) continue;
    return_sums(*accumulator);
    spare_accumulators_.splice(spare_accumulators_.begin(), accumulators_, accumulator);
  }
}

void TensorCore::return_sums(const Accumulator& accumulator) {
  uint32_t changed_bits = 0;
  for (int thread = 0; thread < kWarpgroupThreads; ++thread) {
    for_each_sum(accumulator.sums, thread, accumulator.registers[thread], accumulator.columns,
                 [&](float& held, float sum) {
                   changed_bits |= std::bit_cast<uint32_t>(held) ^ kInFlightBits;
                   held = sum;
                 });
  }
  if (changed_bits != 0) fault("an accumulator was written while its wgmma was in flight");
}

void wgmma(WgmmaShape shape, float* sums, const uint32_t* a_words, uint64_t a, uint64_t b,
           bool accumulate) {
  Thread& self = this_thread();
  tensor_core_of(self).issue(self, {shape, a_words != nullptr, accumulate, a, b}, sums, a_words);
}

void wgmma_wait(int pending_groups) {
  tensor_core_of(this_thread()).wait(this_thread(), pending_groups);
}

}  // namespace attentile::emulator

namespace attentile::ptx {

using namespace emulator;

void wgmma_fence() { tensor_core_of(this_thread()).fence(this_thread()); }
void wgmma_commit() { tensor_core_of(this_thread()).commit(this_thread()); }

}  // namespace attentile::ptx
