// Follows the process's steps and the ranges that are phases, and tells StepRecords of them.
#pragma once

#include "recorder/assembly/thread_table.h"
#include "recorder/steps/step_records.h"

namespace gputrail {

class StepTracker {
 public:
  struct Step {
    int64_t number, start_ns;
  };

  explicit StepTracker(const char* names) : names_(names) {}

  StepRecords& records() { return records_; }
  bool sends_records() const { return sends_records_; }

  // The id of the thread that began the latest step, or 0.
  int64_t stepping_thread() const { return stepping_thread_; }

  uint64_t boundaries() const { return last_boundary_; }
  const Step& latest() const { return latest_; }
  int64_t usual_step_ns() const;  // the median of the latest steps, or 0
  int64_t last_gc_end_ns() const { return last_gc_end_ns_; }

  // Returns the step that has ended, if its time is worth judging. The process's first includes
  // set-up, and where boundaries were dropped the time is that of several.
  std::optional<Step> add_boundary(const RecordingThread& thread, uint64_t serial,
                                   int64_t next_step, int64_t now_ns);

  // Whether a hook's range with this name is to be left out, as the program marks that time itself.
  bool is_left_to_program(NameId name, uint64_t ring_id);

  // These take any range, and ignore those that are neither phases nor waits for other ranks.
  void enter(const OpenRange& range, const RecordingThread& thread, int64_t now_ns);
  void leave(const OpenRange& range, int64_t end_ns);
  void add_ended(NameId name, const RecordingThread& thread, int64_t start_ns, int64_t end_ns);

  // This comes at a checkpoint's end. A process whose checkpoint lacks it gets no step records.
  void save(otlp::Writer& out);
  void restore(otlp::Reader& in);

 private:
  struct Meaning {
    NameId name = 0;  // the overflow's, which has none
    Phase phase = Phase::kOther;
    bool is_wait = false;
  };

  const Meaning& meaning_of(NameId name);
  Phase phase_of(NameId name) { return meaning_of(name).phase; }
  PhaseClock& waits_of(const RecordingThread& thread);

  const char* names_;
  StepRecords records_;
  Meaning recent_[256];         // by the hash of the name
  uint64_t last_boundary_ = 0;  // its serial
  std::optional<Step> under_way_;
  Step latest_ = {};
  std::array<int64_t, 15> recent_durations_ns_ = {};
  uint64_t durations_ = 0;
  int64_t last_gc_end_ns_ = 0;
  int64_t stepping_thread_ = 0;
  std::array<bool, kPhases> program_has_own_ = {};
  bool sends_records_ = true;
};

}  // namespace gputrail
