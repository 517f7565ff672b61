// Pairs records into spans: works out parents, paths, self time, memory, steps and captures.
#pragma once

#include <functional>
#include <unordered_map>
#include <utility>

#include "otlp/encoder.h"
#include "recorder/assembly/allocation_table.h"
#include "recorder/assembly/launch_table.h"
#include "recorder/assembly/open_ranges.h"
#include "recorder/budget/folds.h"
#include "recorder/budget/instant_filter.h"
#include "recorder/budget/pressure.h"
#include "recorder/capture/triggers.h"
#include "recorder/drain/ring_reader.h"

namespace gputrail {

uint64_t random_id();

// A change in a capture's state. The last two texts are JSON.
struct CaptureNote {
  uint64_t capture;
  int64_t time_ns;
  std::string_view mechanism, status, detail = {}, options = {}, not_collected = {};
  int64_t from_ns = 0;  // if it reaches back
};

class Assembler {
 public:
  // Spans go to `encoder`, and under high pressure to `copies`. Ids count up from a random base,
  // which compresses far better than random ids do.
  Assembler(const char* names, const Timebase& timebase, otlp::Encoder& encoder,
            otlp::Encoder& copies, Pressure& pressure);

  // Adds at most one span, and notes on captures.
  void apply(const Record& record);

  // Ranges that will never end become unfinished spans. `after_each` may seal the batch.
  void end_thread(uint64_t stream, const std::function<void()>& after_each);
  void end_process(const std::function<void()>& after_each);

  // Fills in the heartbeat's ids, time and open ranges.
  void describe(otlp::Heartbeat& heartbeat);

  // Without this, all is raw, as it is in a recovery.
  void set_limits(int64_t events_per_second, double trigger_seconds) {
    budget_.set_rate(events_per_second);
    trigger_interval_ns_ = static_cast<int64_t>(trigger_seconds * 1e9);
  }
  void set_rules(const std::vector<SlowRule>& rules) { slow_ranges_.set_rules(rules); }

  // After apply(), each of these two may be due, and adds any number of spans.
  bool must_release_folds() const { return folds_.full() || held_bytes_ >= kMaxHeldBytes; }
  void release_folds(const std::function<void()>& after_each);
  bool must_recall() const { return recall_from_ns_.has_value(); }
  void recall(const std::function<void()>& after_each);

  void fold_by_the_hour(bool is_hourly) { folds_.set_hourly(is_hourly); }

  // The events that were dropped for want of a ration since the last call.
  struct Rationed {
    uint64_t instants = 0, with_durations = 0;
  };
  Rationed take_rationed() { return std::exchange(rationed_, {}); }

  uint64_t programs_capture() const { return facts_.capture; }
  void begin_timed_capture(uint64_t capture, int64_t until_ns, bool keeps_gpu_work);
  void end_timed_capture() { timed_ = {}; }
  void note_capture(const CaptureNote& note);

  void missed_memory_event() { allocations_.missed_an_event(); }
  uint64_t ranges_refused() const { return facts_.ranges_refused; }

  void save(otlp::Writer& out);
  void restore(otlp::Reader& in);

 private:
  static constexpr size_t kMaxHeldBytes = 256 << 10;

  struct Thread : otlp::Thread {
    uint64_t stream = 0;
    int64_t step = kNoStep;
    RangeStack stack;
    bool is_autograd = false;  // it works for another thread, inside that one's ranges
    int64_t last_record_ns = 0, last_launch_ns = 0;
    Token last_launch_parent = 0;
    SpanIds current_span;
    std::string span_so_far;
  };

  // Saved in checkpoints as it is.
  struct Facts {
    uint64_t trace_id_high, last_span_id;
    int64_t last_record_ns = 0;
    uint64_t ranges_refused = 0;
    uint64_t capture = 0;
    uint64_t trigger = 0;  // a capture that waits for the next step, or for the next root range
    int64_t step_at_trigger = kNoStep, triggered_step = kNoStep;
  };

  Thread& thread_of(uint64_t stream, int64_t thread_id);
  OpenRange* find(Thread& thread, Token token);
  OpenRange* innermost(Thread& thread, Token parent);
  int64_t last_sign_of_life_ns() const;

