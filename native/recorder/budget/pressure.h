// What a process may still write to a spool that nothing is emptying.
//
//   From a quarter full, events that no summary can stand for, such as markers, are rationed.
//   From half full, executions are stored as summaries. Their raw spans go to the spool only as
//   copies, which count for nothing and are deleted oldest first.
//
// Each ration is a share of the room that is left, so the spool fills ever more slowly.
#pragma once

#include <algorithm>
#include <cstdint>

namespace gputrail {

class Pressure {
 public:
  // `used_bytes` leaves the copies out.
  void measure(int64_t used_bytes, int64_t limit_bytes, int64_t now_ns) {
    const double passed_days = (now_ns - measured_at_ns_) / kDayNs;
    measured_at_ns_ = now_ns;
    is_raised_ = used_bytes >= limit_bytes / 4;
    is_high_ = used_bytes >= limit_bytes / 2;
    // The last quarter is for totals alone.
    instants_.refill(is_raised_, limit_bytes * 0.75 - used_bytes, passed_days);
    totals_.refill(is_high_, limit_bytes - used_bytes, passed_days);
  }

  bool is_high() const { return is_high_; }

  bool has_room_for_instants() const { return !is_raised_ || instants_.bytes > 0; }
  void spend_on_instants(int64_t bytes) { instants_.bytes -= bytes; }

  bool has_room_for_totals() const { return !is_high_ || totals_.bytes >= 0; }
  void spend_on_totals(int64_t bytes) { totals_.bytes -= bytes; }

 private:
  static constexpr double kDayNs = 24 * 3600e9;

  // A bucket of tokens, which is full when the pressure begins.
  struct TokenBucket {
    void refill(bool is_in_force, double room_bytes, double passed_days) {
      room_bytes = std::max(room_bytes, 0.0);
      bytes = !is_in_force ? kNoLimit
                           : std::min(bytes + room_bytes * passed_days / days_for_all_room,
                                      room_bytes * share_at_once);
    }

    static constexpr double kNoLimit = 1e30;
    const double share_at_once, days_for_all_room;
    double bytes = kNoLimit;
  };

  TokenBucket instants_{1. / 64, 7}, totals_{1. / 32, 30};
  int64_t measured_at_ns_ = 0;
  bool is_raised_ = false, is_high_ = false;
};

}  // namespace gputrail
