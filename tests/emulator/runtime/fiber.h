// Stacks, and switches between them that make no system call.
#pragma once

#include <cstddef>

#if !defined(__x86_64__) || !defined(__ELF__)
#define ATTENTILE_FIBER_UCONTEXT
#endif

#ifdef ATTENTILE_FIBER_UCONTEXT
#include <ucontext.h>
#endif

namespace attentile::emulator {

class Fiber {
 public:
  // Stands for the host thread's own stack.
  Fiber() = default;
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;
  ~Fiber();

  // This host thread's fiber number `index`, set to begin in `entry`, which must end with `leave`.
  // Whatever the fiber was running is dropped without unwinding.
  static Fiber& restart(size_t index, void (*entry)());

  // Both are called on the running fiber.
  void switch_to(Fiber& next);
  [[noreturn]] void leave(Fiber& next);

 private:
  explicit Fiber(size_t index);

  static void begin();
  void forget_frames();
  void prepare_first_switch();
  void swap_registers(Fiber& next);
  void announce_departure(Fiber& next, void** fake_stack);
  static void announce_arrival(void* fake_stack);

  std::byte* mapping_ = nullptr;
  const void* stack_bottom_ = nullptr;
  size_t stack_bytes_ = 0;
  void (*entry_)() = nullptr;
#ifdef ATTENTILE_FIBER_UCONTEXT
  ucontext_t context_{};
#else
  void* stack_pointer_ = nullptr;
#endif
};

}  // namespace attentile::emulator
