cmake_minimum_required(VERSION 3.20)
project(gputrail LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "gputrail runs on Linux only.")
endif()

foreach(folder schemas producers pipeline sinks)
  if(NOT IS_DIRECTORY "${PROJECT_SOURCE_DIR}/src/gputrail/${folder}")
    message(FATAL_ERROR
      "src/gputrail/${folder} must be a symbolic link to ../../${folder}, but this checkout has a "
      "plain file there. Clone again with `git clone -c core.symlinks=true`.")
  endif()
endforeach()

option(GPUTRAIL_WERROR "Make warnings errors" OFF)
set(GPUTRAIL_SANITIZE "" CACHE STRING "Build the native tests with these sanitizers, not the module")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-Wall -Wextra $<$<BOOL:${GPUTRAIL_WERROR}>:-Werror>)

if(GPUTRAIL_SANITIZE)
  add_compile_options(-O1 -g -fsanitize=${GPUTRAIL_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${GPUTRAIL_SANITIZE})
else()
  # The hot path crosses files, and is only as short as it reads if the linker inlines it.
  include(CheckIPOSupported)
  check_ipo_supported(RESULT CMAKE_INTERPROCEDURAL_OPTIMIZATION)
endif()

find_package(Threads REQUIRED)
file(GLOB core_sources CONFIGURE_DEPENDS native/otlp/*.cpp native/recorder/*.cpp)
add_library(gputrail_core OBJECT ${core_sources})
target_include_directories(gputrail_core PUBLIC native)
target_link_libraries(gputrail_core PUBLIC Threads::Threads)

if(GPUTRAIL_SANITIZE)
  add_subdirectory(tests/native)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  file(GLOB binding_sources CONFIGURE_DEPENDS native/python/*.cpp)
  Python_add_library(_native MODULE WITH_SOABI ${binding_sources})
  target_link_libraries(_native PRIVATE gputrail_core)
  install(TARGETS _native DESTINATION gputrail)
endif()
