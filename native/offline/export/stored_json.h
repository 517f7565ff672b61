// Reads the JSON that otlp/json.h wrote into the store's columns.
#pragma once

#include "json/json_value.h"
#include "otlp/text.h"

namespace gputrail::exports {

// The result is valid until the parser's next use. It is null for empty or too deeply nested text.
inline const traces::Json* parse_stored(traces::JsonParser& parser, std::string_view text) try {
  const bool read = !text.empty() && parser.parse(text) == traces::JsonParser::kRead;
  return read ? &parser.value() : nullptr;
} catch (const traces::Refused&) {
  return nullptr;
}

// Returns one 16-digit part of an id in hex, or 0 if it has no such part.
inline uint64_t id_part(std::string_view hex, size_t part) {
  if (hex.size() < 16 * (part + 1)) return 0;
  return otlp::number_from<uint64_t>(hex.substr(16 * part, 16), 16).value_or(0);
}

}  // namespace gputrail::exports
