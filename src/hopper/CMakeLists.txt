attentile_hopper_sources(sources cu)
add_library(attentile_hopper OBJECT ${sources} ${PROJECT_SOURCE_DIR}/src/ptx/driver.cpp)
target_link_libraries(attentile_hopper PUBLIC attentile_core CUDA::cudart_static)

# A spill, a stack frame or a serialised wgmma costs too much speed to let through.
target_compile_options(attentile_hopper PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,-Werror>")
set_property(TARGET attentile_hopper PROPERTY CUDA_COMPILER_LAUNCHER
  sh ${PROJECT_SOURCE_DIR}/cmake/refuse_serialised_wgmma.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})

target_link_libraries(attentile PRIVATE attentile_hopper)
target_compile_definitions(attentile PRIVATE ATTENTILE_WITH_HOPPER)
