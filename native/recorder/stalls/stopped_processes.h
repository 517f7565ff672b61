// A process that is stopped cannot report, so others who use the spool do that for it.
//
// A process whose stalls are watched keeps the file `watched` in its folder. Whoever finds it
// stopped makes `paused` beside that, which the process deletes each second that it runs. Whoever
// finds both it and an old `paused` renames that to `stopped`, and publishes the one report. The
// process then deletes `stopped` when it runs again, and so knows to report that it has resumed.
#pragma once

#include <optional>
#include <string>

namespace gputrail {

// The watched process's side. `folder` is its own, and `resource` its encoded labels.
void ask_to_be_watched(const std::string& folder, std::string_view resource);
void stop_being_watched(const std::string& folder);
// Returns the start of the report that said so, if there was one.
std::optional<int64_t> take_note_of_being_stopped(const std::string& folder);

// The others' side. It sees only the processes that are in its own /proc.
void report_stopped_processes(const std::string& spool);

}  // namespace gputrail
