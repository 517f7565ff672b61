// One JSON value in memory, read as trace writers really write it.
//
// A library would refuse the strings that PyTorch's profiler leaves unescaped, and would round its
// times to doubles.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace gputrail::traces {

// The file cannot be used; the text says why.
struct Refused : std::runtime_error {
  using std::runtime_error::runtime_error;
};

constexpr int kMaxNesting = 64;
[[noreturn]] void refuse_nesting();

// The values inside an object or an array follow it directly.
struct Json {
  enum Type : uint8_t { kNull, kBool, kNumber, kString, kArray, kObject };

  struct Iterator {
    const Json& operator*() const { return *at; }
    void operator++() { at += at->extent; }
    bool operator!=(const Iterator& other) const { return at != other.at; }
    const Json* at;
  };
  Iterator begin() const { return {this + 1}; }
  Iterator end() const { return {this + extent}; }

  const Json* find(std::string_view wanted) const;  // null if it has no such member

  // Returns a string's or a number's text, which is valid as long as the input and `storage` are.
  std::string_view text(std::string& storage) const;

  // Returns a number, or a string that holds one, times 10^shift. Only the result is rounded.
  std::optional<int64_t> whole(int shift = 0) const;

  std::string_view key;  // as it is written
  std::string_view raw;  // of a string, without its quotes
  uint32_t extent = 1;   // the count of values inside it, plus one
  Type type = kNull;
  bool has_escapes = false;
};

std::string unescape(std::string_view raw);

class JsonParser {
 public:
  enum Outcome { kRead, kNeedsMore, kBroken };

  // Reads the value at the start of `input`. If that is not JSON, it tries again, assuming that its
  // strings were written with no escapes. Throws Refused past the limit on nesting.
  Outcome parse(std::string_view input);

  const Json& value() const { return values_.front(); }
  size_t bytes_read() const { return at_ - begin_; }

 private:
  bool read_value(std::string_view key, Json::Type inside, int depth);
  bool read_members(Json::Type type, int depth);
  bool read_string(Json& out);
  bool read_unescaped_string(Json& out, Json::Type inside, int depth);
  bool read_word(Json& out);
  bool skip_space();

  std::vector<Json> values_;
  const char *begin_ = nullptr, *at_ = nullptr, *end_ = nullptr;
  bool lenient_ = false;
};

// Whether `rest` goes on as a file's outermost object does after one of its members.
bool follows_a_member(std::string_view rest);

inline bool is_space(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }

}  // namespace gputrail::traces
