// A range's time on a CUDA stream, from a pair of events. It needs no CUPTI, and never waits.
#pragma once

#include "recorder/ring/layout.h"

namespace gputrail::cuda {

struct StreamTiming;

// Whether the calling thread has a current context, as it has once it has used a GPU.
bool thread_uses_cuda() noexcept;

// `stream` is a CUstream or a cudaStream_t. `device` says whose, if it is a default stream; with
// kNoDevice that is the current context's. Null if the range will have no stream time.
StreamTiming* begin_stream_time(void* stream, int device) noexcept;

// Comes just before the end of the range, on any thread. A token of 0 gives the timing up.
void end_stream_time(StreamTiming* timing, Token range, NameId name) noexcept;

// Records the timings whose events have both happened. With `give_up`, the rest are counted as
// lost. Only the monitor calls this.
void collect_stream_times(bool give_up);

}  // namespace gputrail::cuda
