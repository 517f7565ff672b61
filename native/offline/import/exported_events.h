// Reads the events of a file that `gputrail export perfetto` wrote. Each says what its columns
// were, so nothing is worked out again from times: lanes and windows would change the answers.
#pragma once

#include "offline/import/arguments.h"
#include "offline/import/chrome_file.h"

namespace gputrail::traces {

class ExportedEvents {
 public:
  ExportedEvents(Trace& trace, ChromeFile& file) : trace_(trace), file_(file) {}

  // Returns false if the event cannot be read.
  bool add(const Json& event);

 private:
  bool add_metadata(const Json& event, const Json& args, int64_t pid);
  void put_columns(const Json& args);
  void put_fields(const Json& args);

  Trace& trace_;
  ChromeFile& file_;
  std::unordered_map<int64_t, uint32_t> tracks_;      // by pid
  std::unordered_map<int64_t, std::string> threads_;  // by tid, their attributes
  otlp::Writer fields_;
  Arguments attributes_;
  std::string spare_;
};

}  // namespace gputrail::traces
