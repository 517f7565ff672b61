// Shares a thread's time out among phases: each moment goes to the innermost phase around it.
// It also counts how much of each phase the thread spent waiting for other ranks.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "otlp/step_rows.h"

namespace gputrail {

// In the order of a StepRow's numbers.
enum class Phase : uint8_t {
  kData,
  kForward,
  kBackward,
  kOptimizer,
  kCheckpoint,
  kEvaluation,
  kGc,
  kCompile,
  kOther,  // no phase
};
constexpr size_t kPhases = static_cast<size_t>(Phase::kOther) + 1;
static_assert(otlp::StepRow::kData + kPhases - 1 == otlp::StepRow::kOther);

// A row has a number for the wait in each of the first so many phases.
constexpr size_t kPhasesWithWaits = static_cast<size_t>(Phase::kEvaluation) + 1;
static_assert(otlp::StepRow::kDataWait + kPhasesWithWaits - 1 == otlp::StepRow::kEvaluationWait);

using PhaseTimes = std::array<int64_t, kPhases>;

inline std::string_view name_of(Phase phase) {
  const std::string_view column =
      otlp::StepRow::kColumns[otlp::StepRow::kData + static_cast<size_t>(phase)];
  return column.substr(0, column.rfind("_ns"));
}

// Returns the phase that a range with this name is.
inline Phase phase_named(std::string_view name) {
  if (name == "data") return Phase::kData;
  if (name == "forward") return Phase::kForward;
  if (name == "backward") return Phase::kBackward;
  if (name == "optimizer") return Phase::kOptimizer;
  if (name == "checkpoint") return Phase::kCheckpoint;
  if (name == "evaluation") return Phase::kEvaluation;
  if (name == "gc") return Phase::kGc;
  return Phase::kOther;
}

class PhaseClock {
 public:
  struct Times {
    PhaseTimes all = {}, waiting = {};
  };

  explicit PhaseClock(int64_t from_ns) : from_ns_(from_ns), counted_to_ns_(from_ns) {}

  // Ranges may end in any order. The innermost is the one that began last.
  void enter(uint64_t range, Phase phase, int64_t now_ns);
  void leave(uint64_t range, int64_t now_ns);

  // Adds a phase that is told only after it has ended, as a compile is.
  void add_ended(Phase phase, int64_t start_ns, int64_t end_ns);

  // A wait is part of the phase around it, and a phase inside a wait interrupts it. leave() ends
  // it.
  void enter_wait(uint64_t range, int64_t now_ns);
  void add_ended_wait(int64_t start_ns, int64_t end_ns);

  // Returns the times since the last call. They add up to that time, unless `now_ns` is too early.
  Times take(int64_t now_ns);
  bool is_in_a_phase() const { return !open_.empty(); }
  bool is_in(Phase phase) const {
    return std::any_of(open_.begin(), open_.end(), [&](auto& open) { return open.phase == phase; });
  }
  Phase innermost() const { return open_.empty() ? Phase::kOther : open_.back().phase; }

  void save(otlp::Writer& out) const;
  static PhaseClock restore(otlp::Reader& in);

 private:
  static constexpr size_t kMaxEnded = 4096;

  struct Open {
    uint64_t range;
    int64_t start_ns;
    Phase phase;  // for a wait, the one around it
    bool is_wait;
  };
  struct Interval {
    int64_t start_ns, end_ns;
  };

  bool is_waiting() const { return !open_.empty() && open_.back().is_wait; }
  int64_t& innermost_time();
  void count_wait(int64_t wait_ns);
  void count_to(int64_t now_ns);
  int64_t cover(Interval interval);

  std::vector<Open> open_;
  std::vector<Interval> ended_;  // the outermost phases that have ended, in order
  Times times_;
  int64_t from_ns_, counted_to_ns_;
};

}  // namespace gputrail
