#include "harness.h"
#include "ptx/async_copy.h"
#include "ptx/partial_copy.h"
#include "tile/gather.h"

namespace attentile::test::async_copy_test {

using AsyncCopy = DeviceTest;

struct Staging {
  tile::Chunk chunks[32];
  ptx::Mbarrier barrier;
};

struct CopyParams {
  const int* in;
  int* out;
  bool by_barrier;
  bool has_policy = false;
  ptx::Eviction eviction = ptx::Eviction::kNormal;
};

// The first warp copies, but for every third chunk, and the second reads.
ATTENTILE_KERNEL(64) void copy_chunks(CopyParams params) {
  auto& shared = ptx::shared_storage<Staging>();
  const int lane = ptx::lane_index();
  const bool copies = ptx::thread_index() < 32;
  if (ptx::thread_index() == 0) ptx::mbarrier_init(shared.barrier, 32);
  if (copies) shared.chunks[lane] = {{7, 7, 7, 7}};
  ptx::sync_block();
  if (copies) {
    const int* source = params.in + 4 * (31 - lane);
    const bool exists = lane % 3 != 0;
    ptx::prefetch_to_l2(source);
    const uintptr_t address = exists ? reinterpret_cast<uintptr_t>(source) : 16;
    if (params.has_policy) {
      ptx::copy_async(&shared.chunks[lane], address, exists, ptx::cache_policy(params.eviction));
    } else {
      ptx::copy_async(&shared.chunks[lane], address, exists);
    }
    if (params.by_barrier) return ptx::arrive_after_copies(shared.barrier);
    ptx::wait_for_copies();
    return ptx::mbarrier_arrive(shared.barrier);
  }
  ptx::mbarrier_wait(shared.barrier, 0);
  for (int i = 0; i < 4; ++i)
    params.out[4 * lane + i] = static_cast<int>(shared.chunks[lane].words[i]);
}

TEST_F(AsyncCopy, CopiesOrZeroesAChunkForEachThread) {
  const DeviceArray in(tabulate(128, [](int i) { return 1 + i; }));
  for (const bool by_barrier : {false, true}) {
    const DeviceArray<int> out(128);
    run<copy_chunks>({1, 64, sizeof(Staging)}, CopyParams{in.data(), out.data(), by_barrier});
    EXPECT_EQ(out.read(), tabulate(128, [](int i) {
                return i / 4 % 3 == 0 ? 0 : 1 + 4 * (31 - i / 4) + i % 4;
              }));
  }
}

TEST_F(AsyncCopy, ACachePolicyChangesNoByte) {
  const DeviceArray in(tabulate(128, [](int i) { return 1 + i; }));
  const DeviceArray<int> plain(128);
  run<copy_chunks>({1, 64, sizeof(Staging)}, CopyParams{in.data(), plain.data(), true});
  for (const auto eviction :
       {ptx::Eviction::kNormal, ptx::Eviction::kFirst, ptx::Eviction::kLast}) {
    const DeviceArray<int> out(128);
    run<copy_chunks>({1, 64, sizeof(Staging)},
                     CopyParams{in.data(), out.data(), true, true, eviction});
    EXPECT_EQ(out.read(), plain.read());
  }
}

struct PartialParams {
  const uint8_t* in;
  uint8_t* out;
};

ATTENTILE_KERNEL(32) void copy_first_bytes(PartialParams params) {
  auto& shared = ptx::shared_storage<Staging>();
  const int lane = ptx::lane_index();
  shared.chunks[lane] = {{~0U, ~0U, ~0U, ~0U}};
  ptx::copy_async_first(&shared.chunks[lane], reinterpret_cast<uintptr_t>(params.in + 16 * lane),
                        lane % 17);
  ptx::wait_for_copies();
  reinterpret_cast<tile::Chunk*>(params.out)[lane] = shared.chunks[lane];
}

TEST_F(AsyncCopy, ZerosFollowTheBytesAskedFor) {
  const auto byte = [](int i) { return static_cast<uint8_t>(1 + i % 200); };
  const DeviceArray in(tabulate<uint8_t>(512, byte));
  const DeviceArray<uint8_t> out(512);
  run<copy_first_bytes>({1, 32, sizeof(Staging)}, PartialParams{in.data(), out.data()});
  EXPECT_EQ(out.read(), tabulate<uint8_t>(512, [&](int i) {
              return i % 16 < i / 16 % 17 ? byte(i) : uint8_t{0};
            }));
}

// Of a tile's 40 rows, the 24 in the middle are gathered.
constexpr int kRows = 40;
constexpr int kFirstRow = 8;
constexpr int kCount = 24;
constexpr int kSourceRowBytes = 1024;
constexpr uint16_t kUntouched = 0x1234;

// Where a gathered row comes from; negative for nowhere.
ATTENTILE_HOST_DEVICE int source_row(int row) { return row % 5 == 2 ? -1 : 7 * row % kCount; }

struct GatherParams {
  const uint8_t* in;
  uint16_t* out;
  int bytes;
};

template <class Element, int kColumns, int kSpread>
ATTENTILE_KERNEL(32)
void gather(GatherParams params) {
  auto& shared = ptx::shared_storage<tile::SharedTile<Element, kRows, kColumns>>();
  auto* const elements = reinterpret_cast<uint16_t*>(&shared);
  const int lane = ptx::lane_index();
  for (int i = lane; i < kRows * kColumns; i += 32) elements[i] = kUntouched;
  ptx::sync_warp();
  const int row = source_row(lane);
  tile::gather_rows<kCount, kSpread>(
      shared, kFirstRow, row < 0 ? nullptr : params.in + row * kSourceRowBytes, params.bytes);
  ptx::wait_for_copies();
  if (kSpread == 2) tile::widen_rows<kCount>(shared, kFirstRow);
  ptx::sync_warp();
  for (int i = lane; i < kRows * kColumns; i += 32) {
    const int column = i % kColumns;
    params.out[i] = elements[column / 64 * 64 * kRows + swizzled_index(i / kColumns, column % 64)];
  }
}

template <class Element, int kColumns, int kSpread>
void expect_gathered(int columns) {
  std::mt19937 engine(columns);
  // With bit 0 clear, no byte is E4M3's NaN.
  const auto bytes =
      tabulate<uint8_t>(kCount * kSourceRowBytes, [&](int) { return engine() & 0xFE; });
  const DeviceArray in(bytes);
  const DeviceArray<uint16_t> out(size_t{kRows} * kColumns);
  run<gather<Element, kColumns, kSpread>>(
      {1, 32, size_t{2} * kRows * kColumns},
      GatherParams{in.data(), out.data(), 2 * columns / kSpread});
  EXPECT_EQ(out.read(), tabulate<uint16_t>(kRows * kColumns, [&](int i) -> int {
              const int row = i / kColumns - kFirstRow;
              const int column = i % kColumns;
              if (row < 0 || row >= kCount) return kUntouched;
              if (source_row(row) < 0 || column >= columns) return 0;
              const int at = source_row(row) * kSourceRowBytes + 2 * column / kSpread;
              if (kSpread == 1) return bytes[at] | bytes[at + 1] << 8;
              return encode<Element>({fp8_value(bytes[at])})[0];
            }));
}

TEST_F(AsyncCopy, GathersRows) {
  expect_gathered<Bf16, 64, 1>(64);
  expect_gathered<Bf16, 64, 1>(8);
  expect_gathered<Bf16, 192, 1>(136);
}

TEST_F(AsyncCopy, GathersAndWidensFp8Rows) {
  expect_gathered<Bf16, 64, 2>(64);
  expect_gathered<Fp16, 128, 2>(48);
  expect_gathered<Fp16, 192, 2>(192);
  expect_gathered<Bf16, 256, 2>(208);
}

}  // namespace attentile::test::async_copy_test
