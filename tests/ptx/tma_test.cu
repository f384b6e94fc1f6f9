#include <array>

#include "harness.h"
#include "ptx/remote.h"
#include "ptx/tma.h"

namespace attentile::test::tma_test {

constexpr int kMostRows = 256;

struct Landing {
  uint16_t elements[kMostRows * 64];
  ptx::Mbarrier barrier;
};

struct LoadParams {
  ptx::TensorMap map;
  int32_t at[4];
  int rows;  // of a box
  ptx::Eviction eviction;
  uint16_t* out;
};

// Fills the landing place, so that the zeros of a copy are seen to be its own.
ATTENTILE_DEVICE Landing& prepare_landing() {
  auto& shared = ptx::shared_storage<Landing>();
  for (int i = ptx::thread_index(); i < kMostRows * 64; i += 64) shared.elements[i] = 0xAAAA;
  if (ptx::thread_index() == 0) {
    ptx::mbarrier_init(shared.barrier, 1);
    ptx::fence_mbarrier_init();
  }
  ptx::fence_async_proxy();
  return shared;
}

ATTENTILE_DEVICE void write_out(Landing& shared, int rows, uint16_t* out) {
  ptx::mbarrier_wait(shared.barrier, 0);
  for (int i = ptx::thread_index(); i < rows * 64; i += 64) out[i] = shared.elements[i];
}

ATTENTILE_KERNEL(64)
void load_box(const ATTENTILE_GRID_CONSTANT LoadParams params) {
  Landing& shared = prepare_landing();
  ptx::sync_block();
  if (ptx::thread_index() == 0) {
    ptx::prefetch_tensor_map(params.map);
    ptx::tma_prefetch_to_l2(params.map, params.at);
    ptx::mbarrier_arrive_expecting(shared.barrier, params.rows * 128);
    ptx::tma_load(shared.elements, params.map, params.at, shared.barrier, params.eviction);
  }
  write_out(shared, params.rows, params.out);
}

// Each block of a pair fetches one of two boxes, for both.
ATTENTILE_KERNEL(64) void share_boxes(const ATTENTILE_GRID_CONSTANT LoadParams params) {
  Landing& shared = prepare_landing();
  ptx::sync_cluster();
  const int first_row = ptx::rank_in_cluster() * params.rows;
  if (ptx::thread_index() == 0) {
    ptx::mbarrier_arrive_expecting(shared.barrier, 2 * params.rows * 128);
    ptx::tma_load_multicast(shared.elements + first_row * 64, params.map,
                            {params.at[0], params.at[1] + first_row, params.at[2], params.at[3]},
                            shared.barrier, 0b11, params.eviction);
  }
  write_out(shared, 2 * params.rows, params.out + ptx::block_index() * 2 * params.rows * 64);
  ptx::sync_cluster();
}

struct BulkParams {
  const uint16_t* source;
  int elements;
  ptx::Eviction eviction;
  uint16_t* out;
};

// Two loads share a barrier: one chunk to element 0, and the rest to element 24.
ATTENTILE_KERNEL(64) void load_two_runs(BulkParams params) {
  Landing& shared = prepare_landing();
  ptx::sync_block();
  if (ptx::thread_index() == 0) {
    ptx::mbarrier_arrive_expecting(shared.barrier, 2 * params.elements);
    ptx::bulk_load(shared.elements, params.source, 16, shared.barrier, params.eviction);
    ptx::bulk_load(shared.elements + 24, params.source + 8, 2 * params.elements - 16,
                   shared.barrier, params.eviction);
  }
  write_out(shared, kMostRows, params.out);
}

// Each block of a pair numbers one of two rows, and gives it to the other.
ATTENTILE_KERNEL(64) void exchange_rows(uint16_t* out) {
  Landing& shared = prepare_landing();
  ptx::sync_cluster();
  const int first = 64 * ptx::rank_in_cluster();
  shared.elements[first + ptx::thread_index()] = first + ptx::thread_index();
  ptx::fence_async_proxy();
  ptx::sync_block();
  if (ptx::thread_index() == 0) {
    ptx::copy_to_remote(shared.elements + first, 128, shared.barrier, 1 - ptx::rank_in_cluster());
    ptx::mbarrier_arrive_expecting(shared.barrier, 128);
  }
  write_out(shared, 3, out + ptx::block_index() * 3 * 64);
  ptx::sync_cluster();
}

using Coordinates = std::array<int32_t, 4>;

class Tma : public DeviceTest {
 protected:
  static constexpr int kElements = 60000;

