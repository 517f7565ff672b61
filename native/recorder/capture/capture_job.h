// The part of a timed capture that runs beside the program, on a thread that lasts as long as it.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "otlp/text.h"
#include "otlp/vocabulary.h"
#include "recorder/ring/clock.h"
#include "recorder/ring/ring.h"
#include "recorder/system/threads.h"

namespace gputrail {

struct TraceOpts {
  // These are in the order of their protobuf fields, which are numbered from 2.
  enum Profiler { kStep, kKernel, kExtended, kGpu, kSample, kProfilers };
  static constexpr std::string_view kNames[] = {"step", "kernel", "extended", "gpu", "sample"};

  static constexpr std::initializer_list<Profiler> kOnAgentThread = {kExtended, kGpu, kSample};

  double duration_s = 0;
  bool uses[kProfilers] = {};
};

class CaptureJob : public std::enable_shared_from_this<CaptureJob> {
 public:
  CaptureJob(uint64_t id, const TraceOpts& options, int64_t until_ns)
      : id(id), options(options), until_ns(until_ns) {}

  // Waits, and returns true once the time is up or the process is stopping.
  bool is_over(double timeout_s) {
    std::unique_lock<std::mutex> lock(mutex_);
    const double left_s = (until_ns - monotonic_ns()) / 1e9;
    return changed_.wait_for(lock, seconds(std::min(timeout_s, left_s)), [&] { return cut_; }) ||
           monotonic_ns() >= until_ns;
  }

  // Notes why a profiler's data is missing. Its first reason stays.
  void cannot_collect(TraceOpts::Profiler profiler, std::string_view why) {
    const std::lock_guard<std::mutex> lock(mutex_);
    not_collected_.try_emplace(profiler, otlp::clip(otlp::repair_utf8(why), otlp::kMaxValueBytes));
  }

  // Does the same for each of these that the job uses.
  void cannot_collect_any(std::initializer_list<TraceOpts::Profiler> profilers,
                          std::string_view why) {
    for (const auto profiler : profilers) {
      if (options.uses[profiler]) cannot_collect(profiler, why);
    }
  }

  std::map<TraceOpts::Profiler, std::string> not_collected() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return not_collected_;
  }

  void cut_short(double timeout_s) {
    std::unique_lock<std::mutex> lock(mutex_);
    cut_ = true;
    if (monotonic_ns() < until_ns) was_cut_short = true;
    changed_.notify_all();
    changed_.wait_for(lock, seconds(timeout_s), [&] { return is_done.load(); });
  }

  void finish() {
    const std::lock_guard<std::mutex> lock(mutex_);
    is_done = true;
    changed_.notify_all();
    wake_drain_thread();
  }

  const uint64_t id;
  const TraceOpts options;
  const int64_t until_ns;  // on the monotonic clock
  std::atomic<bool> is_done{false}, was_cut_short{false};

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  bool cut_ = false;
  std::map<TraceOpts::Profiler, std::string> not_collected_;
};

// Runs the profilers, and returns when the job is over.
inline std::atomic<void (*)(CaptureJob&)> capture_agent{nullptr};

}  // namespace gputrail
