// The wire tags of OTLP's trace messages, one namespace for each message.
#pragma once

#include "otlp/wire.h"

namespace gputrail::otlp {

namespace request {
constexpr uint32_t kResourceSpans = bytes_tag(1);
}

namespace resource_spans {
constexpr uint32_t kResource = bytes_tag(1);
constexpr uint32_t kScopeSpans = bytes_tag(2);
constexpr uint32_t kSchemaUrl = bytes_tag(3);
}  // namespace resource_spans

namespace resource {
constexpr uint32_t kAttribute = bytes_tag(1);
}

namespace scope_spans {
constexpr uint32_t kScope = bytes_tag(1);
constexpr uint32_t kSpan = bytes_tag(2);
constexpr uint32_t kSchemaUrl = bytes_tag(3);
}  // namespace scope_spans

namespace scope {
constexpr uint32_t kName = bytes_tag(1);
constexpr uint32_t kVersion = bytes_tag(2);
constexpr uint32_t kAttribute = bytes_tag(3);
}  // namespace scope

namespace span {
constexpr uint32_t kTraceId = bytes_tag(1);
constexpr uint32_t kSpanId = bytes_tag(2);
constexpr uint32_t kTraceState = bytes_tag(3);
constexpr uint32_t kParentSpanId = bytes_tag(4);
constexpr uint32_t kName = bytes_tag(5);
constexpr uint32_t kKind = varint_tag(6);
constexpr uint32_t kStart = fixed64_tag(7);
constexpr uint32_t kEnd = fixed64_tag(8);
constexpr uint32_t kAttribute = bytes_tag(9);
constexpr uint32_t kDroppedAttributes = varint_tag(10);
constexpr uint32_t kEvent = bytes_tag(11);
constexpr uint32_t kDroppedEvents = varint_tag(12);
constexpr uint32_t kLink = bytes_tag(13);
constexpr uint32_t kDroppedLinks = varint_tag(14);
constexpr uint32_t kStatus = bytes_tag(15);
constexpr uint32_t kFlags = fixed32_tag(16);
constexpr uint64_t kKindInternal = 1;
}  // namespace span

namespace event {
constexpr uint32_t kTime = fixed64_tag(1);
constexpr uint32_t kName = bytes_tag(2);
constexpr uint32_t kAttribute = bytes_tag(3);
constexpr uint32_t kDroppedAttributes = varint_tag(4);
}  // namespace event

namespace link {
constexpr uint32_t kTraceId = bytes_tag(1);
constexpr uint32_t kSpanId = bytes_tag(2);
constexpr uint32_t kTraceState = bytes_tag(3);
constexpr uint32_t kAttribute = bytes_tag(4);
constexpr uint32_t kDroppedAttributes = varint_tag(5);
constexpr uint32_t kFlags = fixed32_tag(6);
}  // namespace link

namespace status {
constexpr uint32_t kMessage = bytes_tag(2);
constexpr uint32_t kCode = varint_tag(3);
constexpr uint64_t kCodeError = 2;
}  // namespace status

namespace key_value {
constexpr uint32_t kKey = bytes_tag(1);
constexpr uint32_t kValue = bytes_tag(2);
}  // namespace key_value

namespace any_value {
constexpr uint32_t kString = bytes_tag(1);
constexpr uint32_t kBool = varint_tag(2);
constexpr uint32_t kInt = varint_tag(3);
constexpr uint32_t kDouble = fixed64_tag(4);
constexpr uint32_t kArray = bytes_tag(5);
constexpr uint32_t kMap = bytes_tag(6);
constexpr uint32_t kBytes = bytes_tag(7);
constexpr uint32_t kElement = bytes_tag(1);  // of an ArrayValue or a KeyValueList
}  // namespace any_value

}  // namespace gputrail::otlp
