// Renders the parts of a span that have no column of their own as JSON.
#pragma once

#include "json/json_text.h"
#include "otlp/attributes.h"

namespace gputrail::otlp {

// A JSON object or array that is being filled. Strings go in as they are: whoever keeps the text
// repairs invalid UTF-8.
class Json {
 public:
  bool empty() const { return text_.view().empty(); }
  void clear() { text_.clear(); }

  // These add members to an object. The first two leave out an empty or zero value, as protobuf
  // does.
  void add_string(std::string_view key, std::string_view value);
  void add_number(std::string_view key, uint64_t value);
  void add_object(std::string_view key, Json& members);
  [[gnu::noinline]] void add_attribute(const Attribute& attribute);

  // These add elements to an array, from an encoded Span.Event or Span.Link.
  void add_event(std::string_view message);
  void add_link(std::string_view message);

  // These return the finished text. Call clear() before adding more.
  std::string_view object() { return finish('{', '}'); }
  std::string_view array() { return finish('[', ']'); }

 private:
  JsonText& add_key(std::string_view key) { return text_.raw(",").string(key).raw(":"); }
  std::string_view finish(char open, char close);

  JsonText text_;  // each member has a comma before it; the first comma becomes the bracket
};

}  // namespace gputrail::otlp