  void begin(Thread& thread, const Record& record, int64_t now_ns);
  void end(Thread& thread, OpenRange& range, int64_t now_ns, otlp::Span& span);
  void add_leaf(Thread& thread, const Record& record, int64_t start_ns);
  void leave_unfinished(OpenRange& range);
  void amend(Thread& thread, const Record& record, int64_t now_ns);
  void add_instant(Thread& thread, const Record& record, int64_t now_ns);
  void track_memory(const Record& record, OpenRange* parent, otlp::Span& span);

  // In assembler_gpu.cpp.
  static void name_thread(Thread& thread, std::string_view name);
  OpenRange* borrowed_range();
  Place place_in(const OpenRange* range, Thread& thread, const Record& record);
  void locate(otlp::Span& span, const Place* place);
  void note_launch(Thread& thread, const Record& record, int64_t now_ns);
  void note_stream_range(Thread& thread, const Record& record);
  void add_call(Thread& thread, const Record& record, int64_t now_ns);
  void add_gpu_work(const Record& record);

  // In assembler_budget.cpp.
  Keep decide(const Thread& thread, OpenRange* parent, uint64_t capture, bool is_gpu_work);
  bool fold_leaf(Thread& thread, const Record& record, int64_t start_ns);
  void store(otlp::Thread& thread, const otlp::Span& span, const Origin& origin, Keep keep);
  void store_instant(otlp::Thread& thread, const otlp::Span& span);
  otlp::Thread& complete(otlp::Span& span, const Origin& origin);
  void save_folds(otlp::Writer& out);
  void restore_folds(otlp::Reader& in);

  // In assembler_captures.cpp.
  uint64_t capture_of(const Thread& thread, const OpenRange* parent);
  bool in_timed_capture() const { return facts_.last_record_ns < timed_.until_ns; }
  bool is_kept_raw(uint64_t capture, bool is_gpu_work);
  void set_capture(uint64_t capture);
  void on_trigger(uint64_t capture, int64_t step);
  void apply_rules(const Thread& thread, OpenRange& range, int64_t now_ns);
  void await_next_unit(uint64_t capture, int64_t step);
  void trigger(uint64_t capture, std::string_view mechanism, std::string detail, int64_t start_ns,
               TriggerLimit& limit);
  bool claims_late_gpu_work(otlp::Span& span);

  // In assembler_timed.cpp.
  void add_timed(Thread& thread, const Record& record);

  // In assembler_spans.cpp.
  static void note_current_span(Thread& thread, const Record& record);
  const SpanIds& current_span(const Thread& thread) const;
  static SpanIds parent_of(const SpanIds& current, const OpenRange* range);
  void add_span_part(Thread& thread, const Record& record);
  void save_spans(otlp::Writer& out);
  void restore_spans(otlp::Reader& in, const std::unordered_map<Token, OpenRange*>& ranges);

  const char* names_;
  const Timebase& timebase_;
  otlp::Encoder &encoder_, &copies_;
  Pressure& pressure_;
  Facts facts_;
  PathTable paths_;
  OpenRanges ranges_;
  AllocationTable allocations_;
  std::unordered_map<uint64_t, Thread> threads_;
  uint64_t last_stream_ = 0;
  Thread* last_thread_ = nullptr;

  // Too large for checkpoints: work that is recovered after a crash may have lost its place.
  LaunchTable launches_, stream_ranges_;
  otlp::Thread no_thread_;
  struct {
    uint64_t stream = 0;
    int64_t last_record_ns = 0;
  } lender_;

  Budget budget_;
  Folds folds_;
  // Spans that go out with the summaries: each with its events, and its fields.
  std::vector<std::pair<size_t, std::string>> held_;
  size_t held_bytes_ = 0;
  InstantFilter instants_;
  Rationed rationed_;
  struct {
    int64_t number = kNoStep, start_ns = 0;
    Keep keep = Keep::kRaw;
  } step_;

  struct TimedCapture {  // saved in checkpoints as it is
    uint64_t id = 0;
    int64_t until_ns = INT64_MIN;
    uint64_t keeps_gpu_work = 0;
  } timed_;
  struct {
    uint64_t id = 0, by_rule = 0;
    int64_t at_ns = 0, raw_left = 0;
  } triggered_;
  std::optional<int64_t> recall_from_ns_;
  SlowRanges slow_ranges_;
  TriggerLimit called_, by_rules_;
  int64_t trigger_interval_ns_ = 0;
};

}  // namespace gputrail
