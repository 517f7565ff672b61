// Writes every Python thread's stack into a stall's report, without the GIL.
#pragma once

#include "sources/python_sampler/python_stacks.h"

#include "json/json_text.h"

namespace gputrail::stalls {

// Writes the member `threads` after a comma, or nothing if this Python's stacks cannot be read.
// Returns whether the stepping thread is in a compiler, which no range says until it is done.
bool write_threads(JsonText& out, PyInterpreterState* interpreter, pid_t stepping_thread);

}  // namespace gputrail::stalls
