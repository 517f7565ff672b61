// Switches the process's one recorder on and off. Events go through ring.h. Nothing here throws,
// and any thread may call it.
#pragma once

#include <optional>
#include <string>

#include "recorder/capture/triggers.h"
#include "recorder/ring/ring.h"
#include "recorder/session/labels.h"

namespace gputrail {

struct StartOptions {
  std::string spool;                // empty: as the environment says
  std::string program;              // the service's name, if nothing else gives one
  Labels labels;                    // these override the environment's
  bool waits_for_an_event = false;  // until its first, the process takes no room and is not stored
};

// If it cannot start, it warns once and returns false. If recording is on, this only changes the
// labels that are given, for later events, and waits up to `timeout_s` for the earlier ones.
bool start(const StartOptions& options, double timeout_s);

// A forked child of a recording process records once it has called this, which starts threads and
// is no work for a fork handler. It then waits for an event. Returns whether recording is on.
bool resume_in_child();
extern std::atomic<void (*)()> before_resuming;  // for sources that do not survive a fork
inline bool recording_or_resumed() { return __builtin_expect(recording(), 1) || resume_in_child(); }

// Gives the rings their storage before the first event, for a process that is about to record.
void wake();

// Returns the id of this session, or "" while not recording.
std::string process_id();

// Says that a source of events is active, or why it is not. It may come before start().
void set_source(std::string_view name, std::optional<std::string_view> why_off = std::nullopt);
Sources sources();

// Gives the process a label that a source has found out. It too may come before start().
void set_label(std::string_view key, std::string_view text);

// The same for its rank, which then overrides the environment's, but not one that start() is given.
void set_rank(int64_t rank);

// Replaces the rule for that name, here and in forked children. It may come before start(). False
// if there are too many.
bool set_slow_rule(SlowRule rule);

// Call this before stop(), so that a timed capture's profilers can still record what they have.
void end_captures(double timeout_s);
void abandon_captures();  // the same, but leaves the profilers as they are

// Waits until the events so far are in the spool.
bool flush(double timeout_s);

// Takes no more events, and gives the process these last labels. A stop() must follow.
void finish_with(const Labels& labels);

// Ranges that are still open become unfinished spans. Past the timeout, the rest is left to the
// background threads or to recovery.
void stop(double timeout_s);

// Moves the process-wide step to `number`, or on by one, and returns it. The first step is 1.
int64_t step(std::optional<int64_t> number = std::nullopt);

}  // namespace gputrail
