// What a thread does alone.
#include "ptx/thread.h"

#include <atomic>

#include "ptx/remote.h"
#include "runtime/cluster.h"
#include "runtime/fault.h"

namespace attentile::emulator {
namespace {

// Lets other warps come first, so that their order at an atomic varies.
template <class Word>
std::atomic_ref<Word> contend_for(Word* target) {
  if (reinterpret_cast<uintptr_t>(target) % sizeof(Word) != 0) {
    fault("an atomic's target must be aligned to %zu bytes", sizeof(Word));
  }
  this_thread().cluster->yield(this_thread());
  return std::atomic_ref<Word>(*target);
}

}  // namespace

void* shared_storage(size_t bytes) {
  const SharedMemory& shared = this_thread().block->shared;
  if (bytes > shared.size()) {
    fault("shared_storage takes %zu bytes, but the launch gave %zu", bytes, shared.size());
  }
  return shared.data();
}

}  // namespace attentile::emulator

namespace attentile::ptx {

using namespace emulator;

int thread_index() { return this_thread().index; }
int block_index() { return this_thread().block->index; }
int block_count() { return static_cast<int>(this_thread().cluster->launch().blocks); }
int rank_in_cluster() { return this_thread().block->rank; }

// The top byte is the block's rank, so a descriptor has to mask it off.
uint32_t shared_address(const void* pointer) {
  const Block& block = *this_thread().block;
  return (static_cast<uint32_t>(block.rank) << 24U) + kSharedBase +
         block.shared.offset_of(pointer, 0, 1, "shared_address");
}

uint32_t load_remote(const uint32_t& word, int rank) {
  const Thread& self = this_thread();
  const uint32_t offset = self.block->shared.offset_of(&word, 4, 4, "load_remote");
  const Block& owner = self.cluster->block_of_rank(rank, "load_remote");
  return *reinterpret_cast<const uint32_t*>(owner.shared.data() + offset);
}

void wait_for_previous_kernel() { this_thread().block->waited_for_previous_kernel = true; }

uint32_t atomic_add(uint32_t* target, uint32_t value) {
  return contend_for(target).fetch_add(value);
}
uint64_t atomic_add(uint64_t* target, uint64_t value) {
  return contend_for(target).fetch_add(value);
}
uint32_t atomic_or(uint32_t* target, uint32_t value) { return contend_for(target).fetch_or(value); }

uint32_t atomic_max(uint32_t* target, uint32_t value) {
  const std::atomic_ref word = contend_for(target);
  uint32_t old = word.load();
  while (old < value && !word.compare_exchange_weak(old, value)) {
  }
  return old;
}

}  // namespace attentile::ptx
