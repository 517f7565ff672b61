// The GPU's side of a recording: when each source attaches, and the thread that collects from them.
//
// None of it runs until the program initialises CUDA. From then on only the monitor's thread calls
// CUPTI, so no thread of the program can be held up there for longer than it agreed to wait.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gputrail::cuda {

constexpr std::string_view kNoCudaYet = "the process has not initialised CUDA";

// Sets the folders of Python's packages, among which CUPTI may be.
void set_package_folders(std::vector<std::string> folders);

// Says why each source is off, ahead of a start. `other_tool` is a profiler that the driver will
// load in our place.
void describe_sources(std::string_view other_tool);

// These follow the recorder's start(), and come before its flush() and stop().
void on_start(double timeout_s);
void on_flush(double timeout_s);
void on_stop(double timeout_s);

// Tells the monitor that the program has initialised CUDA, or is doing so on this thread.
void notice_cuda();
bool is_initialised();

// Lets another profiler have CUPTI, which is free when pause_kernels() returns.
void pause_kernels(std::string_view tool, double timeout_s);
void resume_kernels(std::string_view tool, double timeout_s);

// Reads all the machine's GPUs ten times a second for a capture, whether or not the program uses
// CUDA. Switching it on waits up to 5 s for the first reading, and returns why there was none.
std::optional<std::string> read_devices_often(bool on);

// Has the monitor collect now, as a source has much waiting.
void wake_monitor();

// A child that was forked after CUDA was initialised cannot use it, and must touch none of this.
bool is_forked_child();

}  // namespace gputrail::cuda
