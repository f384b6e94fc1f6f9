// Kernel entry, thread identity, and what the threads of a warp, block or cluster do together.
// Warp-wide operations need all 32 lanes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cuda/ptx>

#define ATTENTILE_DEVICE __device__ __forceinline__
#define ATTENTILE_KERNEL(threads) __global__ __launch_bounds__(threads, 1)
#define ATTENTILE_GRID_CONSTANT __grid_constant__
#define ATTENTILE_UNROLL _Pragma("unroll")
#define ATTENTILE_NO_UNROLL _Pragma("unroll 1")

// In a pass for an older card, the wrappers that both back ends use have another body.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
#define ATTENTILE_BEFORE_HOPPER
#endif
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 890
#define ATTENTILE_BEFORE_ADA
#endif

namespace attentile::ptx {

ATTENTILE_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
ATTENTILE_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
ATTENTILE_DEVICE int block_count() { return static_cast<int>(gridDim.x); }

// Volatile, so that what derives from it is worked out where it is used, not held in registers.
ATTENTILE_DEVICE int lane_index() {
  uint32_t lane = 0;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return static_cast<int>(lane % 32);
}

ATTENTILE_DEVICE int rank_in_cluster() {
  return static_cast<int>(cuda::ptx::get_sreg_cluster_ctarank());
}

// The block's dynamic shared memory, aligned for the 128-byte swizzle.
template <class Storage>
ATTENTILE_DEVICE Storage& shared_storage() {
  extern __shared__ __align__(1024) std::byte dynamic_shared[];
  return *reinterpret_cast<Storage*>(dynamic_shared);
}

ATTENTILE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class Word>
ATTENTILE_DEVICE Word shuffle(Word value, int source_lane) {
  return __shfl_sync(~0U, value, source_lane);
}

template <class Word>
ATTENTILE_DEVICE Word shuffle_xor(Word value, int lane_mask) {
  return __shfl_xor_sync(~0U, value, lane_mask);
}

ATTENTILE_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0U, vote); }
ATTENTILE_DEVICE bool any_lane(bool vote) { return __any_sync(~0U, vote) != 0; }

// True in one lane, the same one each time.
ATTENTILE_DEVICE bool elect_one() {
#ifdef ATTENTILE_BEFORE_HOPPER
  return lane_index() == 0;
#else
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
#endif
}

ATTENTILE_DEVICE void sync_warp() { __syncwarp(); }
ATTENTILE_DEVICE void sync_block() { __syncthreads(); }

ATTENTILE_DEVICE void sync_cluster() {
#ifdef ATTENTILE_BEFORE_HOPPER
  __trap();
#else
  cuda::ptx::barrier_cluster_arrive();
  cuda::ptx::barrier_cluster_wait();
#endif
}

// Barrier `id` (1 to 15; sync_block has 0) opens when `threads` have synced or arrived. Unlike
// bar.sync, this form lets warps wait at different instructions.
ATTENTILE_DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

ATTENTILE_DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// A whole warpgroup gives registers to the block's pool, or waits to take them from it.
template <int kRegisters>
ATTENTILE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
ATTENTILE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// A kernel launched with `overlaps_previous` relies on global memory only after this wait.
ATTENTILE_DEVICE void wait_for_previous_kernel() {
#ifndef ATTENTILE_BEFORE_HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Follows the wait above, since the next kernel may assume that all earlier operators have ended.
ATTENTILE_DEVICE void allow_next_kernel() {
#ifndef ATTENTILE_BEFORE_HOPPER
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Relaxed atomics, on global or shared memory. Each returns the old value.
ATTENTILE_DEVICE uint32_t atomic_add(uint32_t* target, uint32_t value) {
  return atomicAdd(target, value);
}

ATTENTILE_DEVICE uint64_t atomic_add(uint64_t* target, uint64_t value) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(target), value);
}

ATTENTILE_DEVICE uint32_t atomic_or(uint32_t* target, uint32_t value) {
  return atomicOr(target, value);
}

ATTENTILE_DEVICE uint32_t atomic_max(uint32_t* target, uint32_t value) {
  return atomicMax(target, value);
}

}  // namespace attentile::ptx
