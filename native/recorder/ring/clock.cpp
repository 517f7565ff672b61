#include "recorder/ring/clock.h"

#include <algorithm>
#include <cstdlib>

#include "recorder/system/files.h"

namespace gputrail {
namespace {

// A smaller change in the wall clock's offset is the noise of reading two clocks.
constexpr int64_t kWallJumpNs = 1'000'000;
constexpr int kAnchorTries = 4;

uint64_t ordered_ticks() {
#ifdef __x86_64__
  __builtin_ia32_lfence();
  const uint64_t now = ticks();
  __builtin_ia32_lfence();
  return now;
#else
  return ticks();
#endif
}

bool kernel_trusts_tsc() {
#ifdef __x86_64__
  const char* source = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
  return read_small_file(source) == "tsc\n";
#else
  return false;
#endif
}

// Reads `clock` between two readings of `reference`. Returns the middle of those two and the
// clock's reading, from the try that was interrupted least.
template <class Reference>
std::pair<uint64_t, int64_t> read_between(Reference reference, clockid_t clock) {
  std::pair<uint64_t, int64_t> best;
  uint64_t narrowest = UINT64_MAX;
  for (int i = 0; i < kAnchorTries; ++i) {
    const uint64_t before = reference();
    const int64_t ns = read_clock(clock);
    const uint64_t width = reference() - before;
    if (width <= narrowest) {
      narrowest = width;
      best = {before + width / 2, ns};
    }
  }
  return best;
}

}  // namespace

const bool kTicksAreTsc = kernel_trusts_tsc();

int64_t read_clock(clockid_t clock) {
  timespec now;
  return clock_gettime(clock, &now) == 0 ? now.tv_sec * kSecondNs + now.tv_nsec : -1;
}

int64_t monotonic_ns() { return read_clock(CLOCK_MONOTONIC); }
int64_t wall_ns() { return read_clock(CLOCK_REALTIME); }

Timebase::Anchor Timebase::take_anchor() {
  const auto [at, ns] = read_between(ordered_ticks, CLOCK_MONOTONIC);
  return {at, kTicksAreTsc ? ns : static_cast<int64_t>(at)};
}

double Timebase::rate(Anchor from, Anchor to) {
  if (to.ticks <= from.ticks) return 0;
  return (static_cast<double>(to.ns) - static_cast<double>(from.ns)) / (to.ticks - from.ticks);
}

uint64_t Timebase::advance() {
  previous_ = latest_;
  latest_ = take_anchor();
  // The TSC may start again after a suspend or a migration.
  if (first_.ticks == 0 || latest_.ticks <= previous_.ticks) first_ = previous_ = latest_;
  ns_per_tick_ = rate(previous_, latest_);

  const auto [monotonic, wall] = read_between(monotonic_ns, CLOCK_REALTIME);
  const int64_t offset = wall - static_cast<int64_t>(monotonic);
  if (std::llabs(offset - wall_offset_ns_) > kWallJumpNs) wall_offset_ns_ = offset;
  return latest_.ticks;
}

bool Timebase::extrapolate() {
  extrapolating_ = 1;
  ns_per_tick_ = rate(previous_, latest_);
  const auto is_a_time = [](int64_t ns) { return static_cast<uint64_t>(ns) >> 61 == 0; };
  return is_a_time(previous_.ns) && is_a_time(latest_.ns) && previous_.ticks <= latest_.ticks &&
         is_a_time(wall_offset_ns_ / 4 + (int64_t{1} << 60));
}

int64_t Timebase::to_ns_outside(uint64_t ticks) const {
  if (ticks > latest_.ticks && extrapolating_ == 0) return latest_.ns;
  const Anchor& near = ticks > latest_.ticks ? latest_ : previous_;
  const double ns = static_cast<int64_t>(ticks - near.ticks) * rate(first_, latest_);
  return near.ns + static_cast<int64_t>(std::clamp(ns, -1e18, 1e18));
}

}  // namespace gputrail
