// Decides which executions are raw and which are folded, and writes each span in that form.
//
// Spans go to `encoder`. Under high pressure, executions go there only as summaries, and their raw
// spans go to `copies`.
#pragma once

#include <utility>

#include "recorder/assembly/open_ranges.h"
#include "recorder/budget/folds.h"
#include "recorder/budget/instant_filter.h"
#include "recorder/budget/pressure.h"
#include "recorder/budget/step_cycles.h"

namespace gputrail {

class Folding {
 public:
  // Gives a span that was put aside its name, path and any missing ids, and returns its thread.
  using Complete = std::function<otlp::Thread&(otlp::Span&, const Origin&)>;
  // Is called after each span is written, and may seal the batch.
  using AfterEach = std::function<void()>;

  // The events that were dropped because the spool is filling.
  struct Rationed {
    uint64_t instants = 0, with_durations = 0;
  };

  Folding(otlp::Encoder& encoder, otlp::Encoder& copies, Pressure& pressure)
      : encoder_(encoder), copies_(copies), pressure_(pressure) {}

  // Until a rate is set all is raw, as it is in a recovery.
  void set_rate(int64_t events_per_second) { budget_.set_rate(events_per_second); }
  void set_hourly(bool is_hourly) { folds_.set_hourly(is_hourly); }
  const Budget& budget() const { return budget_; }

  // Decides as an execution begins or is launched. If it is to be raw, its parents become so too.
  Keep decide(int64_t step, OpenRange* parent, bool is_captured, int64_t now_ns);

  // Returns false, having done nothing, for a span that no summary can stand for.
  bool fold(const otlp::Span& span, const Origin& origin) { return folds_.add(span, origin); }

  void store(otlp::Thread& thread, const otlp::Span& span, const Origin& origin, Keep keep,
             int64_t now_ns);
  // These two are outside the budget, and give way only to pressure.
  void store_instant(otlp::Thread& thread, const otlp::Span& span);
  void store_application_span(const otlp::Thread& thread, std::string_view scope,
                              std::string_view span);
  Rationed take_rationed() { return std::exchange(rationed_, {}); }

  // Writes the summaries, and the spans that wait for them.
  bool must_release() const { return folds_.full() || held_bytes_ >= kMaxHeldBytes; }
  void release(const Complete& complete, const AfterEach& after_each);

  // A recall writes the newest folded executions raw after all, for a trigger. Scheduling one
  // returns how far back it can really reach. Its times are on the wall clock.
  int64_t schedule_recall(uint64_t capture, int64_t from_ns, int64_t now_ns);
  bool must_recall() const { return recall_.has_value(); }
  void recall(const Complete& complete, const AfterEach& after_each);

  // A checkpoint holds the spans that release() would write now.
  void save(otlp::Writer& out, const Complete& complete);
  void restore(otlp::Reader& in);

 private:
  static constexpr size_t kMaxHeldBytes = 256 << 10;

  struct HeldSpan {
    size_t events;
    std::string fields;
  };
  struct Recall {
    uint64_t capture;
    int64_t from_ns;
  };

  void begin_step(int64_t step, int64_t now_ns);

  otlp::Encoder &encoder_, &copies_;
  Pressure& pressure_;
  Budget budget_;
  StepCycles cycles_;
  struct {
    int64_t number = kNoStep, start_ns = 0;
    Keep keep = Keep::kRaw;
  } step_;
  Folds folds_;
  std::optional<Recall> recall_;
  std::vector<HeldSpan> held_;
  size_t held_bytes_ = 0;
  otlp::Thread no_thread_;  // for the held spans, which name their threads themselves
  InstantFilter instants_;
  Rationed rationed_;
};

}  // namespace gputrail
