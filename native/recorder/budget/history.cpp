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
      Packed{span,
             origin,
             span.device == otlp::kAbsent ? kNoDevice : static_cast<int32_t>(span.device),
             static_cast<uint16_t>(name.size()),
             static_cast<uint16_t>(span.attributes.size()),
             static_cast<uint16_t>(error.size()),
             span.kind,
             span.error.has_value()};
  if (name.empty() && span.attributes.empty() && error.empty()) return;
  const size_t padding = padding_after(*packed);
  out.raw(name);
  out.raw(span.attributes);
  out.raw(error);
  out.extend(padding);
}

otlp::Span Packed::read(otlp::Reader& in, Origin& origin) {
  const auto packed = in.plain<Packed>();
  origin = packed.origin;
  otlp::Span span;
  static_cast<otlp::SpanNumbers&>(span) = packed.numbers;
  span.kind = packed.kind;
  if (packed.device != kNoDevice) span.device = packed.device;
  span.name = in.raw(packed.name_size);
  span.attributes = in.raw(packed.attributes_size);
  if (const auto error = in.raw(packed.error_size); packed.failed) span.error = error;
  in.raw(padding_after(packed));
  return span;
}

}  // namespace gputrail
