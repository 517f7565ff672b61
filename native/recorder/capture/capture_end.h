#pragma once

#include <atomic>

#include "recorder/ring/clock.h"

namespace gputrail::profilers {

// The agent stops the profilers, and may get the GIL for that long after the time is up.
inline std::atomic<int64_t> capture_end_ns{INT64_MAX};  // on the monotonic clock

inline bool time_is_up() {
  return monotonic_ns() >= capture_end_ns.load(std::memory_order_relaxed);
}

}  // namespace gputrail::profilers
