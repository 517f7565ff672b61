// Records bring parts of their spans already encoded, and the drain copies those unread. Out of a
// damaged ring file, one such part would have the whole batch rejected.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace gputrail {

bool is_valid_resource(std::string_view resource);

// Returns an encoder's message without the spans that the decoder rejects; nothing if it has none.
std::optional<std::string> without_damaged_spans(std::string_view message);

}  // namespace gputrail
