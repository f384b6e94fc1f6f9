// What differs on the host between the two builds of these tests.
#pragma once

#include <cstddef>
#include <string>

namespace attentile::test {

// Why kernels cannot run here; empty if they can.
std::string missing_device();

// These throw on failure. A copy waits for the kernels before it.
void* allocate(size_t bytes);
void copy(void* to, const void* from, size_t bytes);

void release(void* memory);

}  // namespace attentile::test
