// Reads the JSON that otlp/json.h wrote into the store's columns.
#pragma once

#include <charconv>

#include "json/json_value.h"

namespace gputrail::exports {

// Valid until the parser's next use. Null if the text is empty, or is nested past its limit.
inline const traces::Json* parse_stored(traces::JsonParser& parser, std::string_view text) try {
  const bool read = !text.empty() && parser.parse(text) == traces::JsonParser::kRead;
  return read ? &parser.value() : nullptr;
} catch (const traces::Refused&) {
  return nullptr;
}

template <class Number, class... Base>
std::optional<Number> number_from(std::string_view text, Base... base) {
  Number number;
  const auto [end, error] =
      std::from_chars(text.data(), text.data() + text.size(), number, base...);
  const bool whole = error == std::errc() && end == text.data() + text.size();
  return whole ? std::optional(number) : std::nullopt;
}

// One of the 16-digit parts of an id in hex; 0 if it has none.
inline uint64_t id_part(std::string_view hex, size_t part) {
  if (hex.size() < 16 * (part + 1)) return 0;
  return number_from<uint64_t>(hex.substr(16 * part, 16), 16).value_or(0);
}

}  // namespace gputrail::exports
