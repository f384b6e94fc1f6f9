# The emulator. Whatever links it finds this folder's ptx/ before src/ptx/.
add_library(attentile_emulator STATIC
  runtime/async_copy.cpp
  runtime/cluster.cpp
  runtime/collective.cpp
  runtime/deadlock.cpp
  runtime/driver.cpp
  runtime/fault.cpp
  runtime/fiber.cpp
  runtime/machine.cpp
  runtime/matrix.cpp
  runtime/mbarrier.cpp
  runtime/operand.cpp
  runtime/product.cpp
  runtime/product8.cpp
  runtime/shared_memory.cpp
  runtime/tensor_core.cpp
  runtime/thread.cpp
  runtime/tma.cpp)
target_include_directories(attentile_emulator PUBLIC
  ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(attentile_emulator PUBLIC ATTENTILE_EMULATED)
# GCC notes an ABI change of 2011 at every kernel that takes a tensor map by value.
target_compile_options(attentile_emulator PUBLIC -fno-strict-aliasing -Wno-psabi)

attentile_common_sources(common cpp)
attentile_backend_sources(hopper hopper cpp)
attentile_backend_sources(portable portable cpp)
set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/gpu/device.cpp PROPERTY COMPILE_DEFINITIONS
  ATTENTILE_WITH_HOPPER ATTENTILE_ARCHITECTURES=80,90,100,120)
add_library(attentile_emulated SHARED backend.cpp ${common} ${hopper} ${portable})
target_include_directories(attentile_emulated PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_compile_options(attentile_emulated PRIVATE $<$<CONFIG:Release>:-O2>)
target_link_libraries(attentile_emulated PRIVATE attentile_emulator attentile_core)
target_link_options(attentile_emulated PRIVATE LINKER:--no-undefined
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_libraries(attentile PRIVATE attentile_emulated)
target_compile_definitions(attentile PRIVATE ATTENTILE_WITH_EMULATOR)

if(ATTENTILE_TESTS)
  attentile_add_test(emulator_tests
    checks/async_test.cpp checks/barrier_test.cpp checks/launch_test.cpp)
  target_link_libraries(emulator_tests PRIVATE attentile_emulator)
  # These tests take far longer to compile than to run.
  target_compile_options(emulator_tests PRIVATE -O0)
  add_subdirectory(../ptx ${PROJECT_BINARY_DIR}/tests/ptx)
endif()
