#include <cstring>
#include <new>

#include "device.h"

namespace attentile::test {

std::string missing_device() { return ""; }
void* allocate(size_t bytes) { return ::operator new(bytes); }
void copy(void* to, const void* from, size_t bytes) { std::memcpy(to, from, bytes); }
void release(void* memory) { ::operator delete(memory); }

}  // namespace attentile::test
