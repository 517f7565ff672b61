#include "otlp/json.h"

#include <charconv>
#include <cmath>
#include <cstdio>

#include "otlp/text.h"

namespace gputrail::otlp {
namespace {

void write_string(std::string& out, std::string_view text) {
  out += '"';
  for (const char c : text) {
    if (static_cast<uint8_t>(c) < 0x20) {
      out += "\\u00" + hex({&c, 1});
      continue;
    }
    if (c == '"' || c == '\\') out += '\\';
    out += c;
  }
  out += '"';
}

void write_double(std::string& out, double value) {
  if (!std::isfinite(value)) {
    out += std::isnan(value) ? "\"NaN\"" : value > 0 ? "\"Infinity\"" : "\"-Infinity\"";
    return;
  }
  char digits[32];
#ifdef __cpp_lib_to_chars
  char* end = std::to_chars(digits, std::end(digits), value).ptr;
#else
  char* end = digits + std::snprintf(digits, sizeof digits, "%.17g", value);
  std::replace(digits, end, ',', '.');  // the locale's decimal mark
#endif
  const std::string_view text(digits, end - digits);
  out += text;
  if (text.find_first_of(".e") == text.npos) out += ".0";  // so that it reads back as a double
}

void write_base64(std::string& out, std::string_view bytes) {
  constexpr char kDigits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  out += '"';
  for (size_t at = 0; at < bytes.size(); at += 3) {
    const std::string_view group = bytes.substr(at, 3);
    uint32_t bits = 0;
    for (size_t i = 0; i < group.size(); ++i)
      bits |= static_cast<uint8_t>(group[i]) << (16 - 8 * i);
    for (size_t i = 0; i < 4; ++i)
      out += i <= group.size() ? kDigits[bits >> (18 - 6 * i) & 63] : '=';
  }
  out += '"';
}

void write_value(std::string& out, const Value& value, int depth);

void write_collection(std::string& out, const Value& collection, int depth) {
  if (depth > kMaxDepth) Reader::fail("an attribute is nested too deeply");
  const bool is_map = collection.type == any_value::kMap;
  out += is_map ? '{' : '[';
  const size_t first = out.size();
  for_each_field(collection.content, any_value::kElement, [&](std::string_view element) {
    if (out.size() != first) out += ',';
    Attribute member;
    if (is_map) {
      member = read_attribute(element);
      write_string(out, member.key);
      out += ':';
    } else {
      read_value(element, member.value);
    }
    write_value(out, member.value, depth + 1);
  });
  out += is_map ? '}' : ']';
}

void write_value(std::string& out, const Value& value, int depth) {
  switch (value.type) {
    case any_value::kString:
      return write_string(out, value.content);
    case any_value::kBool:
      out += value.bits != 0 ? "true" : "false";
      return;
    case any_value::kInt:
      out += std::to_string(static_cast<int64_t>(value.bits));
      return;
    case any_value::kDouble:
      return write_double(out, value.real());
    case any_value::kBytes:
      return write_base64(out, value.content);
    case any_value::kArray:
    case any_value::kMap:
      return write_collection(out, value, depth);
    default:
      out += "null";
  }
}

}  // namespace

void Json::add_key(std::string_view key) {
  text_ += ',';
  write_string(text_, key);
  text_ += ':';
}

void Json::add_string(std::string_view key, std::string_view value) {
  if (value.empty()) return;
  add_key(key);
  write_string(text_, value);
}

void Json::add_number(std::string_view key, uint64_t value) {
  if (value == 0) return;
  add_key(key);
  text_ += std::to_string(value);
}

void Json::add_object(std::string_view key, Json& members) {
  if (members.empty()) return;
  add_key(key);
  text_ += members.object();
}

void Json::add_attribute(const Attribute& attribute) {
  add_key(attribute.key);
  write_value(text_, attribute.value, 0);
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
  (text_ += ',') += fields.object();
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
  (text_ += ',') += fields.object();
}

std::string_view Json::finish(char open, char close) {
  if (text_.empty()) text_ += ',';
  text_.front() = open;
  return text_ += close;
}

}  // namespace gputrail::otlp