  // Element i of memory holds i + 1.
  static DeviceArray<uint16_t> numbered_memory() {
    return DeviceArray(tabulate<uint16_t>(kElements, [](int i) { return i + 1; }));
  }

  static int rows_of(const ptx::TensorLayout& layout) {
    return static_cast<int>(layout.box[1] * layout.box[2] * layout.box[3]);
  }

  static std::vector<uint16_t> expected_box(const ptx::TensorLayout& layout, Coordinates at) {
    std::vector<uint16_t> box(rows_of(layout) * 64);
    for (int i = 0; i < std::ssize(box); ++i) {
      int64_t element = 0;
      bool inside = true;
      int64_t rest = i;
      for (int axis = 0; axis < 4; ++axis) {
        const int64_t index = at[axis] + rest % layout.box[axis];
        rest /= layout.box[axis];
        inside = inside && index >= 0 && index < static_cast<int64_t>(layout.extents[axis]);
        element +=
            index * (axis == 0 ? 1 : static_cast<int64_t>(layout.stride_bytes[axis - 1] / 2));
      }
      box[swizzled_index(i / 64, i % 64)] = inside ? static_cast<uint16_t>(element + 1) : 0;
    }
    return box;
  }

  template <auto kKernel>
  static std::vector<uint16_t> loaded(ptx::TensorLayout layout, Coordinates at,
                                      ptx::Eviction eviction = ptx::Eviction::kNormal,
                                      int blocks = 1) {
    const auto memory = numbered_memory();
    const DeviceArray<uint16_t> out(blocks * blocks * rows_of(layout) * 64);
    layout.data = memory.data();
    LoadParams params{{}, {at[0], at[1], at[2], at[3]}, rows_of(layout), eviction, out.data()};
    require(ptx::encode_tensor_map(layout, params.map));
    run<kKernel>({blocks, 64, sizeof(Landing), blocks}, params);
    return out.read();
  }

  static void expect_load(const ptx::TensorLayout& layout, Coordinates at) {
    EXPECT_EQ(loaded<load_box>(layout, at), expected_box(layout, at))
        << "at " << testing::PrintToString(at);
  }

  static bool encodes(ptx::TensorLayout layout, int offset_elements = 0) {
    const auto memory = numbered_memory();
    layout.data = memory.data() + offset_elements;
    ptx::TensorMap map{};
    return ptx::encode_tensor_map(layout, map).ok();
  }

