# For find_package(gputrail), with gputrail_ROOT set to what `gputrail --prefix` prints.

if(NOT TARGET gputrail::gputrail)
  get_filename_component(_gputrail_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(gputrail::gputrail SHARED IMPORTED)
  set_target_properties(gputrail::gputrail PROPERTIES
    IMPORTED_LOCATION "${_gputrail_prefix}/lib/libgputrail.so"
    IMPORTED_SONAME libgputrail.so
    INTERFACE_INCLUDE_DIRECTORIES "${_gputrail_prefix}/include")
  unset(_gputrail_prefix)
endif()
