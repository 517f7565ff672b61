// Samples the stacks of all Python threads, on a thread of its own that never takes the GIL.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>

#include "sources/python_sampler/python_stacks.h"

namespace gputrail::profilers {

using ThreadNames = std::unordered_map<pid_t, std::string>;

// It leaves the calling thread out. These two return what was not collected, and why.
std::optional<std::string> start_sampler(PyInterpreterState* interpreter, std::string capture);
std::optional<std::string> stop_sampler();

// A sample waits half a second for its thread's name, and else has the system's.
void name_sampled_threads(ThreadNames names);

}  // namespace gputrail::profilers
