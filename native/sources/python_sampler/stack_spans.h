// A sampled stack as a span. sinks/query/views/captures/stack_samples.sql reads its attributes.
#pragma once

#include <vector>

#include "otlp/wire.h"
#include "sources/python_sampler/python_code.h"

namespace gputrail::profilers {

struct Stack {
  std::vector<Frame> frames;  // the innermost first
  size_t depth = 0;
  bool running = false;

  bool operator==(const Stack& other) const {
    return running == other.running && depth == other.depth && frames == other.frames;
  }
};

// Makes a frame that holds a note, such as "(unreadable)", in place of a function.
Frame note_frame(const char* text);

// Makes a stack fit in a span. Repeats of a frame go first, so that every function keeps its total.
void shorten(std::vector<Frame>& frames);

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
