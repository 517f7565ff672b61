// Publishes what dead processes left in their rings. Whoever can take a process's lock may do it.
#pragma once

#include <string>
#include <vector>

#include "recorder/drain/spool.h"

namespace gputrail {

// Returns a line for each process that could not be recovered. Its files stay for another try.
// It also reports the processes that are stopped.
std::vector<std::string> recover_dead_processes(const std::string& spool, SpoolUsage& usage);

}  // namespace gputrail
