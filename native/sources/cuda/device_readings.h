// Readings of the GPUs that the process uses, from NVML, once a second.
#pragma once

#include <optional>
#include <string>

namespace gputrail::cuda {

// Why the source `nvml` is off until its first reading, which `gputrail doctor` waits for.
constexpr char kNoReadingYet[] = "there has been no reading yet";

// Adds a device to those with a primary context. Any thread may call it.
void note_device_in_use(int device);

// NVML can take long to answer, so it has a thread of its own. Starting may throw.
void start_device_readings();

// Waits a little for a reading that is under way, which must not meet the process's exit.
void stop_device_readings();

// Reads every GPU of the machine ten times a second, or says why not. Switching it on may throw.
std::optional<std::string> read_all_devices_often(bool on);

}  // namespace gputrail::cuda