  // 128 columns, 3 heads, 50 tokens and 2 slabs, in boxes of 16 tokens.
  static constexpr ptx::TensorLayout kDense{
      nullptr, {128, 3, 50, 2}, {256, 768, 38400}, {64, 1, 16, 1}};
};

TEST_F(Tma, SwizzlesABox) {
  expect_load(kDense, {0, 0, 0, 0});
  expect_load(kDense, {64, 2, 21, 1});
}

TEST_F(Tma, EvictionHintsChangeNoData) {
  const Coordinates at{64, 1, 5, 1};
  EXPECT_EQ(loaded<load_box>(kDense, at, ptx::Eviction::kFirst), expected_box(kDense, at));
  EXPECT_EQ(loaded<load_box>(kDense, at, ptx::Eviction::kLast), expected_box(kDense, at));
}

TEST_F(Tma, FillsZerosPastTheEnd) {
  expect_load(kDense, {0, 1, 43, 0});
  expect_load(kDense, {96, 1, 43, 1});
}

TEST_F(Tma, FillsZerosAtNegativeCoordinates) {
  expect_load(kDense, {0, 1, -5, 1});
  expect_load(kDense, {-24, 1, -15, 0});
}

TEST_F(Tma, CompletesABoxThatIsWhollyOutside) {
  for (const Coordinates& at : std::vector<Coordinates>{{128, 0, 0, 0},
                                                        {0, 3, 0, 0},
                                                        {0, 0, 50, 0},
                                                        {0, 0, -16, 0},
                                                        {0, 0, -(1 << 30), 0},
                                                        {0, 0, 1 << 30, 0},
                                                        {0, 0, 0, 2}}) {
    EXPECT_EQ(loaded<load_box>(kDense, at), std::vector<uint16_t>(16 * 64));
  }
}

TEST_F(Tma, PadsAnInnerExtentSmallerThanTheBox) {
  expect_load({nullptr, {40, 3, 50, 2}, {80, 240, 12000}, {64, 1, 16, 1}}, {0, 1, 7, 1});
  expect_load({nullptr, {8, 1, 3, 1}, {16, 16, 48}, {64, 1, 16, 1}}, {0, 0, 0, 0});
}

TEST_F(Tma, MovesABoxOverThreeAxes) {
  ptx::TensorLayout layout = kDense;
  layout.box = {64, 3, 21, 1};
  expect_load(layout, {64, 0, 10, 1});
  expect_load(layout, {0, 1, 40, 0});
}

TEST_F(Tma, MovesTheTallestBox) {
  expect_load({nullptr, {64, 1, 300, 1}, {128, 128, 38400}, {64, 1, 256, 1}}, {0, 0, 60, 0});
}

TEST_F(Tma, TakesStridesInAnyOrder) {
  expect_load({nullptr, {64, 3, 50, 2}, {12800, 256, 128}, {64, 2, 8, 2}}, {0, 1, 30, 0});
}

TEST_F(Tma, TakesAZeroStride) {
  expect_load({nullptr, {64, 4, 50, 3}, {0, 128, 0}, {64, 4, 8, 1}}, {0, 0, 9, 2});
  expect_load({nullptr, {64, 4, 50, 3}, {128, 0, 512}, {64, 1, 16, 1}}, {0, 2, 40, 1});
}

TEST_F(Tma, TakesTwoAxesWithTheSameStride) {
  expect_load({nullptr, {64, 2, 50, 100}, {128, 256, 256}, {64, 1, 16, 1}}, {0, 1, 40, 77});
}

TEST_F(Tma, MulticastsToBothBlocksOfACluster) {
  ptx::TensorLayout layout{nullptr, {64, 100, 1, 1}, {128, 12800, 12800}, {64, 16, 1, 1}};
  const auto out = loaded<share_boxes>(layout, {0, 75, 0, 0}, ptx::Eviction::kNormal, 2);
  layout.box[1] = 32;
  const auto both = expected_box(layout, {0, 75, 0, 0});
  EXPECT_EQ(out, tabulate<uint16_t>(2 * 32 * 64, [&](int i) { return both[i % both.size()]; }));
}

TEST_F(Tma, ABulkLoadCopiesItsBytesInOrderAndNoOthers) {
  const auto memory = numbered_memory();
  for (const auto eviction :
       {ptx::Eviction::kNormal, ptx::Eviction::kFirst, ptx::Eviction::kLast}) {
    for (const int elements : {16, 1000, 16000}) {
      const DeviceArray<uint16_t> out(kMostRows * 64);
      run<load_two_runs>({1, 64, sizeof(Landing)},
                         BulkParams{memory.data() + 40, elements, eviction, out.data()});
      EXPECT_EQ(out.read(), tabulate<uint16_t>(kMostRows * 64,
                                               [&](int i) {
                                                 if (i < 8) return 41 + i;
                                                 return i >= 24 && i < elements + 16 ? 25 + i
                                                                                     : 0xAAAA;
                                               }))
          << elements << " elements";
    }
  }
}

TEST_F(Tma, CopiesBetweenBlocks) {
  const DeviceArray<uint16_t> out(2 * 192);
  run<exchange_rows>({2, 64, sizeof(Landing), 2}, out.data());
  EXPECT_EQ(out.read(),
            tabulate<uint16_t>(2 * 192, [](int i) { return i % 192 < 128 ? i % 192 : 0xAAAA; }));
}

TEST_F(Tma, TheDriverTakesALayoutAtItsLimits) {
  EXPECT_TRUE(encodes(
      {nullptr, {64, uint64_t{1} << 32, 1, 1}, {128, (uint64_t{1} << 40) - 16, 0}, {64, 256, 1, 1}},
      8));
}

TEST_F(Tma, TheDriverRefusesALayoutBeyondItsLimits) {
  const auto encodes_after = [](auto change) {
    ptx::TensorLayout layout = kDense;
    change(layout);
    return encodes(layout);
  };
  EXPECT_FALSE(encodes(kDense, 4));
  EXPECT_FALSE(encodes_after([](auto& layout) { layout.stride_bytes[1] = 776; }));
  EXPECT_FALSE(encodes_after([](auto& layout) { layout.stride_bytes[2] = uint64_t{1} << 40; }));
  EXPECT_FALSE(encodes_after([](auto& layout) { layout.extents[2] = 0; }));
  EXPECT_FALSE(encodes_after([](auto& layout) { layout.extents[2] = (uint64_t{1} << 32) + 1; }));
  EXPECT_FALSE(encodes_after([](auto& layout) { layout.box[2] = 0; }));
  EXPECT_FALSE(encodes_after([](auto& layout) { layout.box[2] = 257; }));
  EXPECT_FALSE(encodes_after([](auto& layout) { layout.box[0] = 72; }));
  EXPECT_FALSE(encodes_after([](auto& layout) { layout.box[0] = 60; }));
}

}  // namespace attentile::test::tma_test
