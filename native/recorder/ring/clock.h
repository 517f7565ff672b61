// Ticks, which are cheap to read, and their translation into nanoseconds.
#pragma once

#include <time.h>

#include <cstdint>

namespace gputrail {

constexpr int64_t kSecondNs = 1'000'000'000;

int64_t read_clock(clockid_t clock);  // returns -1 for a clock that does not exist
int64_t monotonic_ns();
int64_t wall_ns();

// Whether ticks come from the TSC: only where the kernel itself trusts it across cores and sleep.
extern const bool kTicksAreTsc;

inline uint64_t ticks() {
#ifdef __x86_64__
  if (__builtin_expect(kTicksAreTsc, 1)) return __builtin_ia32_rdtsc();
#endif
  return monotonic_ns();
}

// Maps ticks onto the monotonic clock by interpolating between anchors, so there is no calibration
// to drift. The wall clock only places a span: a jump in it changes no duration.
class Timebase {
 public:
  // Takes an anchor, and returns its ticks. Records up to them can be translated from now on.
  uint64_t advance();

  // Lets records after the last anchor be translated, for a dead process. Returns false if this
  // timebase, which was read from its checkpoint, is damaged.
  bool extrapolate();

  int64_t to_ns(uint64_t ticks) const {
    const uint64_t elapsed = ticks - previous_.ticks;
    if (elapsed > latest_.ticks - previous_.ticks) return to_ns_outside(ticks);
    return previous_.ns + static_cast<int64_t>(static_cast<int64_t>(elapsed) * ns_per_tick_);
  }

  int64_t latest_ns() const { return latest_.ns; }
  int64_t wall_offset_ns() const { return wall_offset_ns_; }

 private:
  struct Anchor {
    uint64_t ticks = 0;
    int64_t ns = 0;
  };
  static Anchor take_anchor();
  static double rate(Anchor from, Anchor to);
  int64_t to_ns_outside(uint64_t ticks) const;

  Anchor first_, previous_, latest_;
  double ns_per_tick_ = 0;
  int64_t wall_offset_ns_ = 0;
  uint64_t extrapolating_ = 0;
};

}  // namespace gputrail
