# The PyTorch binding. It uses the stable ABI alone, so one binary serves PyTorch 2.10 and later,
# under any Python.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${torch_dir}/include/torch/csrc/stable/c/shim.h")
  message(FATAL_ERROR "The binding needs PyTorch 2.10 or later, which ${Python_EXECUTABLE} lacks. "
                      "Install it with pip, or pass another -DPython_EXECUTABLE.")
endif()

add_library(attentile_torch SHARED
  append.cpp arguments.cpp backward.cpp call.cpp checks.cpp compress.cpp cuda_driver.cpp
  custom_mask.cpp decode.cpp forward.cpp indexer.cpp indexer_loss.cpp inputs.cpp merge.cpp nsa.cpp
  nsa_compress.cpp operand.cpp ops.cpp plan.cpp preparation.cpp runtime.cpp sparse.cpp
  sparse_call.cpp tensor.cpp two_segment.cpp v4_attention.cpp)
target_compile_definitions(attentile_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_include_directories(attentile_torch SYSTEM PRIVATE ${torch_dir}/include)
# Linked by name, which adds no run-time path: `import torch` has loaded it already.
target_link_options(attentile_torch PRIVATE -L${torch_dir}/lib LINKER:--no-undefined)
target_link_libraries(attentile_torch PRIVATE attentile torch_cpu ${CMAKE_DL_LIBS})
set_target_properties(attentile_torch PROPERTIES INSTALL_RPATH "$ORIGIN")
