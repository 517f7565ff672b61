// A recording as a whole, in any language: the recorder, and the sources that feed it.
// Nothing here throws.
#pragma once

#include "recorder/session/recorder.h"

namespace gputrail {

constexpr double kWaitSeconds = 10;

constexpr const char* kNvtxVariable = "NVTX_INJECTION64_PATH";
constexpr const char* kCudaVariable = "CUDA_INJECTION64_PATH";

// The library that NVTX and the driver are told to load.
std::string injection_library();

// The value of one of those variables if it names another tool than gputrail; else empty.
std::string other_tool(const char* variable);

// Names that library in each variable that is free. It changes the environment, so it must not run
// beside another thread that does.
void offer_injection();

// As the recorder's start(), flush() and stop(), with the GPU's sources.
bool start_recording(const StartOptions& options);
bool flush_recording(double timeout_s);
void stop_recording(double timeout_s);

// All of stop_recording() but its last batch, which waits for the process to exit so that it can
// have the exit code. `labels` say what else is known of how the process ended.
void stop_before_exit(const Labels& labels);

// Under `gputrail run` the first source to be used starts the recording, but never again after a
// stop. Returns whether it is on.
bool start_if_under_run();

// What NVTX and the driver call when they load us.
bool on_nvtx_injection(const void* (*get_export_table)(unsigned id));
void on_cuda_injection();

}  // namespace gputrail
