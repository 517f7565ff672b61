// Holds CUPTI, or lets go of it. One thread at a time calls this.
#pragma once

#include "sources/cuda/activity.h"

namespace gputrail::cuda {

class KernelTracer {
 public:
  bool is_attached() const { return subscriber_ != nullptr; }

  // Returns why it cannot trace.
  std::optional<std::string> attach(const std::vector<std::string>& packages);

  // Reads the records of work that has ended. If tracing cannot go on, it detaches and says why.
  std::optional<std::string> collect();

  // Leaves CUPTI as another profiler needs it. Work that is still running is counted as lost.
  void detach();

 private:
  std::optional<std::string> enable_activities();
  bool follow_clock();
  bool has_lost_its_buffers();
  void read_buffers();
  void unsubscribe();
  void forget();
  void limit_device_buffers(size_t count);

  Cupti cupti_;
  bool loaded_ = false;
  CUpti_SubscriberHandle subscriber_ = nullptr;
  ActivityReader reader_;
  int64_t offset_ns_ = 0;

  // These are the counts from when CUPTI was last seen to take or return a buffer.
  uint64_t exchanges_ = 0, launches_ = 0;
  int64_t suspect_since_ns_ = 0;
};

}  // namespace gputrail::cuda
