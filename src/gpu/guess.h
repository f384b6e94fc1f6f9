// Reads that come before the wait for the previous kernel, and so give only a guess.
#pragma once

#include <cstdint>

#include "ptx/gather.h"
#include "ptx/global.h"
#include "ptx/thread.h"

namespace attentile::gpu {

struct Peek {
  ATTENTILE_DEVICE int32_t operator()(const int32_t* word) const { return ptx::peek(word); }
};

// A lane's one word, if any, which a single load can check after the wait.
struct GuessedWord {
  const int32_t* source = nullptr;
  int32_t value = 0;

  // The lane reads at most one word with this.
  ATTENTILE_DEVICE auto lane_reader() {
    return [this](const int32_t* word) {
      source = word;
      return value = ptx::peek(word);
    };
  }

  // With this the whole warp reads the same words, and each lane keeps one.
  ATTENTILE_DEVICE auto warp_reader(int& count) {
    return [this, &count](const int32_t* word) {
      const int32_t read = ptx::peek(word);
      if (ptx::lane_index() == count++) *this = {word, read};
      return read;
    };
  }

  ATTENTILE_DEVICE int32_t read_again() const {
    return ptx::load_or(0, source != nullptr, reinterpret_cast<uintptr_t>(source));
  }
};

}  // namespace attentile::gpu
