// JSON text that is being written.
#pragma once

#include <charconv>

#include "otlp/wire.h"

namespace gputrail {

class JsonText {
 public:
  std::string_view view() const { return out_.view(); }
  void clear() { out_.truncate(0); }
  void set_first(char c) { out_.data()[0] = c; }

  JsonText& raw(std::string_view text) {
    out_.raw(text);
    return *this;
  }

  // A double must be finite.
  template <class Number>
  JsonText& number(Number value) {
    char digits[32];
    const char* const end = std::to_chars(digits, std::end(digits), value).ptr;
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

  // Begins a member of an object, other than its first.
  JsonText& key(std::string_view name) { return raw(",\"").raw(name).raw("\":"); }

 private:
  static constexpr char kDigits[] = "0123456789abcdef";
  static bool needs_escape(uint8_t c) { return (c < 0x20) | (c == '"') | (c == '\\'); }

  otlp::Writer out_;
};

}  // namespace gputrail
