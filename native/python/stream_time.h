// Times a range on its stream, if it was given `device=True` or a stream, or during a capture.
#pragma once

#include "python/arguments.h"

namespace gputrail::python {

struct StreamTime;

// Whether a range that names no stream is timed on the current one.
inline bool times_every_range = false;

// Null if there is no GPU to time it on.
StreamTime* begin_stream_time(const Label& label);

// `time` may be null. A token of 0 gives the timing up.
void end_stream_time(StreamTime* time, Token range);

}  // namespace gputrail::python
