# Compilers and the flags that every target shares.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra>")

find_program(ATTENTILE_CCACHE ccache)
if(ATTENTILE_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${ATTENTILE_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${ATTENTILE_CCACHE})
endif()

if(ATTENTILE_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:C,CXX>:-fsanitize=address,undefined;-fno-sanitize-recover=all>")
  add_link_options(-fsanitize=address,undefined)
endif()

if(ATTENTILE_GPU)
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(NOT CMAKE_CUDA_COMPILER)
    message(WARNING "nvcc was not found, so only the CPU back end is built. For the GPU, install "
                    "CUDA 13 or later from https://developer.nvidia.com/cuda-downloads.")
    set(ATTENTILE_GPU OFF)
  endif()
endif()

if(ATTENTILE_GPU)
  message(STATUS "GPU architectures: ${architectures}")
  set(CMAKE_CUDA_ARCHITECTURES 90a-real)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  if(CUDAToolkit_VERSION VERSION_LESS 13.0)
    message(FATAL_ERROR "CUDA ${CUDAToolkit_VERSION} was found; the GPU kernels need 13 or later "
                        "(https://developer.nvidia.com/cuda-downloads). To build for the CPU "
                        "alone, pass -DATTENTILE_GPU=OFF.")
  endif()
  # CUDA inherits CXX_STANDARD, for which CMake 3.25.1 knows no nvcc flag.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  string(APPEND CMAKE_CUDA_FLAGS " -std=c++20 --compress-mode=size --expt-relaxed-constexpr")
  if(ATTENTILE_RACECHECK)
    string(APPEND CMAKE_CUDA_FLAGS " -DATTENTILE_RACECHECK -lineinfo")
  endif()
endif()
