#include "recorder/budget/history.h"

#include <new>

namespace gputrail {
namespace {

// Each is aligned, so that it can be built where it is to lie.
size_t padding_after(const Packed& packed) {
  return -size_t{0u + packed.name_size + packed.attributes_size + packed.error_size} %
         alignof(Packed);
}

}  // namespace

void Packed::write(otlp::Writer& out, const otlp::Span& span, const Origin& origin) {
  const std::string_view name = origin.name == Origin::kNone ? span.name : "";
  const std::string_view error = span.error.value_or("");
  const Packed* const packed = new (out.extend(sizeof(Packed)))
      Packed{span.trace_id_high,
             span.trace_id_low,
             span.span_id,
             span.parent_span_id,
             span.capture,
             span.start_ns,
             span.duration_ns,
             span.self_ns,
             span.step,
             span.bytes,
             span.correlation_id,
             origin,
             span.device == otlp::kAbsent ? kNoDevice : static_cast<int32_t>(span.device),
             static_cast<uint16_t>(name.size()),
             static_cast<uint16_t>(span.attributes.size()),
             static_cast<uint16_t>(error.size()),
             span.kind,
             span.error.has_value()};
  if (name.empty() && span.attributes.empty() && error.empty()) return;
  const size_t padding = padding_after(*packed);
  out.raw(name), out.raw(span.attributes), out.raw(error), out.extend(padding);
}

otlp::Span Packed::read(otlp::Reader& in, Origin& origin) {
  const auto packed = in.plain<Packed>();
  origin = packed.origin;
  otlp::Span span;
  span.kind = packed.kind;
  span.trace_id_high = packed.trace_id_high, span.trace_id_low = packed.trace_id_low;
  span.span_id = packed.span_id, span.parent_span_id = packed.parent_span_id;
  span.capture = packed.capture;
  span.start_ns = packed.start_ns, span.duration_ns = packed.duration_ns;
  span.self_ns = packed.self_ns, span.step = packed.step, span.bytes = packed.bytes;
  span.correlation_id = packed.correlation_id;
  if (packed.device != kNoDevice) span.device = packed.device;
  span.name = in.raw(packed.name_size);
  span.attributes = in.raw(packed.attributes_size);
  if (const auto error = in.raw(packed.error_size); packed.failed) span.error = error;
  in.raw(padding_after(packed));
  return span;
}

}  // namespace gputrail
