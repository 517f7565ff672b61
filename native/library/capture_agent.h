// Runs a timed capture's profilers, in a process of any language.
#pragma once

#include "recorder/capture/capture_job.h"

namespace gputrail {

void run_capture(CaptureJob& job);

// Registers the function that runs Python's profilers. It returns when the job is over.
void set_python_agent(void (*agent)(CaptureJob&));
bool has_python_agent();

}  // namespace gputrail
