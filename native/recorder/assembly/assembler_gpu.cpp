// The assembler's part in GPU work: it notes where each launch was made, and gives that place to
// the work when it is reported. The two meet by id, since the GPU's clock cannot be trusted for it.
#include "recorder/assembly/assembler.h"
#include "recorder/ring/name_table.h"

namespace gputrail {

void Assembler::name_thread(Thread& thread, std::string_view name) {
  constexpr std::string_view kAutograd = "pt_autograd";
  thread.name = name;
  thread.batch = 0;  // its next span opens a scope with the new name
  thread.is_autograd |= name.substr(0, kAutograd.size()) == kAutograd;
}

// backward() launches the first gradient itself and then waits, so its caller is the thread that
// launched last. It stays the lender for as long as it waits in a range, whoever launches
// meanwhile.
OpenRange* Assembler::borrowed_range() {
  auto lender = threads_.find(lender_.stream);
  if (lender == threads_.end() || lender->second.last_record_ns != lender_.last_record_ns ||
      lender->second.stack.empty()) {
    lender = threads_.end();
    for (auto it = threads_.begin(); it != threads_.end(); ++it) {
      const int64_t latest = lender == threads_.end() ? 0 : lender->second.last_launch_ns;
      if (!it->second.is_autograd && it->second.last_launch_ns > latest) lender = it;
    }
    if (lender == threads_.end()) return nullptr;
    lender_ = {lender->first, lender->second.last_record_ns};
  }
  return innermost(lender->second, lender->second.last_launch_parent);
}

Place Assembler::place_in(const OpenRange* range, Thread& thread, const Record& record) {
  Place place;
  // Stream time belongs to its range, whatever span is current when that ends.
  const bool own = record.slot.type() == RecordType::kStreamRange;
  const SpanIds above = parent_of(own ? SpanIds{} : current_span(thread), range);
  place.parent_span_id = above.span_id;
  place.trace_id_high = above.trace_id_high;
  place.trace_id_low = above.trace_id_low;
  if (range != nullptr) place.path = range->path;
  place.capture = capture_of(thread, range);
  place.stream = record.stream;
  place.thread_id = static_cast<int32_t>(record.thread_id);
  place.step = thread.step;
  return place;
}

void Assembler::locate(otlp::Span& span, const Place* place) {
  span.trace_id_high = facts_.trace_id_high;
  span.trace_id_low = span.span_id = ++facts_.last_span_id;
  if (place == nullptr) return;
  if (place->parent_span_id != 0) {
    span.trace_id_high = place->trace_id_high;
    span.trace_id_low = place->trace_id_low;
  }
  span.parent_span_id = place->parent_span_id;
  span.capture = place->capture;
  span.step = place->step;
  span.path = paths_.text(place->path);
}

void Assembler::note_launch(Thread& thread, const Record& record, int64_t now_ns) {
  const Token parent = record.payload.detail.parent;
  OpenRange* const range = innermost(thread, parent);
  Place place = place_in(range, thread, record);
  place.keep = decide(thread, range, place.capture, /*is_gpu_work=*/true);
  place.period = budget_.period();
  launches_.add(record.slot.value(), place, record.slot.type() == RecordType::kGraphLaunch);
  if (record.slot.type() == RecordType::kTransfer) return;  // which data loaders make too
  thread.last_launch_ns = now_ns;
  thread.last_launch_parent = parent;
}

void Assembler::note_stream_range(Thread& thread, const Record& record) {
  const OpenRange* const range = find(thread, record.slot.value());
  if (range == nullptr) return;
  Place place = place_in(range, thread, record);
  place.step = range->step;
  place.capture = range->capture;
  place.keep = range->keep;
  place.period = range->period;
  stream_ranges_.add(record.payload.detail.address, place, /*is_graph=*/false);
}

void Assembler::add_call(Thread& thread, const Record& record, int64_t now_ns) {
  const Detail& detail = record.payload.detail;
  OpenRange* const range = innermost(thread, detail.parent);
  const Place place = place_in(range, thread, record);
  const int64_t start_ns = std::min(timebase_.to_ns(detail.number), now_ns);
  otlp::Span span;
  locate(span, &place);
  span.kind = otlp::Kind::kRuntime;
  span.name = NameTable::read(names_, record.slot.value());
  span.start_ns = static_cast<uint64_t>(start_ns) + timebase_.wall_offset_ns();
  span.duration_ns = static_cast<uint64_t>(now_ns) - start_ns;
  span.correlation_id = detail.address;
  if (!record.payload.text.empty()) span.error = record.payload.text;
  const Keep keep = decide(thread, range, place.capture, /*is_gpu_work=*/true);
  store(thread, span,
        {place.stream, place.thread_id, static_cast<NameId>(record.slot.value()), place.path,
         budget_.period()},
        keep);
}

void Assembler::add_gpu_work(const Record& record) {
  const Detail& detail = record.payload.detail;
  otlp::Span span;
  span.kind = static_cast<otlp::Kind>(record.slot.value() % static_cast<int>(otlp::Kind::kSample));
  const bool is_range = span.kind == otlp::Kind::kGpuRange;
  const Place* const place = (is_range ? stream_ranges_ : launches_).claim(detail.parent);
  locate(span, place);
  span.name = record.payload.text;
  span.start_ns = detail.address;
  span.duration_ns = detail.number;
  span.attributes = record.payload.attributes;
  if (detail.device != kNoDevice) span.device = detail.device;
  if (!is_range && detail.parent != 0) span.correlation_id = detail.parent;

  const auto launcher = place != nullptr ? threads_.find(place->stream) : threads_.end();
  otlp::Thread& thread = launcher != threads_.end() ? launcher->second : no_thread_;
  if (place != nullptr && launcher == threads_.end()) span.thread_id = place->thread_id;

  Origin origin;
  Keep keep;
  if (place != nullptr) {
    origin = {place->stream, place->thread_id, Origin::kNone, place->path, place->period};
    keep = place->keep;
  } else {
    span.capture = in_timed_capture() ? timed_.id : facts_.capture;
    keep = decide(Thread(), nullptr, span.capture, /*is_gpu_work=*/true);
    origin.period = budget_.period();
  }
  if (!otlp::has_duration(span.kind)) return store_instant(thread, span);
  if (keep == Keep::kRaw && budget_.is_spent(facts_.last_record_ns)) keep = Keep::kFolded;
  if (keep == Keep::kFolded && claims_late_gpu_work(span)) keep = Keep::kCaptured;
  store(thread, span, origin, keep);
}

}  // namespace gputrail
