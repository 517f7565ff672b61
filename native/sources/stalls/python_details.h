// What a Python process adds to the reports of its stalls. Call all of these with the GIL.
#pragma once

#include "sources/stalls/flight_record.h"

namespace gputrail::stalls {

// From now on, reports have the Python threads' stacks.
void add_python_details();

// Says which process groups the process is in. An empty list means that it is joining its first,
// and no list that it has left them all. `why_off` is why their Flight Recorder is off, if it is.
void set_process_groups(std::optional<std::vector<ProcessGroup>> groups,
                        std::optional<std::string> why_off);

// Says that the step under way, or the lack of one, is a serving engine's.
void note_engine_step();

}  // namespace gputrail::stalls
