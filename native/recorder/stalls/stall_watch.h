// Notices that a process's steps have stopped, and reports it. It runs on the drain thread, which
// sees every source's steps and phases, never takes the GIL, and can publish a batch at once.
#pragma once

#include <atomic>

#include "json/json_text.h"
#include "recorder/drain/drain.h"
#include "recorder/stalls/stall_schedule.h"

namespace gputrail {

// What only a language's binding knows. The drain thread calls it, so nothing here may block.
class StallDetails {
 public:
  virtual ~StallDetails() = default;

  // Returns the thread that makes the process's groups, or 0 if it works with no other ranks.
  virtual pid_t distributed_thread() = 0;

  // Whether this step is a serving engine's, whose steps stop whenever it has no requests.
  virtual bool is_serving(int64_t step) = 0;

  // Starts to read what is slow to get. It calls wake_drain_thread() when is_gathered() turns true.
  virtual void begin_gathering() = 0;
  virtual bool is_gathered() = 0;

  struct Findings {
    bool is_compiling = false;
    int64_t last_collective_ns = 0;  // the wall time at which it was issued
  };
  // Writes a report's members, each after a comma.
  virtual Findings write(JsonText& out, pid_t stepping_thread) = 0;
};
extern std::atomic<StallDetails*> stall_details;  // never freed

class StallWatch {
 public:
  StallWatch(std::string spool, const SpoolFolder& folder, Drain& drain, int64_t least_ns)
      : spool_(std::move(spool)), folder_(folder), drain_(drain), schedule_(least_ns) {}

  void poll();  // after each reading of the rings

 private:
  struct CpuReading {
    pid_t thread = 0;
    int64_t cpu_ns = 0, at_ns = 0;
  };

  bool is_idle(const Assembler::Progress& progress, StallDetails* details);
  std::optional<int64_t> start_of_reported_stop(bool is_watched, int64_t now_ns);
  bool has_gathered(StallDetails* details, int64_t now_ns);
  void report_stall(const Assembler::Progress& progress, StallDetails* details);
  void report_resumption(int64_t start_ns);
  JsonText& begin_report(JsonText& out, std::string_view state) const;
  void publish(std::string_view json, int64_t start_ns);

  const std::string spool_;
  const SpoolFolder& folder_;
  Drain& drain_;
  StallSchedule schedule_;
  Assembler::Progress last_;
  int64_t advanced_wall_ns_ = 0;
  CpuReading cpu_;  // at the last progress or report
  std::optional<int64_t> gathering_since_ns_;
  bool may_be_a_hang_ = false;  // by any report of the present stall
  std::string watched_as_;  // the resource in the file `watched`, or "" if there is no such file
  int64_t checked_ns_ = 0;
};

}  // namespace gputrail
