# One set of single-instruction tests, built for the emulator and, given nvcc, for the GPU. The
# files share a translation unit, so each has a namespace of its own.
set(tests
  async_copy_test gather_test global_test math_test matrix_test mbarrier_test reduce_test
  soft_fp8_test thread_test tma_test wgmma_test wgmma8_test)

list(TRANSFORM tests APPEND .cu)
attentile_batch(emulated_sources ${CMAKE_CURRENT_BINARY_DIR}/ptx_tests cpp ${tests})
attentile_add_test(ptx_tests_emulated device_emulated.cpp ${emulated_sources})
target_include_directories(ptx_tests_emulated PRIVATE .)
target_link_libraries(ptx_tests_emulated PRIVATE attentile_emulator)
# These tests take far longer to compile than to run.
target_compile_options(ptx_tests_emulated PRIVATE -O0)

# Seed 0 completes asynchronous work late, 1 early, and 2 both ways.
foreach(seed 1 2)
  add_test(NAME ptx_tests_emulated_seed_${seed} COMMAND ptx_tests_emulated)
  set_tests_properties(ptx_tests_emulated_seed_${seed} PROPERTIES
    ENVIRONMENT ATTENTILE_EMULATOR_SEED=${seed})
endforeach()

if(ATTENTILE_GPU)
  attentile_batch(gpu_sources ${CMAKE_CURRENT_BINARY_DIR}/ptx_tests cu ${tests})
  attentile_add_test(ptx_tests_gpu device_gpu.cpp ${PROJECT_SOURCE_DIR}/src/ptx/driver.cpp ${gpu_sources})
  target_include_directories(ptx_tests_gpu PRIVATE
    . ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(ptx_tests_gpu PRIVATE CUDA::cudart_static)
  # A wrong barrier hangs a GPU.
  set_tests_properties(ptx_tests_gpu PROPERTIES TIMEOUT 120)
endif()
