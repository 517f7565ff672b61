#pragma once

#include <string>
#include <string_view>

namespace gputrail::otlp {

// A demangled kernel's name without its return type, namespaces, template arguments and
// parameters: "void at::native::reduce_kernel<512, float>(int)" gives "reduce_kernel".
std::string_view short_name(std::string_view name);

// The name as valid UTF-8. One that must be cut ends in a hash of the whole, so that two kernels
// stay two nodes.
std::string fit_name(std::string_view name, size_t max_bytes);

}  // namespace gputrail::otlp
