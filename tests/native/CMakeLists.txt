foreach(program ring_stress damaged_input)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE gputrail_traces)
endforeach()
