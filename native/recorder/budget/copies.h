// Raw copies of executions that summaries stand for, which a process writes while the spool is
// under pressure. They are not numbered and hold no events, so anyone may delete them.
#pragma once

#include <deque>

#include "otlp/encoder.h"
#include "recorder/drain/spool.h"

namespace gputrail {

class Copies {
 public:
  Copies(const SpoolFolder& folder, SpoolUsage& usage) : folder_(folder), usage_(usage) {}

  otlp::Encoder& encoder() { return encoder_; }
  bool empty() const { return encoder_.size() == 0 && staged_.empty(); }

  // Writes what the encoder has under a temporary name, or drops it if the disk does not take it.
  void stage(std::string_view resource);

  // Call this only after a checkpoint covers them, or recovery would store them raw as well.
  void publish();

 private:
  struct Batch {
    std::string path;
    int64_t bytes;
  };
  static constexpr size_t kMaxRemembered = 4096;

  void delete_oldest_past_limit();

  const SpoolFolder& folder_;
  SpoolUsage& usage_;
  otlp::Encoder encoder_;
  std::deque<Batch> staged_, published_;
  int64_t last_name_ns_ = 0;
};

}  // namespace gputrail
