# A project of its own, which knows attentile only as an installed package. LANGUAGE is C or CXX.
cmake_minimum_required(VERSION 3.25)
project(outside LANGUAGES ${LANGUAGE})
find_package(attentile 0.1 REQUIRED)

if(LANGUAGE STREQUAL "C")
  add_executable(program main.c ../cpp/c99_caller.c)
else()
  find_package(Threads REQUIRED)
  add_executable(program ../../examples/attention.cpp)
  target_compile_features(program PRIVATE cxx_std_17)
  target_link_libraries(program PRIVATE Threads::Threads)
endif()
target_link_libraries(program PRIVATE attentile::attentile)
