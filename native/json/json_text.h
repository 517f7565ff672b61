// JSON text that is being written.
#pragma once

#include <charconv>
#include <cstdio>

#include "otlp/wire.h"

namespace gputrail::exports {

class JsonText {
 public:
  std::string_view view() const { return out_.view(); }
  void clear() { out_.truncate(0); }

  JsonText& raw(std::string_view text) { return out_.raw(text), *this; }

  template <class Integer>
  JsonText& number(Integer value) {
    char digits[24];
    const char* const end = std::to_chars(digits, std::end(digits), value).ptr;
    return raw({digits, static_cast<size_t>(end - digits)});
  }

  // It must be finite.
  JsonText& real(double value) {
    char digits[32];
#ifdef __cpp_lib_to_chars
    char* const end = std::to_chars(digits, std::end(digits), value).ptr;
#else
    char* const end = digits + std::snprintf(digits, sizeof digits, "%.17g", value);
    std::replace(digits, end, ',', '.');  // the locale's decimal mark
#endif
    return raw({digits, static_cast<size_t>(end - digits)});
  }

  JsonText& hex(uint64_t id) {
    char digits[16];
    for (int i = 15; i >= 0; --i, id >>= 4) digits[i] = kDigits[id & 15];
    return raw({digits, sizeof digits});
  }

  JsonText& string(std::string_view text) {
    raw("\"");
    uint8_t escapes = 0;  // with no early exit, so that the loop is vectorised
    for (const char c : text) escapes |= needs_escape(c);
    if (!escapes) return raw(text).raw("\"");
    for (const char c : text) {
      if (!needs_escape(c)) {
        out_.plain(c);
      } else if (c == '"' || c == '\\') {
        raw("\\").raw({&c, 1});
      } else {
        raw("\\u00").raw({&kDigits[c >> 4], 1}).raw({&kDigits[c & 15], 1});
      }
    }
    return raw("\"");
  }

  // The start of an object's next member, not its first.
  JsonText& key(std::string_view name) { return raw(",\"").raw(name).raw("\":"); }

 private:
  static constexpr char kDigits[] = "0123456789abcdef";
  static bool needs_escape(uint8_t c) { return (c < 0x20) | (c == '"') | (c == '\\'); }

  otlp::Writer out_;
};

}  // namespace gputrail::exports
