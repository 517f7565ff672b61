#include "recorder/budget/folding.h"

namespace gputrail {
namespace {

// Reads as much of an application's span as a summary needs. Returns nothing if its times are bad.
std::optional<otlp::Span> read_for_summary(std::string_view fields) {
  otlp::Span span;
  span.kind = otlp::Kind::kSpan;
  uint64_t start = 0, end = 0;
  for (otlp::Reader in(fields); in.more();) {
    const uint32_t tag = in.tag();
    if (tag == otlp::span::kName) {
      span.name = in.bytes();
    } else if (tag == otlp::span::kStart || tag == otlp::span::kEnd) {
      (tag == otlp::span::kStart ? start : end) = in.plain<uint64_t>();
    } else if (tag == otlp::span::kStatus) {
      if (otlp::read_status(in.bytes()).code == otlp::status::kCodeError) span.error = "";
    } else {
      in.skip(tag);
    }
  }
  if (start == 0 || start > end || end > INT64_MAX) return std::nullopt;
  span.start_ns = start;
  span.duration_ns = end - start;
  return span;
}

}  // namespace

// Each cycle's first steps are raw, as many as the budget allows. So all ranks keep the same ones.
void Folding::begin_step(int64_t step, int64_t now_ns) {
  const bool is_raw = cycles_.begins_one(step, now_ns) ||
                      (step_.keep == Keep::kRaw && !budget_.is_overdrawn(now_ns));
  step_ = {step, now_ns, is_raw ? Keep::kRaw : Keep::kFolded};
}

Keep Folding::decide(int64_t step, OpenRange* parent, bool is_captured, int64_t now_ns) {
  if (!budget_.has_limit()) return Keep::kRaw;
  if (step != step_.number && step != kNoStep) begin_step(step, now_ns);

  Keep keep;
  if (is_captured) {
    keep = Keep::kCaptured;
  } else if (step != kNoStep && now_ns - step_.start_ns < Budget::kLongestUnitNs) {
    keep = budget_.within_unit(step_.keep, now_ns);
  } else if (parent != nullptr && parent->keep != Keep::kCaptured &&
             now_ns - parent->start_ns < Budget::kLongestUnitNs) {
    keep = budget_.within_unit(parent->keep, now_ns);
  } else {
    keep = budget_.for_new_unit(now_ns);
  }
  if (keep == Keep::kFolded) return keep;
  for (; parent && parent->keep == Keep::kFolded; parent = parent->parent()) {
    parent->keep = Keep::kRaw;
  }
  return keep;
}

void Folding::store(otlp::Thread& thread, const otlp::Span& span, const Origin& origin, Keep keep,
                    int64_t now_ns) {
  if (keep == Keep::kFolded && folds_.add(span, origin)) return;
  if (keep != Keep::kCaptured) budget_.spend(now_ns);
  if (!pressure_.is_high() || span.unfinished || !folds_.add_copied(span, origin)) {
    return encoder_.add(thread, span);
  }
  otlp::Span copy = span;
  copy.folded = true;
  copies_.add(thread, copy, /*events=*/0);
}

void Folding::store_instant(otlp::Thread& thread, const otlp::Span& span) {
  if (!instants_.keeps(span, pressure_.has_room_for_instants())) {
    ++(otlp::has_duration(span.kind) ? rationed_.with_durations : rationed_.instants);
    return;
  }
  if (!pressure_.is_high()) {
    const size_t before = encoder_.size();
    encoder_.add(thread, span);
    return pressure_.spend_on_instants(encoder_.size() - before);
  }
  // It waits for the summaries, as a batch for each second's few would take a whole disk block.
  otlp::Writer written;
  otlp::Encoder::write(written, span);
  otlp::put_thread(written, otlp::span::kAttribute, thread.id, thread.name);
  held_.push_back({1, std::string(written.view())});
  held_bytes_ += written.size();
  pressure_.spend_on_instants(written.size());
}

void Folding::store_application_span(const otlp::Thread& thread, std::string_view scope,
                                     std::string_view span) {
  const auto summed = pressure_.is_high() ? read_for_summary(span) : std::nullopt;
  if (!summed || !folds_.add_copied(*summed, {})) return encoder_.add_encoded(thread, scope, span);
  otlp::Writer copy;
  copy.raw(span);
  otlp::put_bool(copy, otlp::span::kAttribute, otlp::key::kFolded, true);
  copies_.add_encoded(thread, scope, copy.view(), /*events=*/0);
}

void Folding::release(const Complete& complete, const AfterEach& after_each) {
  for (; !held_.empty(); after_each()) {
    encoder_.add_written(no_thread_, held_.back().fields, held_.back().events);
    held_.pop_back();
  }
  held_bytes_ = 0;
  for (; !folds_.empty(); after_each()) {
    folds_.release_one([&](otlp::Span& span, const Origin& origin, size_t events) {
      const bool is_recalled = recall_ && span.span_id != 0 && span.capture == 0 &&
                               span.start_ns + span.duration_ns >= recall_->from_ns;
      if (is_recalled) span.capture = recall_->capture;
      encoder_.add(complete(span, origin), span, events);
    });
  }
}

int64_t Folding::schedule_recall(uint64_t capture, int64_t from_ns, int64_t now_ns) {
  recall_ = {capture, std::max(from_ns, std::min(folds_.history().complete_since_ns(), now_ns))};
  return recall_->from_ns;
}

// These executions are in summaries too, so they are marked, and are not counted as events.
void Folding::recall(const Complete& complete, const AfterEach& after_each) {
  release(complete, after_each);  // for each node's slowest, which is not in the history
  const Recall recall = *std::exchange(recall_, std::nullopt);
  folds_.history().take_all([&](otlp::Span& span, const Origin& origin) {
    if (span.start_ns + span.duration_ns < recall.from_ns) return;
    span.folded = true;
    if (span.capture == 0) span.capture = recall.capture;
    (pressure_.is_high() ? copies_ : encoder_).add(complete(span, origin), span, /*events=*/0);
    after_each();
  });
}

void Folding::save(otlp::Writer& out, const Complete& complete) {
  for (const HeldSpan& held : held_) {
    out.varint(held.events);
    out.bytes(held.fields);
  }
  otlp::Writer written;
  folds_.visit_all([&](otlp::Span& span, const Origin& origin, size_t events) {
    complete(span, origin);
    if (origin.thread_id != 0) span.thread_id = origin.thread_id;
    written.truncate(0);
    otlp::Encoder::write(written, span);
    out.varint(events);
    out.bytes(written.view());
  });
  out.varint(0);
}

void Folding::restore(otlp::Reader& in) {
  while (const uint64_t events = in.varint()) {
    const std::string_view fields = in.bytes();
    if (events > UINT32_MAX || fields.size() > otlp::kMaxEncodedSpanBytes) {
      otlp::Reader::fail("its checkpoint is damaged");
    }
    held_.push_back({events, std::string(fields)});
  }
}

}  // namespace gputrail
