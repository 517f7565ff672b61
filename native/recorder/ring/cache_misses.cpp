#include "recorder/ring/cache_misses.h"

#include <linux/perf_event.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace gputrail {
namespace {

class Counter {
 public:
  ~Counter() { release(); }

  bool open() {
    perf_event_attr event = {};
    event.size = sizeof event;
    event.type = PERF_TYPE_HARDWARE;
    event.config = PERF_COUNT_HW_CACHE_MISSES;
    event.exclude_kernel = event.exclude_hv = 1;  // which needs no privilege
    event.pinned = 1;  // a counter that took turns with others would count too few; this one fails
    descriptor_ = syscall(SYS_perf_event_open, &event, 0, -1, -1, PERF_FLAG_FD_CLOEXEC);
    return descriptor_ >= 0 && ioctl(descriptor_, PERF_EVENT_IOC_ID, &id_) == 0;
  }

  std::optional<int64_t> read() {
    if (descriptor_ == kUnopened) open();
    int64_t count;
    if (!is_ours() || ::read(descriptor_, &count, sizeof count) != sizeof count) return {};
    return count;
  }

  void release() {
    if (is_ours()) close(descriptor_);
    descriptor_ = kUnopened;
  }

 private:
  static constexpr int kUnopened = -2;

  // The program may have closed the descriptor, and got its number for a file of its own.
  bool is_ours() {
    uint64_t id;
    if (descriptor_ >= 0 && ioctl(descriptor_, PERF_EVENT_IOC_ID, &id) == 0 && id == id_)
      return true;
    descriptor_ = -1;
    return false;
  }

  int descriptor_ = kUnopened;
  uint64_t id_ = 0;
};

thread_local Counter counter;

}  // namespace

std::optional<std::string> why_no_cache_misses() {
  Counter trial;
  if (trial.open()) return std::nullopt;
  if (errno == EACCES || errno == EPERM) {
    return "the kernel refuses perf events: set kernel.perf_event_paranoid to 2 or less, and in a "
           "container add CAP_PERFMON";
  }
  if (errno == ENOENT || errno == ENODEV || errno == EOPNOTSUPP || errno == ENOSYS) {
    return "this machine has no hardware counter for them, as is usual in a virtual machine";
  }
  return "perf_event_open: " + std::generic_category().message(errno);
}

std::optional<int64_t> read_cache_misses() {
  const int callers_errno = errno;
  const std::optional<int64_t> count = counter.read();
  errno = callers_errno;
  return count;
}

void forget_cache_miss_counter() { counter.release(); }

}  // namespace gputrail
