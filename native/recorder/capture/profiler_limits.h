// What makes a capture's profilers hold back: the capture's end, and rings that are filling.
#pragma once

#include "recorder/ring/ring.h"

namespace gputrail::profilers {

// The profilers check this themselves, as the agent that stops them may wait long for the GIL.
inline std::atomic<int64_t> capture_end_ns{INT64_MAX};  // on the monotonic clock

inline bool time_is_up() {
  return monotonic_ns() >= capture_end_ns.load(std::memory_order_relaxed);
}

// Whether this share of the rings is free. A profiler leaves that to the program's own events.
inline bool rings_have_room(double share = 0.5) {
  const Layout* const layout = broadcast.layout.load(std::memory_order_acquire);
  if (layout == nullptr) return false;
  const Header& header = *layout->header;
  const auto free_blocks = static_cast<int64_t>(header.offered.load(std::memory_order_relaxed) -
                                                header.claimed.load(std::memory_order_relaxed));
  return free_blocks > header.ready_blocks.load(std::memory_order_relaxed) * share;
}

}  // namespace gputrail::profilers
