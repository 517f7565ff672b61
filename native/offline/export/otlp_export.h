// Writes stored spans as OTLP again: the reverse of otlp/decoder.h.
#pragma once

#include <functional>

#include "offline/export/rows.h"

namespace gputrail::exports {

// Gives `take` requests of about a megabyte each, as protobuf or as lines of JSON.
void write_otlp(const Rows& rows, bool as_json, const std::function<void(std::string_view)>& take);

}  // namespace gputrail::exports
