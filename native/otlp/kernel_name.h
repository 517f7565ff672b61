#pragma once

#include <string>
#include <string_view>

namespace gputrail::otlp {

// Returns a demangled kernel's name without its return type, namespaces, template arguments and
// parameters: "void at::native::reduce_kernel<512, float>(int)" gives "reduce_kernel".
std::string_view short_name(std::string_view name);

// Returns the name as valid UTF-8. If it must be cut it ends in a hash of the whole, so that two
// kernels stay two nodes.
std::string fit_name(std::string_view name, size_t max_bytes);

}  // namespace gputrail::otlp
