// Small operations on text: UTF-8 and hex as OTLP and Arrow need them, prefixes and numbers.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace gputrail::otlp {

// Returns the longest prefix of at most `max_bytes` that does not split a character.
inline std::string_view clip(std::string_view text, size_t max_bytes) {
  if (text.size() <= max_bytes) return text;
  while (max_bytes > 0 && (text[max_bytes] & 0xc0) == 0x80) --max_bytes;
  return text.substr(0, max_bytes);
}

// Returns nothing unless the whole text is one number.
template <class Number, class... Base>
std::optional<Number> number_from(std::string_view text, Base... base) {
  Number number;
  const char* const end = text.data() + text.size();
  const auto [after, error] = std::from_chars(text.data(), end, number, base...);
  return error == std::errc() && after == end ? std::optional(number) : std::nullopt;
}

// Returns the size of `names` if `name` is not among them.
template <size_t Size>
size_t index_of(const std::string_view (&names)[Size], std::string_view name) {
  return std::find(names, names + Size, name) - names;
}

template <size_t Size>
bool is_among(const std::string_view (&names)[Size], std::string_view name) {
  return index_of(names, name) != Size;
}

inline bool starts_with(std::string_view text, std::string_view prefix) {
  return text.substr(0, prefix.size()) == prefix;
}

// FNV-1a, which unlike std::hash is the same in every build.
uint64_t stable_hash(std::string_view text);

bool is_utf8(std::string_view text);

// Returns the text with U+FFFD for each byte that is not part of a valid character.
std::string repair_utf8(std::string_view text);

// A surrogate, or a number that is no character, gives U+FFFD.
void append_utf8(std::string& text, uint32_t code_point);

std::string hex(std::string_view bytes);
std::string hex(uint64_t number);

}  // namespace gputrail::otlp
