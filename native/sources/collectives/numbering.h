// Gives a backend's collectives the numbers that PyTorch's Flight Recorder gives them.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

namespace gputrail::collectives {

using CallCount = std::shared_ptr<std::atomic<int64_t>>;

// Newer releases count a process group's calls, on all its backends together. Older ones ask the
// backend, whose own counter is passed to these methods as `counter`.
class Numbering {
 public:
  // `calls` is null where the backend is asked.
  explicit Numbering(CallCount calls) : calls_(std::move(calls)) {}

  bool counts_calls() const { return calls_ != nullptr; }

  // Returns the number that a collective is about to get.
  int64_t next(int64_t counter) { return counts_calls() ? ++*calls_ : at(counter + 1); }

  // Returns the number of the last collective, if the backend's counter decides it. A call that is
  // coalesced with the one before takes no number, and one that is made of others takes several.
  int64_t at(int64_t counter) const { return counter + correction_; }

  // Gloo's counter also counts sends and receives, of which each rank has its own.
  void skip_transfer() { --correction_; }
  void add_monitored_barrier() { correction_ += kNumbersOfMonitoredBarrier; }

 private:
  static constexpr int64_t kNumbersOfMonitoredBarrier = 2;

  CallCount calls_;
  std::atomic<int64_t> correction_{0};
};

}  // namespace gputrail::collectives
