// Tells by its name whether a range is a wait for other ranks. For raw spans, `_names_a_wait` in
// sinks/query/views/steps/_raw_steps.sql has the same rule.
#pragma once

#include <string_view>

namespace gputrail {

// True of `rank_wait`, of a name that begins or ends with a collective's, as `grads-all-reduce`
// does, and of a send or receive that says no more than its direction, as `recv_forward`. A name
// with a colon is an operator's or a backend's, whose call may only start the work.
bool names_a_wait(std::string_view name);

}  // namespace gputrail
