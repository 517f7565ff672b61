// The assembler's part in spans that were timed by their source, such as a compile and its stages.
#include <cstring>

#include "recorder/assembly/assembler.h"

namespace gputrail {

void Assembler::add_timed(Thread& thread, const Record& record) {
  const Payload& payload = record.payload;
  TimedIds ids;
  if (payload.text.size() < sizeof ids) return;
  std::memcpy(&ids, payload.text.data(), sizeof ids);

  const Place place = place_in(innermost(thread, payload.detail.parent), thread, record);
  otlp::Span span;
  locate(span, &place);
  span.span_id = ids.span;
  if (place.parent_span_id == 0) span.trace_id_low = ids.root;
  if (ids.parent != 0) span.parent_span_id = ids.parent;
  span.step = otlp::kAbsent;  // the one in which it began is among its attributes
  span.kind = static_cast<otlp::Kind>(record.slot.value() % static_cast<int>(otlp::Kind::kMarker));
  span.name = payload.text.substr(sizeof ids);
  span.start_ns = payload.detail.address + timebase_.wall_offset_ns();
  span.duration_ns = payload.detail.number;
  span.attributes = payload.attributes;
  store_instant(thread, span);  // its reports read raw spans, so a summary would be of no use
}

}  // namespace gputrail
