#include "sources/cuda/kernel_tracer.h"

#include "recorder/drain/losses.h"
#include "sources/cuda/calls.h"

namespace gputrail::cuda {
namespace {

// CUPTI_ACTIVITY_KIND_KERNEL would make kernels run one at a time. The first three are required.
constexpr CUpti_ActivityKind kKinds[] = {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                                         CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET,
                                         CUPTI_ACTIVITY_KIND_MEMCPY2, CUPTI_ACTIVITY_KIND_MEMORY2};
constexpr size_t kRequiredKinds = 3;

// Each takes about 3 MB of the GPU's memory. CUPTI's own limit lets them grow to about 1 GB.
constexpr size_t kDeviceBuffers = 32, kCuptisOwnLimit = 250;

constexpr uint64_t kLaunchesWithoutWork = 64;  // such as those of empty graphs

constexpr const char* kForeignClock = "another profiler has changed CUPTI's clock";

}  // namespace

std::optional<std::string> KernelTracer::attach(const std::vector<std::string>& packages) {
  if (!loaded_) {
    if (auto why = cupti_.load(packages)) return why;
    loaded_ = true;
  }
  if (const CUptiResult refusal = subscribe_to_calls(cupti_, subscriber_)) {
    subscriber_ = nullptr;
    return cupti_.explain("cuptiSubscribe", refusal);
  }
  if (!follow_clock()) {
    unsubscribe();
    return kForeignClock;
  }
  exchanges_ = buffers::usage().exchanges;
  launches_ = launches_so_far();
  suspect_since_ns_ = 0;
  expect_loss_at_death(true);
  auto why = enable_activities();
  if (why) detach();
  return why;
}

std::optional<std::string> KernelTracer::enable_activities() {
  limit_device_buffers(kDeviceBuffers);
  if (const CUptiResult result = cupti_.register_buffers(buffers::lend, buffers::take_back)) {
    return cupti_.explain("cuptiActivityRegisterCallbacks", result);
  }
  size_t others_dropped;
  cupti_.dropped(nullptr, 0, &others_dropped);  // which resets the count
  for (size_t i = 0; i < std::size(kKinds); ++i) {
    const CUptiResult result = cupti_.enable(kKinds[i]);
    if (result != CUPTI_SUCCESS && i < kRequiredKinds) {
      return cupti_.explain("cuptiActivityEnable", result);
    }
  }
  return std::nullopt;
}

// CUPTI reads the wall clock, or under WSL the raw monotonic one. A timestamp callback cannot be
// taken back and would spoil the next profiler's times, so gputrail registers none.
bool KernelTracer::follow_clock() {
  const auto raw_ns = [] { return read_clock(CLOCK_MONOTONIC_RAW); };
  const int64_t wall_before = wall_ns(), raw_before = raw_ns();
  uint64_t reading = 0;
  if (cupti_.timestamp(&reading) != CUPTI_SUCCESS) return true;
  const int64_t raw_after = raw_ns(), wall_after = wall_ns();
  const auto between = [theirs = static_cast<int64_t>(reading)](int64_t a, int64_t b) {
    return theirs >= std::min(a, b) - kSecondNs && theirs <= std::max(a, b) + kSecondNs;
  };
  const bool is_wall = between(wall_before, wall_after);
  if (!is_wall && !between(raw_before, raw_after)) return false;
  offset_ns_ = is_wall ? 0 : wall_after - raw_after;
  return true;
}

std::optional<std::string> KernelTracer::collect() {
  // CUPTI's own timer would return only the buffers that are full.
  const CUptiResult flushed = cupti_.flush(0);
  read_buffers();
  if (flushed == CUPTI_ERROR_NOT_INITIALIZED || flushed == CUPTI_ERROR_INVALID_OPERATION) {
    forget();  // our subscription went with it
    buffers::write_off_lent();
    return "another profiler has shut CUPTI down";
  }
  if (reader_.has_lost_timing()) {
    detach();
    return "CUPTI has stopped giving them their times; a newer CUPTI may help";
  }
  const bool clock_is_known = follow_clock();
  if (clock_is_known && !has_lost_its_buffers()) return std::nullopt;
  // The activities stay on: they are the other profiler's now.
  unsubscribe();
  buffers::write_off_lent();
  return clock_is_known ? "another profiler has taken over CUPTI's buffers" : kForeignClock;
}

// A profiler that registers its own buffers takes ours away, and CUPTI tells nobody. The sign is
// more launches than the buffers that it holds have room for, with no buffer taken or returned.
bool KernelTracer::has_lost_its_buffers() {
  const uint64_t launches = launches_so_far();
  const buffers::Usage usage = buffers::usage();
  if (usage.exchanges != exchanges_) {
    exchanges_ = usage.exchanges;
    launches_ = launches;
  }
  const uint64_t capacity = usage.lent * (buffers::kBufferBytes / sizeof(CUpti_ActivityMemset4));
  const bool is_suspect = launches - launches_ > capacity + kLaunchesWithoutWork;
  if (!is_suspect || suspect_since_ns_ == 0) suspect_since_ns_ = is_suspect ? monotonic_ns() : 0;
  return is_suspect && monotonic_ns() - suspect_since_ns_ >= kSecondNs;
}

void KernelTracer::read_buffers() {
  for (const buffers::Filled& buffer : buffers::take_filled()) {
    reader_.read(cupti_, buffer, offset_ns_);
    buffers::recycle(buffer.data);
  }
  size_t dropped = 0;
  if (cupti_.dropped(nullptr, 0, &dropped) == CUPTI_SUCCESS) count_loss(kGpuDropped, dropped);
}

void KernelTracer::detach() {
  for (const CUpti_ActivityKind kind : kKinds) cupti_.disable(kind);
  cupti_.flush(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  read_buffers();
  unsubscribe();
  // Even a forced flush did not return these, so someone else got them and their records.
  if (buffers::usage().lent != 0) count_loss(kGpuPaused, 1);
  buffers::write_off_lent();
}

void KernelTracer::limit_device_buffers(size_t count) {
  size_t size = sizeof count;
  cupti_.set_attribute(CUPTI_ACTIVITY_ATTR_DEVICE_BUFFER_POOL_LIMIT, &size, &count);
}

void KernelTracer::unsubscribe() {
  limit_device_buffers(kCuptisOwnLimit);
  cupti_.unsubscribe(subscriber_);
  forget();
}

void KernelTracer::forget() {
  subscriber_ = nullptr;
  expect_loss_at_death(false);
}

}  // namespace gputrail::cuda
