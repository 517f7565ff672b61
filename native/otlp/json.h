// Renders the parts of a span that have no column of their own as JSON.
#pragma once

#include <string>
#include <string_view>

#include "otlp/attributes.h"

namespace gputrail::otlp {

// A JSON object or array that is being filled. Strings go in as they are: whoever keeps the text
// repairs invalid UTF-8.
class Json {
 public:
  bool empty() const { return text_.empty(); }
  void clear() { text_.clear(); }

  // Members of an object. The first two leave out an empty or zero value, as protobuf does.
  void add_string(std::string_view key, std::string_view value);
  void add_number(std::string_view key, uint64_t value);
  void add_object(std::string_view key, Json& members);
  [[gnu::noinline]] void add_attribute(const Attribute& attribute);

  // Elements of an array, from an encoded Span.Event or Span.Link.
  void add_event(std::string_view message);
  void add_link(std::string_view message);

  // The finished text. Clear it before adding more.
  std::string_view object() { return finish('{', '}'); }
  std::string_view array() { return finish('[', ']'); }

 private:
  void add_key(std::string_view key);
  std::string_view finish(char open, char close);

  std::string text_;  // each member has a comma before it; the first comma becomes the bracket
};

}  // namespace gputrail::otlp
