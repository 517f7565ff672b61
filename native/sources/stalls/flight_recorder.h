// Reads the running PyTorch's Flight Recorder, through C++ functions that need no GIL.
//
// They take the Flight Recorder's lock, and NCCL's asks CUDA about each pending event, so either
// may never return. They therefore run on a thread of their own, for which nobody waits.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>

#include "sources/stalls/flight_record.h"

namespace gputrail::stalls {

using Groups = std::shared_ptr<const std::vector<ProcessGroup>>;

// One process has one, which is never destroyed.
class FlightRecorder {
 public:
  // Call this on one of the program's threads, as CUDA needs the program's descriptors. It throws.
  void start_thread();

  void ask(Groups groups);
  bool has_answered();
  std::optional<FlightRecord> take_answer();

  // The process is exiting, so PyTorch's static objects are about to go. This starts no more
  // readings, and gives one that is under way a moment to end.
  void close();

 private:
  [[noreturn]] void run();

  std::mutex mutex_;
  std::condition_variable changed_;
  Groups asked_;
  std::optional<FlightRecord> answer_;
  bool is_reading_ = false, is_closed_ = false;
};

// Returns why the loaded PyTorch's Flight Recorder cannot be read for these groups, if so.
std::optional<std::string> why_unreadable(const std::vector<ProcessGroup>& groups);

}  // namespace gputrail::stalls
