// Writes and reads OTLP attributes (KeyValue). `tag` is the field that holds them in their message.
#pragma once

#include <string>

#include "otlp/tags.h"

namespace gputrail::otlp {

inline void put_key(Writer& out, uint32_t tag, std::string_view key, size_t value_size) {
  out.head(tag, field_size(key.size()) + field_size(value_size));
  out.bytes(key_value::kKey, key);
  out.head(key_value::kValue, value_size);
}

inline void put_string(Writer& out, uint32_t tag, std::string_view key, std::string_view value) {
  put_key(out, tag, key, field_size(value.size()));
  out.bytes(any_value::kString, value);
}

inline void put_int(Writer& out, uint32_t tag, std::string_view key, int64_t value) {
  put_key(out, tag, key, 1 + varint_size(value));
  out.head(any_value::kInt, value);
}

inline void put_bool(Writer& out, uint32_t tag, std::string_view key, bool value) {
  put_key(out, tag, key, 2);
  out.head(any_value::kBool, value);
}

inline void put_double(Writer& out, uint32_t tag, std::string_view key, double value) {
  put_key(out, tag, key, 1 + sizeof value);
  out.varint(any_value::kDouble);
  out.plain(value);
}

struct Value {
  uint32_t type = 0;         // one of the any_value tags, or 0 for a value that is not set
  uint64_t bits = 0;         // of a bool, an int or a double
  std::string_view content;  // of a string, bytes, an array or a map

  double real() const {
    double value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }
};

inline void read_value(std::string_view message, Value& value) {
  for (Reader in(message); in.more();) {
    switch (const uint32_t tag = in.tag()) {
      case any_value::kBool:
      case any_value::kInt:
        value = {tag, in.varint(), {}};
        break;
      case any_value::kDouble:
        value = {tag, in.plain<uint64_t>(), {}};
        break;
      case any_value::kString:
      case any_value::kArray:
      case any_value::kMap:
      case any_value::kBytes:
        value = {tag, 0, in.bytes()};
        break;
      default:
        in.skip(tag);
    }
  }
}

// Negative if it is no count of operations. The limit keeps every sum finite.
inline double flops_of(const Value& value) {
  const double flops = value.type == any_value::kDouble ? value.real()
                       : value.type == any_value::kInt  ? static_cast<int64_t>(value.bits)
                                                        : -1;
  return flops >= 0 && flops <= 1e30 ? flops : -1;
}

struct Attribute {
  std::string_view key;
  Value value;
};

inline Attribute read_attribute(std::string_view message) {
  Attribute attribute;
  for (Reader in(message); in.more();) {
    switch (const uint32_t tag = in.tag()) {
      case key_value::kKey:
        attribute.key = in.bytes();
        break;
      case key_value::kValue:
        read_value(in.bytes(), attribute.value);
        break;
      default:
        in.skip(tag);
    }
  }
  return attribute;
}

// Joins two runs of span attributes. Keys must be unique, so `newer` replaces what it repeats.
inline std::string merge_attributes(std::string_view older, std::string_view newer) {
  Writer merged;
  for_each_field(older, span::kAttribute, [&](std::string_view old) {
    bool replaced = false;
    for_each_field(newer, span::kAttribute, [&](std::string_view update) {
      replaced |= read_attribute(update).key == read_attribute(old).key;
    });
    if (!replaced) merged.bytes(span::kAttribute, old);
  });
  merged.raw(newer);
  return std::string(merged.view());
}

}  // namespace gputrail::otlp
