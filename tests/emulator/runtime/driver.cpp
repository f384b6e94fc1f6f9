#include "ptx/driver.h"

#include <charconv>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/cluster.h"

namespace attentile::emulator {
namespace {

// Leaves `value` alone if the variable is unset or empty.
Status read_variable(const char* name, uint32_t least, uint32_t most, uint32_t& value) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == '\0') return {};
  const char* end = text + std::string_view(text).size();
  const auto [stop, error] = std::from_chars(text, end, value);
  if (error == std::errc{} && stop == end && value >= least && value <= most) return {};
  return invalid_argument("%s is '%s'; it must be an integer from %u to %u", name, text, least,
                          most);
}

Status check_device(int device) {
  if (device == ATTENTILE_DEVICE_CPU) return {};
  return invalid_argument("device is %d; the emulator takes -1, the CPU", device);
}

struct Card {
  uint32_t capability = 90;

  Status read() { return read_variable("ATTENTILE_EMULATOR_CARD", 50, 200, capability); }
  int most_cluster_blocks() const { return capability >= 90 ? 8 : 1; }

  size_t shared_bytes() const {
    if (capability == 90 || capability == 100) return kSharedLimitBytes;
    return size_t{capability == 80 ? 163U : 99U} << 10U;
  }
};

Status check_limits(const ptx::Launch& launch) {
  Card card;
  ATTENTILE_TRY(card.read());
  if (launch.blocks < 1 || launch.blocks > INT32_MAX) {
    return runtime_error("a launch of %" PRId64 " blocks is outside CUDA's range", launch.blocks);
  }
  if (launch.threads < 1 || launch.threads > 1024) {
    return runtime_error("a block has %d threads; it takes 1 to 1024", launch.threads);
  }
  if (launch.shared_bytes > card.shared_bytes()) {
    return runtime_error("a block has %zu bytes of shared memory; the limit is %zu",
                         launch.shared_bytes, card.shared_bytes());
  }
  if (launch.cluster_blocks < 1 || launch.cluster_blocks > card.most_cluster_blocks() ||
      launch.blocks % launch.cluster_blocks != 0) {
    return runtime_error("a cluster has %d blocks; it takes 1 to %d, and must divide the %" PRId64
                         " of the launch",
                         launch.cluster_blocks, card.most_cluster_blocks(), launch.blocks);
  }
  return {};
}

void run_clusters(Kernel kernel, const ptx::Launch& launch, Chance chance) {
  std::vector<int> waiting(launch.blocks / launch.cluster_blocks);
  std::iota(waiting.begin(), waiting.end(), 0);
  for (; !waiting.empty(); waiting.pop_back()) {
    std::swap(waiting[chance.below(waiting.size())], waiting.back());
    Cluster(kernel, launch, waiting.back() * launch.cluster_blocks, chance).run();
  }
}

}  // namespace

Status launch(Kernel kernel, const ptx::Launch& launch) {
  ATTENTILE_TRY(check_limits(launch));
  uint32_t seed = 0;
  ATTENTILE_TRY(read_variable("ATTENTILE_EMULATOR_SEED", 0, UINT32_MAX, seed));
  try {
    run_clusters(kernel, launch, Chance(seed));
    return {};
  } catch (const std::exception& error) {
    // A Status has room for only the start of a long report.
    std::fprintf(stderr, "emulator, seed %u: %s\n", seed, error.what());
    return runtime_error("emulator, seed %u: %s", seed, error.what());
  }
}

}  // namespace attentile::emulator

namespace attentile::ptx {

Status query_device(int device, DeviceInfo& info) {
  ATTENTILE_TRY(emulator::check_device(device));
  // So few multiprocessors and so small an L2 let small tests reach persistent loops and sections.
  uint32_t multiprocessors = 3;
  ATTENTILE_TRY(emulator::read_variable("ATTENTILE_EMULATOR_SMS", 1, 1024, multiprocessors));
  emulator::Card card;
  ATTENTILE_TRY(card.read());
  info = {.compute_capability = static_cast<int>(card.capability),
          .multiprocessors = static_cast<int>(multiprocessors),
          .l2_bytes = int64_t{256} << 10U,
          .shared_bytes = card.shared_bytes()};
  return {};
}

Status DeviceScope::enter(int device) { return emulator::check_device(device); }

}  // namespace attentile::ptx
