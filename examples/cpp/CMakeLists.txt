# cmake -S examples/cpp -B build/cpp -Dgputrail_ROOT="$(gputrail --prefix)"
cmake_minimum_required(VERSION 3.20)
project(heat LANGUAGES CXX)

find_package(gputrail CONFIG REQUIRED)
add_executable(heat heat.cpp)
target_link_libraries(heat PRIVATE gputrail::gputrail)
