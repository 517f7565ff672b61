// The resource attributes that identify a process, which each of its batches carries.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gputrail {

// Attributes in the order in which they were first set.
class Labels {
 public:
  // `value` is an encoded AnyValue. An empty one hides the label.
  void set(std::string_view key, std::string_view value);
  void set_text(std::string_view key, std::string_view text);
  void set_number(std::string_view key, int64_t number);
  bool update(const Labels& newer);  // returns whether anything changed

  // Encodes them as a Resource. Those that come after its size limit are left out.
  std::string encode() const;

 private:
  std::vector<std::pair<std::string, std::string>> entries_;
};

// Each source of events, with the reason why it is off, or none if it is active.
using Sources = std::map<std::string, std::optional<std::string>, std::less<>>;

// Reads the environment and the host. `program` names the service if nothing else does.
Labels default_labels(std::string_view process, std::string_view program);

std::string encode_resource(std::string_view process, const Sources& sources, const Labels& labels);

}  // namespace gputrail
