// The warp that fills one consumer's ring in the two-segment kernel.
#pragma once

#include <cstdint>

#include "hopper/two_segment_shared.h"
#include "ptx/async_copy.h"
#include "ptx/partial_copy.h"
#include "ptx/thread.h"
#include "ptx/tma.h"
#include "tile/pipeline.h"

namespace attentile::gpu::hopper {

template <class Element>
class TwoSegmentLoader {
 public:
  using Shared = TwoSegmentShared<Element>;

  ATTENTILE_DEVICE TwoSegmentLoader(const TwoSegmentParams& params, Shared& shared, int consumer)
      : params_(params),
        shared_(shared),
        consumer_(consumer),
        work_(params.work(ptx::block_index())) {}

  ATTENTILE_DEVICE void run() {
    for (int32_t key = work_.keys.begin; key < work_.keys.end; key += params_.step_keys.value()) {
      load_keys(key + consumer_ * Shared::kOwnKeys);
      ATTENTILE_NO_UNROLL
      for (int panel = consumer_; panel < params_.channel_panels; panel += Shared::kConsumers) {
        if (params_.layout == ValueLayout::kUnaligned) {
          copy_values(key, panel * kSegmentPanel);
        } else {
          load_values(key, panel * kSegmentPanel);
        }
      }
    }
  }

 private:
  static constexpr int kChunkBytes = sizeof(tile::Chunk);

  struct Corner {
    int32_t column;
    int32_t row;
  };

  ATTENTILE_DEVICE tile::Pipeline<Shared::kStages>& pipeline() {
    return shared_.pipelines[consumer_];
  }
  ATTENTILE_DEVICE typename Shared::Stage& stage() {
    return shared_.rings[consumer_].stages[at_.stage()];
  }

  // Every lane arrives, as it must when the lanes copy.
  template <class CornerOf>
  ATTENTILE_DEVICE void load_stage(const ptx::TensorMap& map, int panels, CornerOf corner_of) {
    pipeline().wait_empty(at_);
    ptx::Mbarrier& full = pipeline().full(at_);
    if (ptx::elect_one()) {
      ptx::mbarrier_arrive_expecting(full, panels * sizeof(stage().chunks[0]));
      ATTENTILE_NO_UNROLL
      for (int panel = 0; panel < panels; ++panel) {
        const Corner corner = corner_of(panel);
        ptx::tma_load(stage().chunks[panel], map, {corner.column, corner.row, work_.batch, 0}, full,
                      params_.eviction);
      }
    } else {
      ptx::mbarrier_arrive(full);
    }
    at_.advance();
  }

  // All channels of the first panel of keys, then those of the second.
  ATTENTILE_DEVICE void load_keys(int32_t first_key) {
    static_assert(Shared::kOwnKeyPanels == 2);
    const int across = params_.channel_panels;
    const int panels = Shared::kOwnKeyPanels * across;
    ATTENTILE_NO_UNROLL
    for (int first = 0; first < panels; first += Shared::kStagePanels) {
      load_stage(params_.k_map, lesser(panels, Shared::kStagePanels), [&](int panel) -> Corner {
        const int down = first + panel < across ? 0 : 1;
        return {(first + panel - down * across) * kSegmentPanel, first_key + down * kSegmentPanel};
      });
    }
  }

  ATTENTILE_DEVICE void load_values(int32_t first_key, int first_channel) {
    load_stage(params_.v_map, Shared::kStagePanels, [&](int panel) -> Corner {
      const int32_t key = first_key + panel * kSegmentPanel;
      return params_.layout == ValueLayout::kTransposed ? Corner{key, first_channel}
                                                        : Corner{first_channel, key};
    });
  }

  // Takes each row from the chunk in which its first key lies, and the consumer shifts it into
  // place. Zeros follow the window's last key. Calls copy(target, source, bytes) for each chunk.
  template <class Copy>
  ATTENTILE_DEVICE void copy_rows(uintptr_t source, int row_bytes, Copy copy) {
    const int lane = ptx::lane_index();
    const int reach = row_bytes - lane * kChunkBytes;
    ATTENTILE_NO_UNROLL
    for (int first = 0; first < kSegmentPanel; first += 8) {
      ATTENTILE_UNROLL
      for (int row = 0; row < 8; ++row, source += sizeof(Element) * params_.v.strides.head) {
        const int lead = static_cast<int>(source % kChunkBytes);
        copy(stage().chunk(row, lane) + 8 * first, source - lead + lane * kChunkBytes,
             clamped(reach + lead, 0, kChunkBytes));
      }
    }
  }

  // memcheck takes any cp.async for 16 bytes, so none may reach over the end of V.
  ATTENTILE_DEVICE void copy_near_end(tile::Chunk* target, uintptr_t source, int bytes) const {
    if (bytes == 0 || source + kChunkBytes <= params_.v_end) {
      return ptx::copy_async_first(target, source, bytes);
    }
    ATTENTILE_NO_UNROLL
    for (int i = 0; 2 * i < kChunkBytes; ++i) {
      reinterpret_cast<uint16_t*>(target)[i] =
          2 * i < bytes ? reinterpret_cast<const uint16_t*>(source)[i] : 0;
    }
  }

  ATTENTILE_DEVICE void copy_values(int32_t first_key, int first_channel) {
    const int keys = lesser(params_.rows.live_keys() - first_key, params_.step_keys.value());
    const int row_bytes = keys * static_cast<int>(sizeof(Element));
    const auto row = [&](int index) {
      return value_row<Element>(params_, work_.batch, first_channel + index, first_key);
    };
    pipeline().wait_empty(at_);
    if (row(kSegmentPanel - 1) + row_bytes + kChunkBytes <= params_.v_end) {
      copy_rows(row(0), row_bytes, [](auto... chunk) { ptx::copy_async_first(chunk...); });
      ptx::arrive_after_copies(pipeline().full(at_));
    } else {
      copy_rows(row(0), row_bytes, [&](auto... chunk) { copy_near_end(chunk...); });
      ptx::wait_for_copies();
      ptx::mbarrier_arrive(pipeline().full(at_));
    }
    at_.advance();
  }

  const TwoSegmentParams& params_;
  Shared& shared_;
  int consumer_;
  TwoSegmentWork work_;
  tile::Cursor<Shared::kStages> at_;
};

}  // namespace attentile::gpu::hopper
