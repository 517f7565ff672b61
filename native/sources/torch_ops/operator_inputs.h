// An operator's shapes, types and flops, under the names that PyTorch's own traces give them.
#pragma once

#include "otlp/wire.h"
#include "sources/torch_ops/torch_library.h"

namespace gputrail::profilers {

// Writes span attributes. What cannot be read, or would not fit in a record, is left out.
void describe_inputs(const torch::Library& library, const torch::RecordFunction& call,
                     std::string_view name, otlp::Writer& out);

}  // namespace gputrail::profilers
