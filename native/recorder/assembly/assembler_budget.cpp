// The assembler's part in the event budget: it decides, as an execution begins or is launched,
// whether it will be raw, and sends the summaries of the others.
#include "recorder/assembly/assembler.h"
#include "recorder/ring/name_table.h"

namespace gputrail {

Keep Assembler::decide(const Thread& thread, OpenRange* parent, uint64_t capture,
                       bool is_gpu_work) {
  if (!budget_.has_limit()) return Keep::kRaw;
  const int64_t now_ns = facts_.last_record_ns;
  if (thread.step != step_.number && thread.step != kNoStep) {
    step_ = {thread.step, now_ns, budget_.for_new_unit(now_ns)};
  }

  Keep keep;
  if (capture != 0 && is_kept_raw(capture, is_gpu_work)) {
    keep = Keep::kCaptured;
  } else if (thread.step != kNoStep && now_ns - step_.start_ns < Budget::kLongestUnitNs) {
    keep = budget_.within_unit(step_.keep, now_ns);
  } else if (parent != nullptr && parent->keep != Keep::kCaptured &&
             now_ns - parent->start_ns < Budget::kLongestUnitNs) {
    keep = budget_.within_unit(parent->keep, now_ns);
  } else {
    keep = budget_.for_new_unit(now_ns);
  }
  // What is raw has its parents.
  for (; keep != Keep::kFolded && parent && parent->keep == Keep::kFolded;
       parent = parent->parent()) {
    parent->keep = Keep::kRaw;
  }
  return keep;
}

// What begin() and end() would do with a range that has nothing inside it, without opening it. Most
// ranges are such when they come too fast to be kept. False if it needs more, and nothing was done.
bool Assembler::fold_leaf(Thread& thread, const Record& record, int64_t start_ns) {
  if (!budget_.has_limit() || facts_.trigger != 0 || slow_ranges_.has_rules()) return false;
  OpenRange* const parent = innermost(thread, 0);
  if (capture_of(thread, parent) != 0 ||
      decide(thread, parent, 0, /*is_gpu_work=*/false) != Keep::kFolded) {
    return false;
  }
  const auto name = static_cast<NameId>(record.slot.value());
  const PathId path = paths_.known_child(parent ? parent->path : PathTable::kRoot, name);
  const int64_t end_ns = timebase_.to_ns(record.end->ticks);
  if (path == PathTable::kRoot || end_ns - start_ns >= Budget::kLongestUnitNs) return false;

  const SpanIds above = parent_of(current_span(thread), parent);
  otlp::Span span;
  span.span_id = facts_.last_span_id + 1;
  span.parent_span_id = above.span_id;
  span.trace_id_high = above.span_id != 0 ? above.trace_id_high : facts_.trace_id_high;
  span.trace_id_low = above.span_id != 0 ? above.trace_id_low : span.span_id;
  span.start_ns = start_ns + timebase_.wall_offset_ns();
  span.duration_ns = end_ns - start_ns;
  span.step = thread.step;
  const auto thread_id = static_cast<int32_t>(thread.id);
  if (!folds_.add(span, {thread.stream, thread_id, name, path, budget_.period()})) return false;

  ++facts_.last_span_id;
  facts_.last_record_ns = thread.last_record_ns = end_ns;
  OpenRanges::add_ended_child(parent, span.duration_ns);
  return true;
}

void Assembler::store(otlp::Thread& thread, const otlp::Span& span, const Origin& origin,
                      Keep keep) {
  if (keep == Keep::kFolded && folds_.add(span, origin)) return;
  if (keep != Keep::kCaptured) budget_.spend(facts_.last_record_ns);
  if (!pressure_.is_high() || span.unfinished || !folds_.add_copied(span, origin)) {
    return encoder_.add(thread, span);
  }
  otlp::Span copy = span;
  copy.folded = true;
  copies_.add(thread, copy, /*events=*/0);
}

void Assembler::store_instant(otlp::Thread& thread, const otlp::Span& span) {
  if (!instants_.keeps(span, pressure_.has_room_for_instants())) {
    ++(otlp::has_duration(span.kind) ? rationed_.with_durations : rationed_.instants);
    return;
  }
  if (!pressure_.is_high()) {
    const size_t before = encoder_.size();
    encoder_.add(thread, span);
    return pressure_.spend_on_instants(encoder_.size() - before);
  }
  // A batch for each second's few would take a disk block each.
  otlp::Writer written;
  otlp::Encoder::write(written, span);
  if (thread.id != 0)
    otlp::put_int(written, otlp::span::kAttribute, otlp::key::kThreadId, thread.id);
  if (!thread.name.empty()) {
    otlp::put_string(written, otlp::span::kAttribute, otlp::key::kThreadName, thread.name);
  }
  held_.emplace_back(1, written.view());
  held_bytes_ += written.size();
  pressure_.spend_on_instants(written.size());
}

// For a span that was put aside. A summary has no ids and no thread.
otlp::Thread& Assembler::complete(otlp::Span& span, const Origin& origin) {
  if (span.span_id == 0) locate(span, nullptr);
  if (origin.name != Origin::kNone) span.name = NameTable::read(names_, origin.name);
  if (origin.path != Origin::kNone) span.path = paths_.text(origin.path);
  const auto found = threads_.find(origin.stream);
  if (origin.thread_id != 0 && found != threads_.end()) return found->second;
  if (origin.thread_id != 0) span.thread_id = origin.thread_id;
  return no_thread_;
}

void Assembler::release_folds(const std::function<void()>& after_each) {
  for (; !held_.empty(); after_each()) {
    const auto& [events, span] = held_.back();
    encoder_.add_written(no_thread_, span, events);
    held_.pop_back();
  }
  held_bytes_ = 0;
  for (; !folds_.empty(); after_each()) {
    folds_.release_one([&](otlp::Span& span, const Origin& origin, size_t events) {
      const bool is_recalled = must_recall() && span.span_id != 0 && span.capture == 0 &&
                               span.start_ns + span.duration_ns >= *recall_from_ns_;
      if (is_recalled) span.capture = triggered_.id;
      encoder_.add(complete(span, origin), span, events);
    });
  }
}

void Assembler::save_folds(otlp::Writer& out) {
  const auto save = [&](size_t events, std::string_view span) {
    out.varint(events);
    out.varint(span.size());
    out.raw(span);
  };
  for (const auto& [events, span] : held_) save(events, span);
  otlp::Writer written;
  folds_.visit_all([&](otlp::Span& span, const Origin& origin, size_t events) {
    if (span.span_id == 0) {  // from above the counter's range, as the counter is saved already
      span.trace_id_high = facts_.trace_id_high;
      span.trace_id_low = span.span_id = ~(facts_.last_span_id + out.size()) >> 1;
    }
    complete(span, origin);
    if (origin.thread_id != 0) span.thread_id = origin.thread_id;
    written.truncate(0);
    otlp::Encoder::write(written, span);
    save(events, written.view());
  });
  out.varint(0);
}

void Assembler::restore_folds(otlp::Reader& in) {
  while (const uint64_t events = in.varint()) {
    const std::string_view span = in.bytes();
    if (events > UINT32_MAX || span.size() > otlp::kMaxEncodedSpanBytes) {
      otlp::Reader::fail("its checkpoint is damaged");
    }
    held_.emplace_back(events, span);
  }
}

}  // namespace gputrail
