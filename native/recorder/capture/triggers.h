// When a capture is triggered: the rules for slow ranges, and the limit on how often.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "recorder/ring/layout.h"

namespace gputrail {

// A range is slow if it is over both limits. One with neither is no rule.
struct SlowRule {
  static constexpr size_t kMaxRules = 32;

  // Parses a list such as "train_step>3x, decode>250ms". Throws std::invalid_argument.
  static std::vector<SlowRule> parse(std::string_view list);

  bool has_limit() const { return times_usual + seconds > 0; }

  std::string name;
  double times_usual = 0, seconds = 0;
  NameId id = 0;  // of the name
};

class SlowRanges {
 public:
  // A rule that stays keeps what it has learnt.
  void set_rules(const std::vector<SlowRule>& rules);
  bool has_rules() const { return !watched_.empty(); }

  struct Finding {
    const SlowRule* rule;
    int64_t duration_ns, usual_ns;
    std::string describe() const;
  };
  std::optional<Finding> judge(NameId name, int64_t duration_ns);

 private:
  static constexpr size_t kWarmUp = 16;

  struct Watched {
    SlowRule rule;
    std::array<int64_t, 64> latest = {};
    size_t seen = 0;
    int64_t usual_ns = 0;  // the median of the latest, worked out now and then
  };

  std::vector<Watched> watched_;
};

// Allows a few triggers at once, and then one in each interval.
class TriggerLimit {
 public:
  bool allows(int64_t now_ns, int64_t interval_ns) {
    const int64_t next_ns = std::max(next_ns_, now_ns - (kAtOnce - 1) * interval_ns);
    if (next_ns > now_ns) {
      ++refused;
      return false;
    }
    next_ns_ = next_ns + interval_ns;
    return true;
  }

  uint64_t refused = 0;  // since the count was last reported

 private:
  static constexpr int64_t kAtOnce = 3;
  int64_t next_ns_ = INT64_MIN;
};

}  // namespace gputrail
