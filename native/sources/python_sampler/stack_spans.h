// A sampled stack as a span. sinks/query/views/captures/stack_samples.sql reads its attributes.
#pragma once

#include <vector>

#include "otlp/wire.h"
#include "sources/python_sampler/python_stacks.h"

namespace gputrail::profilers {

struct Stack {
  std::vector<Frame> frames;  // the innermost first
  size_t depth = 0;
  bool running = false;

  bool operator==(const Stack& other) const {
    return running == other.running && depth == other.depth && frames == other.frames;
  }
};

// Makes a stack that fits in a span out of what was read, with a note in place of what is missing.
Stack stack_of(StackReader::Outcome outcome, const std::vector<Frame>& frames);

// Writes the attributes `functions`, `files` and `lines`.
void put_frames(otlp::Writer& out, const std::vector<Frame>& frames);

// Returns the name that the system has for one of this process's threads.
std::string system_name_of(pid_t thread);

struct SampledThread {
  pid_t id;
  std::string name;
};

// Samples in a row that found a thread at one place.
struct StackRun {
  std::shared_ptr<SampledThread> thread;
  std::shared_ptr<const Stack> stack;
  int64_t start_ns = 0, step = 0, samples = 0;
};

class StackWriter {
 public:
  explicit StackWriter(std::string capture);

  // Writes the run to the calling thread's ring.
  void write(const StackRun& run);

 private:
  const std::string capture_;
  const uint64_t trace_id_high_;
  uint64_t span_id_;
  otlp::Writer out_;
};

}  // namespace gputrail::profilers
