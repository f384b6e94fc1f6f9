// Adds a number to each column of a product on the tensor cores, as a product of ones with its
// three BF16 pieces. Read into registers, the numbers would take twice the bandwidth of shared
// memory, and a wait, since products starve other reads.
#pragma once

#include <cstdint>

#include "ptx/math.h"
#include "ptx/thread.h"
#include "ptx/wgmma.h"
#include "tile/bytes.h"
#include "tile/registers.h"

namespace attentile::gpu::hopper {

template <int kColumns, int kSets>
class ColumnTerms {
 public:
  // The whole block calls this, before it syncs.
  ATTENTILE_DEVICE void init(int threads) {
    constexpr uint32_t kTwoOnes = 0x3F803F80;
    for (int i = ptx::thread_index(); i < static_cast<int>(sizeof(*this) / 16); i += threads) {
      const uint32_t word = i < static_cast<int>(sizeof(ones_) / 16) ? kTwoOnes : 0;
      reinterpret_cast<tile::Chunk*>(this)[i] = {{word, word, word, word}};
    }
    ptx::fence_async_proxy();
  }

  // A fence_async_proxy follows.
  ATTENTILE_DEVICE void write(uint32_t set, int column, float term) {
    const auto rest = [](float x) { return x - ptx::float_of(ptx::bits_of(x) & 0xFFFF0000U); };
    const float middle = ptx::abs(term) < kInfinity ? rest(term) : 0;
    const uint64_t upper = ptx::permute_bytes(ptx::bits_of(term), ptx::bits_of(middle), 0x7632);
    // Any place in the row will do, so a warp's lanes take different banks.
    reinterpret_cast<uint64_t&>(sets_[set].bytes[tile::kStepBytes * column + 2 * (column & 12)]) =
        upper | uint64_t{ptx::bits_of(rest(middle)) >> 16U} << 32U;
  }

  // One wgmma group, as in tile/product.h.
  ATTENTILE_DEVICE void start_adding(uint32_t set, tile::Accumulator<kColumns>& sums) const {
    ptx::wgmma<Bf16, false>(sums.sums, tile::ByteOperand(ones_).repeating_eight_rows(),
                            tile::ByteOperand(sets_[set]).descriptor(0), true);
    ptx::wgmma_commit();
  }

 private:
  tile::ByteTile<8, tile::kStepBytes> ones_;
  tile::ByteTile<kColumns, tile::kStepBytes> sets_[kSets];
};

}  // namespace attentile::gpu::hopper
