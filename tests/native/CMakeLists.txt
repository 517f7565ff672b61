# The sanitizers' builds include this. By itself, with gputrail_DIR set to an installed package, it
# builds only the unit tests, which is quick.
cmake_minimum_required(VERSION 3.20)
project(gputrail_tests LANGUAGES CXX)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)

find_package(GTest REQUIRED)
file(GLOB unit_sources CONFIGURE_DEPENDS recorder/*_test.cpp)
add_executable(unit_tests ${unit_sources})
set_target_properties(unit_tests PROPERTIES CXX_STANDARD 17 UNITY_BUILD ON)
target_include_directories(unit_tests PRIVATE ${root}/native)

if(NOT TARGET gputrail)
  find_package(gputrail CONFIG REQUIRED)
  target_link_libraries(unit_tests PRIVATE gputrail::gputrail GTest::gtest_main)
  return()
endif()
target_link_libraries(unit_tests PRIVATE gputrail GTest::gtest_main)

foreach(program ring_stress damaged_input)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE gputrail_traces)
endforeach()
file(GLOB export_sources CONFIGURE_DEPENDS ${root}/native/offline/export/*.cpp)
target_sources(damaged_input PRIVATE ${export_sources})

set(fuzz ${root}/tests/harness/fuzz)
add_library(replay OBJECT ${fuzz}/replay.cpp ${fuzz}/checks.cpp)
target_link_libraries(replay PUBLIC gputrail)
foreach(target decoder recovery)
  add_executable(replay_${target} ${fuzz}/${target}.cpp)
  target_link_libraries(replay_${target} PRIVATE replay)
endforeach()
