// Samples every Python thread, and joins equal samples in a row into runs.
#pragma once

#include <deque>
#include <map>

#include "recorder/ring/ring.h"
#include "sources/python_sampler/sampler.h"
#include "sources/python_sampler/stack_spans.h"

namespace gputrail::profilers {

class ThreadWatch {
 public:
  ThreadWatch(PyInterpreterState* interpreter, std::string capture, pid_t left_out)
      : reader_(interpreter), writer_(std::move(capture)), left_out_(left_out) {}

  // `names` is null if there are no new ones.
  void sample_all(const ThreadNames* names);

  // Writes the rest, and returns how many samples found no room.
  int64_t finish(const ThreadNames* names);

 private:
  struct Watched {
    ThreadState state;
    StackRun run;  // with no stack while the thread runs no Python
    int64_t cpu_ns = -1, sampled_at_ns = 0;
  };
  struct Waiting {
    StackRun run;
    int64_t ended_ns;
  };

  void list_threads();
  void take_names(const ThreadNames* names);
  bool sample_thread(Watched& thread);  // false if it has ended
  void add_sample(StackRun& run, std::shared_ptr<const Stack> stack);
  void end_run(StackRun& run);
  void write_ended_before(int64_t time_ns);

  StackReader reader_;
  StackWriter writer_;
  const pid_t left_out_;
  std::map<uint64_t, Watched> threads_;
  std::deque<Waiting> waiting_;
  std::vector<Frame> frames_;
  uint64_t rounds_ = 0, newest_ = 0;
  int64_t lost_samples_ = 0;
};

}  // namespace gputrail::profilers
