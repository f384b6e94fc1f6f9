find_package(GTest QUIET)
if(NOT GTest_FOUND)
  message(STATUS "Fetching GoogleTest. To work offline, install it: apt install libgtest-dev")
  include(FetchContent)
  set(BUILD_GMOCK OFF CACHE BOOL "")
  set(INSTALL_GTEST OFF CACHE BOOL "")
  FetchContent_Declare(googletest
    URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
    URL_HASH SHA256=7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926
    SYSTEM)
  FetchContent_MakeAvailable(googletest)
endif()

# One executable, and one CTest test, from the given sources.
function(attentile_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()
