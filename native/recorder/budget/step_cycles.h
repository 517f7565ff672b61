// Divides steps into cycles, on which a job's ranks agree without talking to each other.
//
// A cycle is the smallest power of two of steps that lasts two seconds, and begins at a multiple of
// that. Ranks that measure different lengths still share each start of the longer cycle.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

namespace gputrail {

class StepCycles {
 public:
  // Takes each new step, and returns whether it begins a cycle. Numbers may be skipped.
  bool begins_one(int64_t step, int64_t now_ns) {
    const uint64_t changed = last_step_ ? static_cast<uint64_t>(step ^ *last_step_) : UINT64_MAX;
    const int bit = 63 - __builtin_clzll(changed | 1);
    const bool begins = !last_step_ || now_ns - changed_ns_[bit] >= kShortestNs;
    std::fill_n(changed_ns_.begin(), bit + 1, now_ns);
    last_step_ = step;
    return begins;
  }

 private:
  static constexpr int64_t kShortestNs =
      2'000'000'000;  // which earns back what a step may overdraw

  std::optional<int64_t> last_step_;
  std::array<int64_t, 64> changed_ns_ =
      {};  // when each bit of the number, or a higher, last changed
};

}  // namespace gputrail
