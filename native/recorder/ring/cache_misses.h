// The calling thread's count of last-level cache misses in user code, from a perf event.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace gputrail {

// Tries the counter. Gives the cause and the fix if the kernel refuses it.
std::optional<std::string> why_no_cache_misses();

// Returns nothing if the counter cannot be had, or was taken away for a while.
std::optional<int64_t> read_cache_misses();

// A forked child must call this, as its inherited counter counts a thread of its parent.
void forget_cache_miss_counter();

}  // namespace gputrail
