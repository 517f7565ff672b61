#pragma once

#include "traces/json_value.h"

namespace gputrail::traces {

// The floating-point operations of one of PyTorch's operators: as its arguments give them, or from
// the shapes of a matrix product or a 2-D convolution. Its profiler counts them so, and leaves them
// out of the file.
std::optional<double> flops_of(std::string_view name, const Json& args);

}  // namespace gputrail::traces
