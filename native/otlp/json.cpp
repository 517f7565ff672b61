#include "otlp/json.h"

#include <cmath>

#include "otlp/text.h"

namespace gputrail::otlp {
namespace {

void write_double(JsonText& out, double value) {
  if (!std::isfinite(value)) {
    out.string(std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity");
    return;
  }
  const size_t start = out.view().size();
  // A whole number gets a fraction, so that it reads back as a double.
  if (out.number(value).view().find_first_of(".e", start) == std::string_view::npos) out.raw(".0");
}

std::string base64(std::string_view bytes) {
  constexpr char kDigits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string out;
  for (size_t at = 0; at < bytes.size(); at += 3) {
    const std::string_view group = bytes.substr(at, 3);
    uint32_t bits = 0;
    for (size_t i = 0; i < group.size(); ++i)
      bits |= static_cast<uint8_t>(group[i]) << (16 - 8 * i);
    for (size_t i = 0; i < 4; ++i)
      out += i <= group.size() ? kDigits[bits >> (18 - 6 * i) & 63] : '=';
  }
  return out;
}

void write_value(JsonText& out, const Value& value, int depth);

void write_collection(JsonText& out, const Value& collection, int depth) {
  if (depth > kMaxDepth) Reader::fail("an attribute is nested too deeply");
  const bool is_map = collection.type == any_value::kMap;
  const size_t first = out.raw(is_map ? "{" : "[").view().size();
  for_each_field(collection.content, any_value::kElement, [&](std::string_view element) {
    if (out.view().size() != first) out.raw(",");
    Attribute member;
    if (is_map) {
      member = read_attribute(element);
      out.string(member.key).raw(":");
    } else {
      read_value(element, member.value);
    }
    write_value(out, member.value, depth + 1);
  });
  out.raw(is_map ? "}" : "]");
}

void write_value(JsonText& out, const Value& value, int depth) {
  if (value.type == any_value::kString) {
    out.string(value.content);
  } else if (value.type == any_value::kBool) {
    out.raw(value.bits != 0 ? "true" : "false");
  } else if (value.type == any_value::kInt) {
    out.number(static_cast<int64_t>(value.bits));
  } else if (value.type == any_value::kDouble) {
    write_double(out, value.real());
  } else if (value.type == any_value::kBytes) {
    out.string(base64(value.content));
  } else if (value.type == any_value::kArray || value.type == any_value::kMap) {
    write_collection(out, value, depth);
  } else {
    out.raw("null");
  }
}

}  // namespace

void Json::add_string(std::string_view key, std::string_view value) {
  if (!value.empty()) add_key(key).string(value);
}

void Json::add_number(std::string_view key, uint64_t value) {
  if (value != 0) add_key(key).number(value);
}

void Json::add_object(std::string_view key, Json& members) {
  if (!members.empty()) add_key(key).raw(members.object());
}

void Json::add_attribute(const Attribute& attribute) {
  write_value(add_key(attribute.key), attribute.value, 0);
}

void Json::add_event(std::string_view message) {
  Json fields, attributes;
  for (Reader in(message); in.more();) {
    switch (const uint32_t tag = in.tag()) {
      case event::kTime:
        fields.add_number("time_ns", in.plain<uint64_t>());
        break;
      case event::kName:
        fields.add_string("name", in.bytes());
        break;
      case event::kAttribute:
        attributes.add_attribute(read_attribute(in.bytes()));
        break;
      case event::kDroppedAttributes:
        fields.add_number("dropped_attributes_count", in.varint());
        break;
      default:
        in.skip(tag);
    }
  }
  fields.add_object("attributes", attributes);
  text_.raw(",").raw(fields.object());
}

void Json::add_link(std::string_view message) {
  Json fields, attributes;
  for (Reader in(message); in.more();) {
    switch (const uint32_t tag = in.tag()) {
      case link::kTraceId:
        fields.add_string("trace_id", hex(in.bytes()));
        break;
      case link::kSpanId:
        fields.add_string("span_id", hex(in.bytes()));
        break;
      case link::kTraceState:
        fields.add_string("trace_state", in.bytes());
        break;
      case link::kAttribute:
        attributes.add_attribute(read_attribute(in.bytes()));
        break;
      case link::kDroppedAttributes:
        fields.add_number("dropped_attributes_count", in.varint());
        break;
      case link::kFlags:
        fields.add_number("flags", in.plain<uint32_t>());
        break;
      default:
        in.skip(tag);
    }
  }
  fields.add_object("attributes", attributes);
  text_.raw(",").raw(fields.object());
}

std::string_view Json::finish(char open, char close) {
  if (empty()) text_.raw(",");
  text_.set_first(open);
  return text_.raw({&close, 1}).view();
}

}  // namespace gputrail::otlp
