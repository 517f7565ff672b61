// Runs a timed capture's profilers, in a process of any language.
#pragma once

#include "recorder/capture/capture_job.h"

namespace gputrail {

void run_capture(CaptureJob& job);

// Python's profilers, if the process has Python. They return when the job is over.
void set_python_agent(void (*agent)(CaptureJob&));
bool has_python_agent();

}  // namespace gputrail
