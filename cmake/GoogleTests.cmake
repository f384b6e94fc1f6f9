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

# One executable from the given sources. CTest runs it as one test, or with SHARDS N as N tests that
# share its cases and can run side by side.
function(attentile_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" SHARDS "")
  add_executable(${name} ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name} PRIVATE GTest::gtest_main)
  if(NOT arg_SHARDS)
    add_test(NAME ${name} COMMAND ${name})
    return()
  endif()
  math(EXPR last "${arg_SHARDS} - 1")
  foreach(shard RANGE ${last})
    add_test(NAME ${name}_${shard} COMMAND ${name})
    set_tests_properties(${name}_${shard} PROPERTIES
      ENVIRONMENT "GTEST_TOTAL_SHARDS=${arg_SHARDS};GTEST_SHARD_INDEX=${shard}")
  endforeach()
endfunction()
