// Pairs records into spans: works out parents, paths, self time, memory, steps and captures.
#pragma once

#include <functional>
#include <unordered_map>

#include "otlp/encoder.h"
#include "recorder/allocation_table.h"
#include "recorder/launch_table.h"
#include "recorder/open_ranges.h"
#include "recorder/ring_reader.h"

namespace gputrail {

uint64_t random_id();

class Assembler {
 public:
  // Spans go to `encoder`. Ids count up from a random base, which compresses far better than
  // random ids do.
  Assembler(const char* names, const Timebase& timebase, otlp::Encoder& encoder);

  // Adds at most one span.
  void apply(const Record& record);

  // Ranges that will never end become unfinished spans. `after_each` may seal the batch.
  void end_thread(uint64_t stream, const std::function<void()>& after_each);
  void end_process(const std::function<void()>& after_each);

  // Fills in the heartbeat's ids, time and open ranges.
  void describe(otlp::Heartbeat& heartbeat);

  void missed_memory_event() { allocations_.missed_an_event(); }
  uint64_t ranges_refused() const { return facts_.ranges_refused; }

  void save(otlp::Writer& out);
  void restore(otlp::Reader& in);

 private:
  struct Thread : otlp::Thread {
    int64_t step = kNoStep;
    RangeStack stack;
    bool borrows = false;  // it works for another thread, inside that one's ranges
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
  uint64_t capture_of(const Thread& thread, const OpenRange* parent);
  int64_t last_sign_of_life_ns() const;

  void begin(Thread& thread, const Record& record, int64_t now_ns);
  void end(Thread& thread, OpenRange& range, int64_t now_ns, otlp::Span& span);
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

  // In assembler_spans.cpp.
  static void note_current_span(Thread& thread, const Record& record);
  const SpanIds& current_span(const Thread& thread) const;
  static SpanIds parent_of(const SpanIds& current, const OpenRange* range);
  void add_span_part(Thread& thread, const Record& record);
  void save_spans(otlp::Writer& out);
  void restore_spans(otlp::Reader& in, const std::unordered_map<Token, OpenRange*>& ranges);

  const char* names_;
  const Timebase& timebase_;
  otlp::Encoder& encoder_;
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
};

}  // namespace gputrail
