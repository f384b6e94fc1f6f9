find_package(GTest)
if(NOT GTest_FOUND)
  message(FATAL_ERROR "The C++ tests need GoogleTest. On Debian or Ubuntu: apt install libgtest-dev")
endif()

# One executable, and one CTest test, from the given sources.
function(attentile_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name})
endfunction()
