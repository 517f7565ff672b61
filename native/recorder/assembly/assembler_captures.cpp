// The assembler's part in captures: which one an event belongs to, what a trigger brings back, and
// the notes from which the `captures` view is made.
#include <utility>

#include "recorder/assembly/assembler.h"

namespace gputrail {
namespace {

constexpr int64_t kBeforeTriggerNs = 2 * kSecondNs;
constexpr int64_t kLateGpuWorkNs = kSecondNs;  // for work that was launched before the trigger
constexpr int64_t kMostRawAfterTrigger = 1'000'000;

}  // namespace

// The program's own capture comes first: it must not change because someone else is looking.
uint64_t Assembler::capture_of(const Thread& thread, const OpenRange* parent) {
  if (facts_.capture != 0) return facts_.capture;
  if (facts_.trigger != 0 && facts_.step_at_trigger != kNoStep) {
    if (facts_.triggered_step == kNoStep && thread.step != facts_.step_at_trigger) {
      facts_.triggered_step = thread.step;
    }
    if (thread.step != kNoStep && thread.step == facts_.triggered_step) return facts_.trigger;
    if (thread.step != facts_.step_at_trigger) facts_.trigger = 0;  // a step's number may recur
  }
  if (parent != nullptr && parent->children_inherit_capture) return parent->capture;
  return in_timed_capture() ? timed_.id : 0;
}

bool Assembler::is_kept_raw(uint64_t capture, bool is_gpu_work) {
  if (capture == facts_.capture) return true;
  if (in_timed_capture() && (!is_gpu_work || timed_.keeps_gpu_work)) return true;
  return capture == triggered_.id && --triggered_.raw_left >= 0;
}

void Assembler::set_capture(uint64_t capture) {
  const int64_t now_ns = facts_.last_record_ns + timebase_.wall_offset_ns();
  if (facts_.capture != 0) note_capture({facts_.capture, now_ns, "api", "complete"});
  if (capture != 0) note_capture({capture, now_ns, "api", "running"});
  facts_.capture = capture;
}

void Assembler::begin_timed_capture(uint64_t capture, int64_t until_ns, bool keeps_gpu_work) {
  timed_ = {capture, until_ns, keeps_gpu_work};
}

void Assembler::await_next_unit(uint64_t capture, int64_t step) {
  facts_.trigger = capture;
  facts_.step_at_trigger = step;
  facts_.triggered_step = kNoStep;
}

// Past the limit the next step still gets the id, as the caller expects, but within the budget.
void Assembler::on_trigger(uint64_t capture, int64_t step) {
  const int64_t now_ns = facts_.last_record_ns;
  await_next_unit(capture, step);
  if (called_.allows(now_ns, trigger_interval_ns_)) {
    trigger(capture, "trigger", "", now_ns, called_);
  } else if (called_.refused == 1) {
    note_capture({capture, now_ns + timebase_.wall_offset_ns(), "trigger", "rate_limited"});
  }
}

// Inside another capture all is raw already, and its profilers may be what is slow.
void Assembler::apply_rules(const Thread& thread, OpenRange& range, int64_t now_ns) {
  const auto finding =
      slow_ranges_.judge(range.name, std::max<int64_t>(now_ns - range.start_ns, 0));
  if (!finding || facts_.capture != 0 || in_timed_capture()) return;
  if (triggered_.at_ns > range.start_ns || !by_rules_.allows(now_ns, trigger_interval_ns_)) return;
  const uint64_t capture = (facts_.trace_id_high ^ ++facts_.last_span_id * 0x9e3779b97f4a7c15) | 1;
  if (range.capture == 0) range.capture = capture;
  for (OpenRange* open = &range; open != nullptr; open = open->parent()) {
    if (open->keep == Keep::kFolded) open->keep = Keep::kRaw;
  }
  if (facts_.trigger == 0 || facts_.trigger == triggered_.by_rule) {
    await_next_unit(triggered_.by_rule = capture, thread.step);
  }
  trigger(capture, "rule", finding->describe(), range.start_ns, by_rules_);
}

void Assembler::trigger(uint64_t capture, std::string_view mechanism, std::string detail,
                        int64_t start_ns, TriggerLimit& limit) {
  const int64_t now_ns = facts_.last_record_ns;
  if (const uint64_t refused = std::exchange(limit.refused, 0)) {
    detail += (detail.empty() ? "" : "; ") + std::to_string(refused) +
              " trigger(s) since the last were over the rate limit";
  }
  triggered_.id = capture;
  triggered_.at_ns = now_ns;
  triggered_.raw_left = kMostRawAfterTrigger;
  CaptureNote note{capture, now_ns + timebase_.wall_offset_ns(), mechanism, "triggered", detail};
  note.from_ns = std::min(start_ns, now_ns - kBeforeTriggerNs) + timebase_.wall_offset_ns();
  note.from_ns = std::max(note.from_ns, std::min(folds_.history().complete_since_ns(), note.time_ns));
  recall_from_ns_ = note.from_ns;
  note_capture(note);
}

bool Assembler::claims_late_gpu_work(otlp::Span& span) {
  if (triggered_.id == 0 || facts_.last_record_ns - triggered_.at_ns > kLateGpuWorkNs ||
      span.start_ns > triggered_.at_ns + timebase_.wall_offset_ns() || --triggered_.raw_left < 0) {
    return false;
  }
  if (span.capture == 0) span.capture = triggered_.id;
  return true;
}

// These are in summaries too, so they are marked, and are not counted as events.
void Assembler::recall(const std::function<void()>& after_each) {
  release_folds(after_each);  // for the slowest, which are not in the history
  const int64_t from_ns = *std::exchange(recall_from_ns_, std::nullopt);
  folds_.history().take_all([&](otlp::Span& span, const Origin& origin) {
    if (span.start_ns + span.duration_ns < from_ns) return;
    span.folded = true;
    if (span.capture == 0) span.capture = triggered_.id;
    (pressure_.is_high() ? copies_ : encoder_).add(complete(span, origin), span, /*events=*/0);
    after_each();
  });
}

void Assembler::note_capture(const CaptureNote& note) {
  otlp::Writer attributes;
  const auto put = [&](std::string_view key, std::string_view text) {
    if (!text.empty()) otlp::put_string(attributes, otlp::span::kAttribute, key, text);
  };
  put("mechanism", note.mechanism), put("status", note.status), put("detail", note.detail);
  put("options", note.options), put("not_collected", note.not_collected);
  if (note.from_ns != 0) otlp::put_int(attributes, otlp::span::kAttribute, "from_ns", note.from_ns);
  otlp::Span span;
  locate(span, nullptr);
  span.kind = otlp::Kind::kMarker;
  span.name = otlp::kCaptureNote;
  span.capture = note.capture;
  span.start_ns = note.time_ns;
  span.attributes = attributes.view();
  encoder_.add(no_thread_, span, /*events=*/0);
}

}  // namespace gputrail
