cmake_minimum_required(VERSION 3.25)
project(attentile VERSION 0.1.0 LANGUAGES C CXX)

option(ATTENTILE_GPU "Build the GPU kernels, if nvcc is found" ON)
option(ATTENTILE_EMULATOR "Build the GPU emulator and its back end (development only)" OFF)
option(ATTENTILE_TORCH "Build the PyTorch binding" OFF)
option(ATTENTILE_TESTS "Build the C++ tests and examples" OFF)
option(ATTENTILE_SANITIZE "Build host code with AddressSanitizer and UBSan" OFF)
option(ATTENTILE_RACECHECK "Build slower GPU kernels that compute-sanitizer's racecheck can follow" OFF)
set(ATTENTILE_ARCHITECTURES native CACHE STRING
    "The GPUs to build for: native, all, or compute capabilities such as 80,90")
set(ATTENTILE_KERNELS "." CACHE STRING "Build only the GPU kernels whose names match this regex")

include(cmake/Architectures.cmake)
include(cmake/Toolchain.cmake)
include(cmake/Batches.cmake)
include(cmake/GpuKernels.cmake)

add_library(attentile_core OBJECT
  src/core/append.cpp src/core/checks.cpp src/core/compress.cpp src/core/custom_mask.cpp
  src/core/fp8.cpp src/core/indexer.cpp src/core/indexer_loss.cpp src/core/key_segments.cpp
  src/core/merge.cpp src/core/nsa.cpp src/core/pooling.cpp src/core/preparation.cpp
  src/core/sparse.cpp src/core/sparse_backward.cpp src/core/topk.cpp src/core/two_segment.cpp
  src/core/v4_attention.cpp src/core/validate.cpp)
target_include_directories(attentile_core PUBLIC include src)

add_library(attentile SHARED
  src/api/backends.cpp src/api/c_api.cpp src/api/compress.cpp src/api/elementwise.cpp
  src/api/indexer.cpp src/api/indexer_loss.cpp src/api/nsa.cpp src/api/sparse.cpp
  src/api/two_segment.cpp)
add_library(attentile::attentile ALIAS attentile)
target_include_directories(attentile PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_definitions(attentile PRIVATE ATTENTILE_VERSION="${PROJECT_VERSION}")
target_link_libraries(attentile PRIVATE attentile_core)
target_link_options(attentile PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)

if(ATTENTILE_TESTS)
  enable_testing()
  include(cmake/GoogleTests.cmake)
endif()

add_subdirectory(src/cpu)
if(ATTENTILE_GPU)
  add_subdirectory(src/gpu)
endif()
if(ATTENTILE_EMULATOR)
  add_subdirectory(tests/emulator)
endif()
if(ATTENTILE_TORCH)
  add_subdirectory(src/torch)
endif()
if(ATTENTILE_TESTS)
  add_subdirectory(tests/cpp)
endif()

include(cmake/Install.cmake)
