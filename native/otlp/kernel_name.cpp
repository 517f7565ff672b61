#include "otlp/kernel_name.h"

#include "otlp/text.h"

namespace gputrail::otlp {

// It is the last word outside all brackets that comes before the parameters. Angle brackets count
// only outside the round ones, where a template argument may hold a comparison.
std::string_view short_name(std::string_view name) {
  constexpr std::string_view kAnonymous = "(anonymous namespace)";
  size_t start = 0, end = 0;
  int angle = 0, round = 0;
  for (size_t at = 0; at < name.size(); ++at) {
    const char c = name[at];
    const bool outside = angle == 0 && round == 0;
    if (outside && name.substr(at, kAnonymous.size()) == kAnonymous) {
      at += kAnonymous.size() - 1;
    } else if (c == '(' || c == '[' || c == '{') {
      if (outside && c == '(' && end != 0 && name[at - 1] != ' ') break;
      ++round;
    } else if (c == ')' || c == ']' || c == '}') {
      round -= round > 0;
    } else if (round == 0 && (c == '<' || c == '>')) {
      angle += c == '<' ? 1 : -(angle > 0);
    } else if (outside && c != ' ' && c != ':') {
      if (at != end) start = at;
      end = at + 1;
    }
  }
  return end != 0 ? name.substr(start, end - start) : name;
}

std::string fit_name(std::string_view name, size_t max_bytes) {
  std::string valid = repair_utf8(name);
  if (valid.size() <= max_bytes) return valid;
  return std::string(clip(valid, max_bytes - 20)) + "...#" + hex(stable_hash(valid));
}

}  // namespace gputrail::otlp
