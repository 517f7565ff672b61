// The event budget: decides which executions are kept raw, and which are folded into summaries.
//
// The decision changes only between units, a unit being a step or else a root range, so what is
// kept is whole. It also changes seldom, so that the timeline has long raw periods.
#pragma once

#include <algorithm>
#include <cstdint>

namespace gputrail {

enum class Keep : uint8_t {
  kRaw,
  kFolded,
  kCaptured,  // raw, and outside the budget
};

class Budget {
 public:
  // A step or a range that lasts longer than this is not a unit; its parts are.
  static constexpr int64_t kLongestUnitNs = 1'000'000'000;

  // A rate of 0 is no limit.
  void set_rate(int64_t per_second) { ns_each_ = per_second > 0 ? 1e9 / per_second : 0; }
  bool has_limit() const { return ns_each_ != 0; }

  void spend(int64_t now_ns) {
    paid_until_ns_ = std::clamp<double>(paid_until_ns_ + ns_each_, now_ns - kSavedNs,
                                        now_ns + kMostOwedNs + ns_each_);
  }

  bool is_overdrawn(int64_t now_ns) const { return paid_until_ns_ > now_ns; }

  // This is for a unit that is no step.
  Keep for_new_unit(int64_t now_ns) {
    period_ += folding() != (paid_until_ns_ - now_ns > (folding() ? -kSavedToResumeNs : 0));
    return folding() ? Keep::kFolded : Keep::kRaw;
  }

  // A unit that is too large is cut.
  Keep within_unit(Keep decided, int64_t now_ns) {
    if (paid_until_ns_ - now_ns <= kOwedNs) return decided;
    period_ |= 1;
    return Keep::kFolded;
  }

  // GPU work is paid for when it is reported, and one launch may own any amount.
  bool is_spent(int64_t now_ns) const { return paid_until_ns_ - now_ns > kMostOwedNs; }

  // Numbers the periods in which executions are all raw or all folded. The folded ones are odd.
  uint16_t period() const { return period_; }

 private:
  bool folding() const { return period_ % 2 == 1; }

  // Each amount of events is given as the time that the budget takes to earn it.
  static constexpr double kSavedNs = 2e9, kSavedToResumeNs = 0.25e9, kOwedNs = 1e9,
                          kMostOwedNs = 2e9;

  double ns_each_ = 0;
  double paid_until_ns_ = -1e18;
  uint16_t period_ = 0;
};

}  // namespace gputrail
