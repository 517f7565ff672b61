#pragma once

#include <string>
#include <vector>

#include "json/json_value.h"

namespace gputrail::traces {

// Returns the floating-point operations of one of PyTorch's operators: as its arguments give them,
// or from the shapes of a matrix product or a 2-D convolution. PyTorch's profiler counts them in
// this way, but leaves them out of the file.
std::optional<double> flops_of(std::string_view name, const Json& args);

// The inputs of an operator that is running, for the same count.
struct OperatorInputs {
  virtual std::vector<double> shape(size_t input) const = 0;
  virtual std::string text(size_t input) const = 0;  // of a list of numbers, as "[2, 2]"
};
std::optional<double> flops_of(std::string_view name, const OperatorInputs& inputs);

}  // namespace gputrail::traces
