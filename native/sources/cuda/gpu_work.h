// Writes what ran on the GPU into the calling thread's ring.
#pragma once

#include "otlp/attributes.h"
#include "otlp/vocabulary.h"
#include "recorder/ring/layout.h"

namespace gputrail::cuda {

struct GpuWork {
  otlp::Kind kind;
  std::string_view name;
  int64_t start_ns, duration_ns;  // on the wall clock
  int32_t device;
  uint64_t id;  // under which the drain thread knows its launch or its range; 0 for none
};

// For a background thread. Work comes in bursts, so it waits for the drain thread rather than
// crowd the program's own events out of the rings.
class WorkWriter {
 public:
  // These add to the next write().
  void number(std::string_view key, int64_t value);
  void text(std::string_view key, std::string_view value);

  void write(const GpuWork& work);

 private:
  void wait_for_room();

  otlp::Writer attributes_;
  size_t bytes_since_check_ = 0;
  bool may_wait_ = true;
};

}  // namespace gputrail::cuda
