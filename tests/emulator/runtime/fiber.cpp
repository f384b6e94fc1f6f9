#include "runtime/fiber.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

#if defined(__SANITIZE_ADDRESS__)
#define ATTENTILE_FIBER_ASAN
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define ATTENTILE_FIBER_ASAN
#endif
#endif

#ifdef ATTENTILE_FIBER_ASAN
#include <sanitizer/asan_interface.h>
#endif

#ifndef ATTENTILE_FIBER_UCONTEXT
// Pushes the six registers that a callee must keep, and pops another stack's.
extern "C" void attentile_swap_stacks(void** save, void* restore);
asm(R"(
  .pushsection .text
  .globl attentile_swap_stacks
  .hidden attentile_swap_stacks
  .type attentile_swap_stacks, @function
attentile_swap_stacks:
  .irp name, rbx, rbp, r12, r13, r14, r15
  push %\name
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp name, r15, r14, r13, r12, rbp, rbx
  pop %\name
  .endr
  ret
  .size attentile_swap_stacks, . - attentile_swap_stacks
  .popsection
)");
#endif

namespace attentile::emulator {
namespace {

constexpr size_t kGuardBytes = size_t{64} << 10U;
constexpr size_t kMappingBytes = kGuardBytes + (size_t{256} << 10U);

struct Switch {
  Fiber* from;
  Fiber* to;
};

constinit thread_local Switch last_switch{};

}  // namespace

Fiber::Fiber(size_t index) {
  void* mapping = mmap(nullptr, kMappingBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mprotect(mapping, kGuardBytes, PROT_NONE);
  mapping_ = static_cast<std::byte*>(mapping);
  stack_bottom_ = mapping_ + kGuardBytes;
  // Stacks that all began at one offset in a page would share a few sets of the cache.
  stack_bytes_ = kMappingBytes - kGuardBytes - index * 320 % 4096;
}

Fiber::~Fiber() {
  if (mapping_ == nullptr) return;
  forget_frames();
  munmap(mapping_, kMappingBytes);
}

Fiber& Fiber::restart(size_t index, void (*entry)()) {
  thread_local std::vector<std::unique_ptr<Fiber>> pool;
  while (pool.size() <= index) pool.push_back(std::unique_ptr<Fiber>(new Fiber(pool.size())));
  Fiber& fiber = *pool[index];
  fiber.forget_frames();
  fiber.entry_ = entry;
  fiber.prepare_first_switch();
  return fiber;
}

void Fiber::begin() {
  announce_arrival(nullptr);
  last_switch.to->entry_();
}

void Fiber::switch_to(Fiber& next) {
  void* fake_stack = nullptr;
  announce_departure(next, &fake_stack);
  swap_registers(next);
  announce_arrival(fake_stack);
}

void Fiber::leave(Fiber& next) {
  announce_departure(next, nullptr);
  swap_registers(next);
  __builtin_unreachable();
}

#ifdef ATTENTILE_FIBER_UCONTEXT

void Fiber::prepare_first_switch() {
  getcontext(&context_);
  context_.uc_stack.ss_sp = mapping_ + kGuardBytes;
  context_.uc_stack.ss_size = stack_bytes_;
  makecontext(&context_, begin, 0);
}

void Fiber::swap_registers(Fiber& next) { swapcontext(&context_, &next.context_); }

#else

void Fiber::prepare_first_switch() {
  // Six registers, the address to return to, and a null caller that ends backtraces.
  auto* frame = reinterpret_cast<uintptr_t*>(mapping_ + kGuardBytes + stack_bytes_) - 8;
  std::fill_n(frame, 8, 0);
  frame[6] = reinterpret_cast<uintptr_t>(&begin);
  stack_pointer_ = frame;
}

void Fiber::swap_registers(Fiber& next) {
  attentile_swap_stacks(&stack_pointer_, next.stack_pointer_);
}

#endif

#ifdef ATTENTILE_FIBER_ASAN

void Fiber::announce_departure(Fiber& next, void** fake_stack) {
  last_switch = {this, &next};
  __sanitizer_start_switch_fiber(fake_stack, next.stack_bottom_, next.stack_bytes_);
}

// This is also how the bounds of the host's stack become known.
void Fiber::announce_arrival(void* fake_stack) {
  Fiber& from = *last_switch.from;
  __sanitizer_finish_switch_fiber(fake_stack, &from.stack_bottom_, &from.stack_bytes_);
}

// Frames that never returned have left their red zones behind.
void Fiber::forget_frames() { ASAN_UNPOISON_MEMORY_REGION(stack_bottom_, stack_bytes_); }

#else

void Fiber::announce_departure(Fiber& next, void** /*fake_stack*/) { last_switch = {this, &next}; }
void Fiber::announce_arrival(void* /*fake_stack*/) {}
void Fiber::forget_frames() {}

#endif

}  // namespace attentile::emulator
