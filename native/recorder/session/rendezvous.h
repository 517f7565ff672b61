// What the ranks of one job have in common when a launcher starts each of them separately.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace gputrail {

// Returns the rank that the innermost launcher gives this process.
std::optional<uint32_t> launcher_rank();

// Returns a hash of the place at which the ranks meet, a slash, and this process's position in the
// job. It is empty outside any launcher. Later jobs may meet at the same place, so it is no run's
// id: the view `run_members` begins a new run where a position is taken again.
std::string rendezvous();

}  // namespace gputrail
