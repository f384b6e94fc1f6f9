#include "ptx/tma.h"

#include <algorithm>
#include <array>
#include <cinttypes>
#include <cstring>
#include <memory>

#include "ptx/driver.h"
#include "ptx/remote.h"
#include "runtime/cluster.h"
#include "runtime/fault.h"

namespace attentile::emulator {
namespace {

using Coordinates = std::array<int64_t, 4>;

constexpr uint32_t kElementBytes = 2;
constexpr uint32_t kRowElements = kSwizzleRowBytes / kElementBytes;

// The last word of a tensor map, whose first words are its TensorLayout.
constexpr uint64_t kEncoded = 0x7E45020A9E4C0DED;
static_assert(sizeof(ptx::TensorLayout) < sizeof(ptx::TensorMap));

uint64_t box_bytes(const ptx::TensorLayout& layout) {
  return uint64_t{kElementBytes} * layout.box[0] * layout.box[1] * layout.box[2] * layout.box[3];
}

ptx::TensorLayout decode(const ptx::TensorMap& map) {
  if (map.opaque.back() != kEncoded) fault("a tensor map was never encoded");
  ptx::TensorLayout layout{};
  std::memcpy(&layout, &map, sizeof(layout));
  return layout;
}

ptx::TensorLayout decode_for_copy(const ptx::TensorMap& map, const int32_t (&at)[4]) {
  const ptx::TensorLayout layout = decode(map);
  if (layout.box[0] != kRowElements) {
    fault("a TMA box is %u elements wide; only %u is modelled", layout.box[0], kRowElements);
  }
  if (at[0] % 8 != 0) fault("a TMA box starts at element %d of axis 0, not on 16 bytes", at[0]);
  return layout;
}

// Its destination is NaN from now until it lands.
class Load : public AsyncWork {
 public:
  Load(Block& block, uint32_t offset, uint32_t bytes, MbarrierState& barrier)
      : block_(block), offset_(offset), bytes_(bytes), barrier_(barrier) {
    block_.shared.poison(offset_, bytes_);
    ++block_.copies_in_flight;
  }

  bool holds_up_a_thread() const final {
    return !barrier_.waiters.empty() && barrier_.pending_arrivals == 0;
  }

  void complete() final {
    copy(block_.shared, offset_, bytes_);
    --block_.copies_in_flight;
    barrier_.receive(static_cast<int32_t>(bytes_));
  }

 private:
  virtual void copy(SharedMemory& shared, uint32_t offset, uint32_t bytes) const = 0;

  Block& block_;
  uint32_t offset_;
  uint32_t bytes_;
  MbarrierState& barrier_;
};

class ContiguousLoad final : public Load {
 public:
  ContiguousLoad(const void* source, Block& block, uint32_t offset, uint32_t bytes,
                 MbarrierState& barrier)
      : Load(block, offset, bytes, barrier), source_(static_cast<const std::byte*>(source)) {}

 private:
  void copy(SharedMemory& shared, uint32_t offset, uint32_t bytes) const override {
    for (uint32_t i = 0; i < bytes; i += kChunkBytes)
      shared.write_chunk_async(offset + i, source_ + i);
  }

  const std::byte* source_;
};

class RemoteStore final : public Load {
 public:
  RemoteStore(const float (&values)[4], Block& target, uint32_t offset, MbarrierState& barrier)
      : Load(target, offset, kChunkBytes, barrier) {
    std::memcpy(chunk_.data(), values, kChunkBytes);
  }

 private:
  void copy(SharedMemory& shared, uint32_t offset, uint32_t /*bytes*/) const override {
    shared.write_chunk_async(offset, chunk_.data());
  }

  std::array<std::byte, kChunkBytes> chunk_{};
};

// Reads its source only as it lands.
class RemoteCopy final : public Load {
 public:
  RemoteCopy(Block& source, Block& target, uint32_t offset, uint32_t bytes, MbarrierState& barrier)
      : Load(target, offset, bytes, barrier), source_(source) {
    ++source_.copies_in_flight;
  }

 private:
  void copy(SharedMemory& shared, uint32_t offset, uint32_t bytes) const override {
    for (uint32_t at = offset; at < offset + bytes; at += kChunkBytes) {
      shared.write_chunk_async(at, source_.shared.data() + at);
    }
    --source_.copies_in_flight;
  }

