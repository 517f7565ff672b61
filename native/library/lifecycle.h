// Starts and stops the recorder together with the sources that feed it. Nothing here throws.
#pragma once

#include "recorder/session/recorder.h"

namespace gputrail {

constexpr double kWaitSeconds = 10;

constexpr const char* kNvtxVariable = "NVTX_INJECTION64_PATH";
constexpr const char* kCudaVariable = "CUDA_INJECTION64_PATH";

// Returns the path of the library that NVTX and the driver are told to load.
std::string injection_library();

// Returns one of those variables if it names a tool other than gputrail, and else "".
std::string other_tool(const char* variable);

// Sets each of those variables that is unset to our library. It changes the environment, so it must
// not run beside another thread that does.
void offer_injection();

// These are the recorder's start(), flush() and stop(), with the GPU's sources included.
bool start_recording(const StartOptions& options);
bool flush_recording(double timeout_s);
void stop_recording(double timeout_s);

// Does all of stop_recording() but the last batch, which waits for the process to exit so that it
// can have the exit code. `labels` say what else is known of how the process ended.
void stop_before_exit(const Labels& labels);

// Under `gputrail run` the first source to be used starts the recording, but never again after a
// stop. Returns whether it is on.
bool start_if_under_run();

// NVTX and the driver call these when they load us.
bool on_nvtx_injection(const void* (*get_export_table)(unsigned id));
void on_cuda_injection();

}  // namespace gputrail
