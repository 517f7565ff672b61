// The process's one recorder: switching it on and off. Events go through ring.h.
// Nothing here throws, and any thread may call it.
#pragma once

#include <optional>
#include <string>

#include "recorder/ring.h"
#include "recorder/session.h"

namespace gputrail {

// Does nothing if recording is on. If it cannot start, it warns once and returns false.
bool start(const Options& options);

// Waits until the events so far are in the spool. Later ones get `next_resource`, if there is one.
bool flush(double timeout_s, std::optional<std::string> next_resource = std::nullopt);

// Ranges that are still open become unfinished spans. Past the timeout, the rest is left to the
// background threads or to recovery.
void stop(double timeout_s);

// Moves the process-wide step to `number`, or on by one, and returns it. The first step is 1.
int64_t step(std::optional<int64_t> number = std::nullopt);

}  // namespace gputrail
