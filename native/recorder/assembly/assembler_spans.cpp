// The assembler's part in the application's own OpenTelemetry spans: it passes them on, and gives
// each event the nearer of two parents, the range around it and the span that is current.
#include "recorder/assembly/assembler.h"

namespace gputrail {
namespace {

// As much of an application's span as a summary needs. Nothing if it has no usable start.
std::optional<otlp::Span> for_a_summary(std::string_view fields) {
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
      for (otlp::Reader status(in.bytes()); status.more();) {
        if (const uint32_t field = status.tag(); field != otlp::status::kCode) {
          status.skip(field);
        } else if (status.varint() == otlp::status::kCodeError) {
          span.error = "";
        }
      }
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

void Assembler::note_current_span(Thread& thread, const Record& record) {
  const Detail& detail = record.payload.detail;
  thread.current_span = {detail.address, static_cast<uint64_t>(detail.number), detail.parent};
}

const SpanIds& Assembler::current_span(const Thread& thread) const {
  if (thread.is_autograd && thread.current_span.span_id == 0 && thread.stack.empty()) {
    const auto lender = threads_.find(lender_.stream);
    if (lender != threads_.end()) return lender->second.current_span;
  }
  return thread.current_span;
}

// A span that was current already when the range began is outside it. Any other is inside.
SpanIds Assembler::parent_of(const SpanIds& current, const OpenRange* range) {
  if (range == nullptr || (current.span_id != 0 && current != range->within)) return current;
  return {range->trace_id_high, range->trace_id_low, range->span_id};
}

// A span whose later parts found no room was counted as dropped; the next one replaces it.
void Assembler::add_span_part(Thread& thread, const Record& record) {
  const Payload& part = record.payload;
  std::string& span = thread.span_so_far;
  if (part.detail.address == 0) span.clear();
  if (part.detail.address != span.size() ||
      span.size() + part.text.size() > otlp::kMaxEncodedSpanBytes) {
    return;
  }
  span += part.text;
  if (record.slot.value() == 0) return;
  const auto summed = pressure_.is_high() ? for_a_summary(span) : std::nullopt;
  if (summed && folds_.add_copied(*summed, {})) {
    otlp::Writer mark;
    otlp::put_bool(mark, otlp::span::kAttribute, otlp::key::kFolded, true);
    copies_.add_encoded(thread, part.attributes, span.append(mark.view()), /*events=*/0);
  } else {
    encoder_.add_encoded(thread, part.attributes, span);
  }
  span.clear();
}

void Assembler::save_spans(otlp::Writer& out) {
  for (const auto& [stream, thread] : threads_) {
    if (thread.current_span.span_id == 0 && thread.span_so_far.empty()) continue;
    out.varint(1);
    out.plain(stream);
    out.plain(thread.current_span);
    out.varint(thread.span_so_far.size());
    out.raw(thread.span_so_far);
  }
  out.varint(0);
  ranges_.for_each([&](const OpenRange& range) {
    if (range.within.span_id == 0) return;
    out.varint(range.token);
    out.plain(range.trace_id_high);
    out.plain(range.within);
  });
  out.varint(0);
}

void Assembler::restore_spans(otlp::Reader& in,
                              const std::unordered_map<Token, OpenRange*>& ranges) {
  for (const auto& entry : ranges) entry.second->trace_id_high = facts_.trace_id_high;
  if (!in.more()) return;  // an earlier gputrail's checkpoint ends here
  while (in.varint() != 0) {
    Thread& thread = threads_[in.plain<uint64_t>()];
    thread.current_span = in.plain<SpanIds>();
    thread.span_so_far = in.bytes().substr(0, otlp::kMaxEncodedSpanBytes);
  }
  while (const Token token = in.varint()) {
    const auto found = ranges.find(token);
    if (found == ranges.end()) otlp::Reader::fail("its checkpoint is damaged");
    found->second->trace_id_high = in.plain<uint64_t>();
    found->second->within = in.plain<SpanIds>();
  }
}

}  // namespace gputrail
