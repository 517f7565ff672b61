#pragma once

#include <string_view>

namespace gputrail::otlp {

// A demangled kernel's name without its return type, namespaces, template arguments and
// parameters: "void at::native::reduce_kernel<512, float>(int)" gives "reduce_kernel".
std::string_view short_name(std::string_view name);

}  // namespace gputrail::otlp
