// NVIDIA's libraries are found at run time, so that one build serves any CUDA, or none.
#pragma once

#include <dlfcn.h>

#include <string>
#include <string_view>

namespace gputrail::cuda {

// Returns the path of a loaded library whose file name starts with `prefix`, or "". It does no I/O.
std::string loaded_path(std::string_view prefix);

template <class Function>
bool bind(void* library, const char* symbol, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, symbol));
  return function != nullptr;
}

}  // namespace gputrail::cuda
