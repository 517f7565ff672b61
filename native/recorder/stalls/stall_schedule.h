// Decides when a process's stall is reported. docs/stalls.md gives the rules.
//
// It counts only the time in which it is polled, so a process that was suspended has not stalled.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>

namespace gputrail {

class StallSchedule {
 public:
  // No stall is shorter than `least_ns`.
  explicit StallSchedule(int64_t least_ns) : least_ns_(least_ns) {}

  struct Observation {
    bool has_advanced;      // since the last poll, as by a new step
    bool has_worked;        // since the last poll
    int64_t usual_step_ns;  // 0 if it is not known
    bool has_steps = true;  // if not, it advances by any work
  };
  enum Report { kNone, kStalled, kResumed };

  // It goes on returning kStalled until note_report() is called, or the process advances.
  Report poll(int64_t now_ns, const Observation& seen);
  void note_report();

  bool has_just_advanced() const { return advanced_ns_ == clock_ns_; }

  void note_work(int64_t ago_ns);
  bool is_progressing() const { return clock_ns_ - worked_ns_ < limit_ns_ / 2; }

  // If a stall has been reported, this makes its next report due at once.
  void repeat_report();

 private:
  struct Pause {
    int64_t end_ns, length_ns;
  };
  struct Reported {
    bool is_progressing;
    int64_t next_ns;
    int64_t next_change_ns,
        change_interval_ns;  // for a report that only `is_progressing` calls for
  };

  bool counts_as_work();
  int64_t habitual_pause_ns() const;
  bool has_changed() const;

  const int64_t least_ns_;
  std::optional<int64_t> polled_ns_;
  std::optional<int64_t> stirred_ns_;  // its first work since it was reported to do none
  int64_t clock_ns_ = 0, advanced_ns_ = 0, worked_ns_ = 0;
  int64_t limit_ns_ = INT64_MAX;
  std::deque<Pause> pauses_;  // the latest stalls that have ended, reported or not
  std::optional<Reported> reported_;
};

}  // namespace gputrail