  Block& source_;
};

class BoxLoad final : public Load {
 public:
  BoxLoad(const ptx::TensorLayout& layout, Coordinates at, Block& block, uint32_t offset,
          MbarrierState& barrier)
      : Load(block, offset, box_bytes(layout), barrier), layout_(layout), at_(at) {}

 private:
  void copy(SharedMemory& shared, uint32_t offset, uint32_t /*bytes*/) const override {
    for (uint32_t i3 = 0; i3 < layout_.box[3]; ++i3) {
      for (uint32_t i2 = 0; i2 < layout_.box[2]; ++i2) {
        for (uint32_t i1 = 0; i1 < layout_.box[1]; ++i1, offset += kSwizzleRowBytes) {
          copy_row({at_[0], at_[1] + i1, at_[2] + i2, at_[3] + i3}, shared, offset);
        }
      }
    }
  }

  void copy_row(const Coordinates& start, SharedMemory& shared, uint32_t offset) const {
    const int64_t begin = std::max<int64_t>(start[0], 0);
    const int64_t end = std::min(start[0] + kRowElements, static_cast<int64_t>(layout_.extents[0]));
    bool inside = begin < end;
    uint64_t source_bytes = begin * kElementBytes;
    for (int axis = 1; axis < 4; ++axis) {
      const auto index = static_cast<uint64_t>(start[axis]);
      inside = inside && index < layout_.extents[axis];
      source_bytes += index * layout_.stride_bytes[axis - 1];
    }
    std::array<std::byte, kSwizzleRowBytes> row{};
    if (inside) {
      std::memcpy(&row[(begin - start[0]) * kElementBytes],
                  static_cast<const std::byte*>(layout_.data) + source_bytes,
                  (end - begin) * kElementBytes);
    }
    for (uint32_t byte = 0; byte < kSwizzleRowBytes; byte += kChunkBytes) {
      shared.write_chunk_async(swizzled(offset + byte), &row[byte]);
    }
  }

  ptx::TensorLayout layout_;
  Coordinates at_;
};

// Checks what every load needs, and returns the destination's offset.
uint32_t prepare_load(void* shared, size_t bytes, size_t alignment, const char* user) {
  const Thread& self = this_thread();
  if (self.cluster->launch().overlaps_previous && !self.block->waited_for_previous_kernel) {
    fault("a TMA load comes before wait_for_previous_kernel");
  }
  self.block->shared.settle_fence();
  return self.block->shared.offset_of(shared, bytes, alignment, user);
}

void start(std::unique_ptr<Load> load) {
  Cluster& cluster = *this_thread().cluster;
  if (cluster.chance().completes_early()) {
    load->complete();
  } else {
    cluster.defer(std::move(load));
  }
}

void load_box(int rank, void* shared, const ptx::TensorMap& map, const int32_t (&at)[4],
              const ptx::Mbarrier& barrier) {
  const ptx::TensorLayout layout = decode_for_copy(map, at);
  const uint32_t offset = prepare_load(shared, box_bytes(layout), kSwizzleRowBytes, "a TMA box");
  Block& block = this_thread().cluster->block_of_rank(rank, "a TMA load");
  start(std::make_unique<BoxLoad>(layout, Coordinates{at[0], at[1], at[2], at[3]}, block, offset,
                                  mbarrier_in(block, barrier, "a TMA load")));
}

}  // namespace
}  // namespace attentile::emulator

