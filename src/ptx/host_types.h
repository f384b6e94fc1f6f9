// What the host passes to the driver. The emulator shares this file.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace attentile::ptx {

// A 4-D tensor of 16-bit elements, and the box of it that one TMA copy moves. Axis 0 is
// contiguous. In shared memory a box is dense, in rows of 128 bytes under the 128-byte swizzle.
struct TensorLayout {
  const void* data;
  std::array<uint64_t, 4> extents;
  std::array<uint64_t, 3> stride_bytes;  // of axes 1 to 3
  std::array<uint32_t, 4> box;
};

struct alignas(128) TensorMap {
  std::array<uint64_t, 16> opaque;
};

// How readily L2 gives up what a load has brought in.
enum class Eviction : uint64_t {
  kNormal = 0x1000000000000000,
  kFirst = 0x12F0000000000000,
  kLast = 0x14F0000000000000,
};

struct DeviceInfo {
  int compute_capability;  // 90 for Hopper
  int multiprocessors;
  int64_t l2_bytes;
  size_t shared_bytes;  // the most for one block
};

struct Launch {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  int cluster_blocks = 1;
  bool overlaps_previous = false;  // programmatic dependent launch, where the card has it
  void* stream = nullptr;
};

}  // namespace attentile::ptx
