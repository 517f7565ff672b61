// UTF-8 and hex, as OTLP and Arrow need them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace gputrail::otlp {

// The longest prefix of at most `max_bytes` that does not split a character.
inline std::string_view clip(std::string_view text, size_t max_bytes) {
  if (text.size() <= max_bytes) return text;
  while (max_bytes > 0 && (text[max_bytes] & 0xc0) == 0x80) --max_bytes;
  return text.substr(0, max_bytes);
}

bool is_utf8(std::string_view text);

// The text with U+FFFD for each byte that is not part of a valid character.
std::string repair_utf8(std::string_view text);

// A surrogate, or a number that is no character, gives U+FFFD.
void append_utf8(std::string& text, uint32_t code_point);

std::string hex(std::string_view bytes);
std::string hex(uint64_t number);

}  // namespace gputrail::otlp
