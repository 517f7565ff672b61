// The rows of step records, which travel as the value of a span's `gputrail.steps`.
//
// A row is about the host if it has a duration, and else about one device. It is a varint with a
// bit for each number that it has, and then those numbers as zigzag varints, in the order below.
#pragma once

#include <array>
#include <vector>

#include "otlp/encoder.h"

namespace gputrail::otlp {

// Sums that wrap, as the times of a damaged ring or a made-up trace can be anything.
inline int64_t plus(int64_t a, int64_t b) { return static_cast<uint64_t>(a) + b; }
inline int64_t minus(int64_t a, int64_t b) { return static_cast<uint64_t>(a) - b; }

struct StepRow {
  // schemas/store/rows.py describes these, under the names of kColumns.
  enum Number {
    kStart,
    kStep,
    kLastStep,
    kStepCount,
    kDuration,
    kMaxDuration,
    kData,
    kForward,
    kBackward,
    kOptimizer,
    kCheckpoint,
    kEvaluation,
    kGc,
    kCompile,
    kOther,
    kRankWait,
    kDataWait,
    kForwardWait,
    kBackwardWait,
    kOptimizerWait,
    kCheckpointWait,
    kEvaluationWait,
    kCpu,
    kRunQueue,
    kThrottled,
    kResident,
    kDevice,
    kFirst,
    kLast,
    kLeadIn,
    kBusy,
    kCompute,
    kComm,
    kExposedComm,
    kMemcpy,
    kExposedMemcpy,
    kGraph,
    kIdleLate,
    kIdleWaiting,
    kIdleOther,
    kLacksWork,
    kNumbers
  };
  static constexpr std::string_view kColumns[kNumbers] = {"start_ns",
                                                          "step",
                                                          "last_step",
                                                          "step_count",
                                                          "duration_ns",
                                                          "max_duration_ns",
                                                          "data_ns",
                                                          "forward_ns",
                                                          "backward_ns",
                                                          "optimizer_ns",
                                                          "checkpoint_ns",
                                                          "evaluation_ns",
                                                          "gc_ns",
                                                          "compile_ns",
                                                          "other_ns",
                                                          "rank_wait_ns",
                                                          "data_wait_ns",
                                                          "forward_wait_ns",
                                                          "backward_wait_ns",
                                                          "optimizer_wait_ns",
                                                          "checkpoint_wait_ns",
                                                          "evaluation_wait_ns",
                                                          "cpu_ns",
                                                          "run_queue_ns",
                                                          "throttled_ns",
                                                          "rss_bytes",
                                                          "device",
                                                          "first_ns",
                                                          "last_ns",
                                                          "lead_in_ns",
                                                          "busy_ns",
                                                          "compute_ns",
                                                          "comm_ns",
                                                          "min_exposed_comm_ns",
                                                          "memcpy_ns",
                                                          "exposed_memcpy_ns",
                                                          "graph_ns",
                                                          "idle_late_ns",
                                                          "idle_waiting_ns",
                                                          "idle_other_ns",
                                                          "lacks_work"};

  StepRow() { numbers.fill(kAbsent); }

  int64_t& operator[](size_t which) { return numbers[which]; }
  int64_t operator[](size_t which) const { return numbers[which]; }
  bool has(size_t which) const { return numbers[which] != kAbsent; }

  // Whether it has a start, and no negative time where one would make no sense.
  bool is_valid() const;

  void write(Writer& out) const;
  static StepRow read(Reader& in);  // throws Malformed

  std::array<int64_t, kNumbers> numbers;
};

}  // namespace gputrail::otlp
