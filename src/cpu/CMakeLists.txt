target_sources(attentile PRIVATE
  append.cpp attention.cpp backward.cpp compress.cpp fp8_attention.cpp indexer.cpp indexer_loss.cpp
  instruction_sets.cpp key_split.cpp merge.cpp nsa.cpp pooling.cpp preparation.cpp quantise.cpp
  run.cpp sparse.cpp sparse_backward.cpp two_segment.cpp)

# The kernels are compiled once for each instruction set, in a namespace of that name. They call
# inline functions that all code shares, and of those the linker keeps the first copy that it meets.
# So each kernel is an archive, which is linked after all plain objects, and the archives go from
# the oldest set to the newest: no caller gets a copy that needs more than the caller does.
function(attentile_add_cpu_kernel name lanes)
  set(target attentile_cpu_${name})
  add_library(${target} STATIC kernel.cpp backward_kernel.cpp fp8_kernel.cpp indexer_kernel.cpp
    indexer_loss_kernel.cpp nsa_kernel.cpp sparse_backward_kernel.cpp sparse_kernel.cpp
    two_segment_kernel.cpp)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include ..)
  target_compile_definitions(${target} PRIVATE ATTENTILE_ISA=${name} ATTENTILE_LANES=${lanes})
  target_compile_options(${target} PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(attentile PRIVATE ${target})
endfunction()

attentile_add_cpu_kernel(baseline 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  attentile_add_cpu_kernel(avx2 8 -mavx2 -mfma -mf16c)
  attentile_add_cpu_kernel(avx512 16 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
  target_compile_definitions(attentile PRIVATE ATTENTILE_WITH_X86_KERNELS)
endif()
