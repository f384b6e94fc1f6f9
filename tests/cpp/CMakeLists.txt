find_package(Threads REQUIRED)

attentile_add_test(core_test band_test.cpp convert_test.cpp core_test.cpp dropout_test.cpp
  quantisation_test.cpp)
target_link_libraries(core_test PRIVATE attentile_core)

attentile_add_test(api_test c99_caller.c api_test.cpp fp8_validation_test.cpp validation_test.cpp)
set_target_properties(api_test PROPERTIES C_STANDARD 99 C_STANDARD_REQUIRED ON C_EXTENSIONS OFF)
set_source_files_properties(c99_caller.c PROPERTIES COMPILE_OPTIONS -pedantic-errors)

attentile_add_test(backend_test SHARDS 7
  backend_test.cpp backward_test.cpp compress_test.cpp cpu_test.cpp custom_mask_test.cpp
  elementwise_test.cpp fp8_attention_test.cpp fp8_types_test.cpp indexer_loss_test.cpp
  indexer_test.cpp nsa_test.cpp preparation_test.cpp random_mix.cpp reference.cpp serving_call.cpp
  serving_test.cpp sparse_backward_test.cpp sparse_test.cpp two_segment_test.cpp
  v4_attention_test.cpp)

# These tests take far longer to compile than to run.
foreach(test api_test backend_test core_test)
  target_compile_options(${test} PRIVATE -Og)
  target_precompile_headers(${test} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:<gtest/gtest.h$<ANGLE-R>>)
endforeach()

foreach(test api_test backend_test)
  target_include_directories(${test} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(${test} PRIVATE attentile::attentile Threads::Threads)
endforeach()

# The examples see only the public headers, and prove that C++17 is enough for them.
function(attentile_add_example name)
  set(target example_${name})
  add_executable(${target} ${PROJECT_SOURCE_DIR}/examples/${name}.cpp)
  set_target_properties(${target} PROPERTIES CXX_STANDARD 17)
  target_link_libraries(${target} PRIVATE attentile::attentile Threads::Threads ${ARGN})
  add_test(NAME ${target} COMMAND ${target})
  set_tests_properties(${target} PROPERTIES SKIP_RETURN_CODE 77 ENVIRONMENT ATTENTILE_BACKEND=)
endfunction()

attentile_add_example(attention)
attentile_add_example(paged_decode)
if(ATTENTILE_GPU)
  attentile_add_example(attention_cuda CUDA::cudart_static)
endif()

# A sanitized library would need its runtime in the outside programs too.
if(NOT ATTENTILE_SANITIZE)
  add_test(NAME installed_package COMMAND sh ${PROJECT_SOURCE_DIR}/tests/install/check.sh
    ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR} ${CMAKE_GENERATOR})
endif()
