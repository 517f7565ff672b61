#include "library/capture_agent.h"

#include "recorder/session/recorder.h"
#include "sources/cuda/monitor.h"

namespace gputrail {
namespace {

constexpr double kGpuFlushSeconds = 2;

std::atomic<void (*)(CaptureJob&)> python_agent{nullptr};

}  // namespace

void set_python_agent(void (*agent)(CaptureJob&)) { python_agent = agent; }

bool has_python_agent() { return python_agent != nullptr; }

void run_capture(CaptureJob& job) {
  const bool* const uses = job.options.uses;
  const int64_t first_step = broadcast.step;
  if (uses[TraceOpts::kGpu]) {
    if (const auto why = cuda::read_devices_often(true)) job.cannot_collect(TraceOpts::kGpu, *why);
  }
  if (const auto python = python_agent.load()) {
    if (uses[TraceOpts::kExtended] || uses[TraceOpts::kGpu] || uses[TraceOpts::kSample])
      python(job);
  } else {
    job.cannot_collect_any({TraceOpts::kExtended, TraceOpts::kSample},
                           "the process does not record from Python");
  }
  while (!job.is_over(1e3)) {
  }
  if (uses[TraceOpts::kGpu]) cuda::read_devices_often(false);
  cuda::on_flush(kGpuFlushSeconds);

  if (uses[TraceOpts::kStep] && broadcast.step == first_step) {
    job.cannot_collect(TraceOpts::kStep,
                       first_step == kNoStep
                           ? "the program counts no steps; have it call gputrail.step()"
                           : "no step began in that time; capture for longer");
  }
  if (const auto why_off = sources()["cupti"]; why_off && uses[TraceOpts::kKernel]) {
    job.cannot_collect(TraceOpts::kKernel, *why_off);
  }
}

}  // namespace gputrail
