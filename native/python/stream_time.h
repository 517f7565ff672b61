// The stream time of a range that was given `device=True` or a stream.
#pragma once

#include "python/arguments.h"

namespace gputrail::python {

struct StreamTime;

// Null if there is no GPU to time it on.
StreamTime* begin_stream_time(const Label& label);

// Takes null too. A token of 0 gives the timing up.
void end_stream_time(StreamTime* time, Token range);

}  // namespace gputrail::python