namespace attentile::ptx {

using namespace emulator;

Status encode_tensor_map(const TensorLayout& layout, TensorMap& map) {
  if (reinterpret_cast<uintptr_t>(layout.data) % 16 != 0) {
    return runtime_error("a tensor map's address is %p; it must be a multiple of 16", layout.data);
  }
  for (int axis = 0; axis < 4; ++axis) {
    if (const uint64_t extent = layout.extents[axis]; extent < 1 || extent > uint64_t{1} << 32U) {
      return runtime_error("a tensor map's extent %d is %" PRIu64 "; it must be 1 to 2^32", axis,
                           extent);
    }
    if (const uint32_t box = layout.box[axis]; box < 1 || box > 256) {
      return runtime_error("a tensor map's box is %u on axis %d; it must be 1 to 256", box, axis);
    }
  }
  for (const uint64_t stride : layout.stride_bytes) {
    if (stride % 16 != 0 || stride >= uint64_t{1} << 40U) {
      return runtime_error("a tensor map has a stride of %" PRIu64
                           " bytes; it must be a multiple of 16 below 2^40",
                           stride);
    }
  }
  if (layout.box[0] % 8 != 0 || layout.box[0] > kRowElements) {
    return runtime_error(
        "a tensor map's box is %u bytes wide; it must be a multiple of 16 up to 128",
        layout.box[0] * kElementBytes);
  }
  map = {};
  std::memcpy(&map, &layout, sizeof(layout));
  map.opaque.back() = kEncoded;
  return {};
}

void prefetch_tensor_map(const TensorMap& map) { decode(map); }

void tma_load(void* shared, const TensorMap& map, const int32_t (&at)[4], Mbarrier& barrier,
              Eviction /*eviction*/) {
  load_box(rank_in_cluster(), shared, map, at, barrier);
}

void tma_load_multicast(void* shared, const TensorMap& map, const int32_t (&at)[4],
                        Mbarrier& barrier, uint16_t ranks, Eviction /*eviction*/) {
  if (ranks == 0) fault("a multicast names no block");
  for (int rank = 0; rank < 16; ++rank) {
    if ((ranks >> rank & 1) != 0) load_box(rank, shared, map, at, barrier);
  }
}

void tma_prefetch_to_l2(const TensorMap& map, const int32_t (&at)[4]) { decode_for_copy(map, at); }

void bulk_load(void* shared, const void* global, uint32_t bytes, Mbarrier& barrier,
               Eviction /*eviction*/) {
  if (global == nullptr || bytes == 0 ||
      (reinterpret_cast<uintptr_t>(global) | bytes) % kChunkBytes != 0) {
    fault("a bulk load of %u bytes from %p; both must be multiples of 16, and not 0", bytes,
          global);
  }
  const uint32_t offset = prepare_load(shared, bytes, kChunkBytes, "a bulk load");
  Block& block = *this_thread().block;
  start(std::make_unique<ContiguousLoad>(global, block, offset, bytes,
                                         mbarrier_in(block, barrier, "a bulk load")));
}

void copy_to_remote(const void* shared, uint32_t bytes, Mbarrier& barrier, int rank) {
  constexpr const char* kUser = "a copy to another block";
  if (bytes == 0 || bytes % kChunkBytes != 0 || rank == rank_in_cluster()) {
    fault("%s has %u bytes for rank %d; it takes a multiple of 16, and not its own rank", kUser,
          bytes, rank);
  }
  Block& source = *this_thread().block;
  Block& target = this_thread().cluster->block_of_rank(rank, kUser);
  const uint32_t offset = source.shared.offset_of(shared, bytes, kChunkBytes, kUser);
  source.shared.settle_fence();
  source.shared.check_fenced(offset, bytes, kUser);
  start(std::make_unique<RemoteCopy>(source, target, offset, bytes,
                                     mbarrier_in(target, barrier, kUser)));
}

void store_to_remote(void* shared, const float (&values)[4], Mbarrier& barrier, int rank) {
  constexpr const char* kUser = "a store to another block";
  const Thread& self = this_thread();
  Block& target = self.cluster->block_of_rank(rank, kUser);
  const uint32_t offset = self.block->shared.offset_of(shared, kChunkBytes, kChunkBytes, kUser);
  start(std::make_unique<RemoteStore>(values, target, offset, mbarrier_in(target, barrier, kUser)));
}

void bulk_add(float* global, const float* shared, uint32_t bytes) {
  Thread& self = this_thread();
  if (bytes == 0 || (reinterpret_cast<uintptr_t>(global) | bytes) % kChunkBytes != 0) {
    fault("a bulk addition of %u bytes to %p; both must be multiples of 16, and the size not 0",
          bytes, static_cast<void*>(global));
  }
  SharedMemory& memory = self.block->shared;
  const uint32_t offset = memory.offset_of(shared, bytes, kChunkBytes, "a bulk addition");
  memory.settle_fence();
  memory.check_fenced(offset, bytes, "a bulk addition");
  self.bulk_additions.push_back({global, offset, bytes});
}

void wait_for_bulk_reads() {
  Thread& self = this_thread();
  for (const auto& [global, offset, bytes] : self.bulk_additions) {
    const auto* terms = reinterpret_cast<const float*>(self.block->shared.data() + offset);
    for (uint32_t i = 0; i < bytes / sizeof(float); ++i) global[i] += terms[i];
  }
  self.bulk_additions.clear();
}

}  // namespace attentile::ptx
