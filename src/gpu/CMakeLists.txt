# The GPU back ends, as three sets of objects: those that they share, and each one's own.
function(add_gpu_objects name architectures)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PUBLIC attentile_core CUDA::cudart_static)
  list(TRANSFORM architectures APPEND -real)
  set_property(TARGET ${name} PROPERTY CUDA_ARCHITECTURES ${architectures})
  target_link_libraries(attentile PRIVATE ${name})
endfunction()

attentile_common_sources(sources cu)
add_gpu_objects(attentile_gpu "${architectures}" ${sources} ${PROJECT_SOURCE_DIR}/src/ptx/driver.cpp)
list(JOIN architectures , built)
set_property(SOURCE device.cpp APPEND PROPERTY COMPILE_DEFINITIONS ATTENTILE_ARCHITECTURES=${built})
list(JOIN architectures " " names)
target_compile_definitions(attentile PRIVATE ATTENTILE_WITH_GPU ATTENTILE_ARCHITECTURE_NAMES="${names}")

attentile_backend_sources(sources portable cu)
add_gpu_objects(attentile_portable "${architectures}" ${sources})

if(90 IN_LIST architectures)
  attentile_backend_sources(sources hopper cu)
  # Without -real, a generic pass would reject wgmma.
  add_gpu_objects(attentile_hopper 90a ${sources})
  # A spill, a stack frame or a serialised wgmma costs too much speed to let through.
  if(NOT ATTENTILE_RACECHECK)
    target_compile_options(attentile_hopper PRIVATE
      "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,-Werror>")
    set_property(TARGET attentile_hopper PROPERTY CUDA_COMPILER_LAUNCHER
      sh ${PROJECT_SOURCE_DIR}/cmake/refuse_serialised_wgmma.sh ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
  set_property(SOURCE device.cpp APPEND PROPERTY COMPILE_DEFINITIONS ATTENTILE_WITH_HOPPER)
  target_compile_definitions(attentile PRIVATE ATTENTILE_WITH_HOPPER)
endif()
