#pragma once

#include <string>
#include <vector>

#include "json/json_value.h"

namespace gputrail::traces {

// The floating-point operations of one of PyTorch's operators: as its arguments give them, or from
// the shapes of a matrix product or a 2-D convolution. Its profiler counts them so, and leaves them
// out of the file.
std::optional<double> flops_of(std::string_view name, const Json& args);

// The same for an operator that is running.
struct OperatorInputs {
  virtual std::vector<double> shape(size_t input) const = 0;
  virtual std::string text(size_t input) const = 0;  // of a list of numbers, as "[2, 2]"
};
std::optional<double> flops_of(std::string_view name, const OperatorInputs& inputs);

}  // namespace gputrail::traces
