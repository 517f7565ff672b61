// What the ranks of one job have in common when a launcher starts each of them separately.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace gputrail {

// As the innermost launcher gives it.
std::optional<uint32_t> launcher_rank();

// A digest of the place at which the ranks meet, a slash, and this process's seat there. It is
// empty outside any launcher. Later jobs may meet at the same place, so it is no run's id:
// sinks/query/views/runs/_run_members.sql begins a new run where a seat is taken again.
std::string rendezvous();

}  // namespace gputrail
