// Records PyTorch's operators as ranges, on the threads that run them.
//
// It is an observer of PyTorch's dispatcher, as torch.profiler is, and does not use that profiler:
// which can crash when it is stopped from another thread, keeps its events in memory until then,
// allows one user at a time, and sets up CUPTI even to watch the CPU.
#pragma once

#include <optional>
#include <string>

namespace gputrail::profilers {

struct OperatorCounts {
  long long recorded;
  long long left_out;        // as the rings were filling
  long long without_memory;  // as the program's own profiler had the allocators' reports
};

// Any thread may call these, one at a time. Starting returns why it cannot.
std::optional<std::string> start_operators(long long at_most);
void stop_operators();
OperatorCounts count_operators();

}  // namespace gputrail::profilers
