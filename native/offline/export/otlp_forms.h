// OTLP's two encodings behind the same calls, so that one walk over a span writes either.
#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "json/json_text.h"

namespace gputrail::exports {

struct Field {
  uint32_t tag;
  std::string_view name;
  bool repeated = false;
};

// Concatenated requests in this form read as one request.
class ProtobufForm {
 public:
  std::string_view view() const { return out_.view(); }
  void begin_request() {}
  void end_request() {}

  void open(const Field& field) { starts_.push_back(out_.open<1>(field.tag)); }

  // Lengths are not padded here, unlike the recorder's, as these files are kept and shared.
  void close() {
    const size_t start = starts_.back(), size = out_.size() - start;
    starts_.pop_back();
    if (size < 0x80) return out_.close<1>(start);
    moved_.assign(out_.view().substr(start));
    out_.truncate(start - 1);
    out_.varint(size);
    out_.raw(moved_);
  }

  void text(const Field& field, std::string_view value) { out_.bytes(field.tag, value); }
  void flag(const Field& field, bool value) { out_.head(field.tag, value); }
  void integer(const Field& field, int64_t value) { out_.head(field.tag, value); }
  void time(const Field& field, uint64_t ns) { out_.fixed64(field.tag, ns); }
  void real(const Field& field, double value) { out_.real(field.tag, value); }

  void small(const Field& field, uint32_t value) {
    out_.varint(field.tag);
    if (field.tag % 8 == 0) return out_.varint(value);
    out_.plain(value);
  }

  void id(const Field& field, std::initializer_list<uint64_t> parts) { out_.id(field.tag, parts); }

 private:
  otlp::Writer out_;
  std::vector<size_t> starts_;
  std::string moved_;
};

// Writes one request on each line. The elements of a repeated field must follow each other.
class JsonForm {
 public:
  std::string_view view() const { return out_.view(); }
  void begin_request() {
    out_.raw("{");
    levels_.emplace_back();
  }
  void end_request() {
    close();
    out_.raw("\n");
  }

  void open(const Field& field) {
    member(field).raw("{");
    levels_.emplace_back();
  }
  void close() {
    out_.raw(levels_.back().in_list != 0 ? "]}" : "}");
    levels_.pop_back();
  }

  void text(const Field& field, std::string_view value) { member(field).string(value); }
  void flag(const Field& field, bool value) { member(field).raw(value ? "true" : "false"); }
  void integer(const Field& field, int64_t n) { member(field).raw("\"").number(n).raw("\""); }
  void time(const Field& field, uint64_t ns) { member(field).raw("\"").number(ns).raw("\""); }
  void small(const Field& field, uint32_t value) { member(field).number(value); }
  void real(const Field& field, double value) {
    member(field).number(value);
    if (value == 0 && std::signbit(value)) out_.raw(".0");  // "-0" would read as an integer
  }

  void id(const Field& field, std::initializer_list<uint64_t> parts) {
    member(field).raw("\"");
    for (const uint64_t part : parts) out_.hex(part);
    out_.raw("\"");
  }

 private:
  struct Level {
    bool has_members = false;
    uint32_t in_list = 0;  // the tag of the repeated field that is being written
  };

  JsonText& member(const Field& field) {
    Level& level = levels_.back();
    if (level.in_list == field.tag) return out_.raw(",");
    if (level.in_list != 0) out_.raw("]");
    out_.raw(level.has_members ? ",\"" : "\"");
    level = {true, field.repeated ? field.tag : 0};
    return out_.raw(field.name).raw(field.repeated ? "\":[" : "\":");
  }

  JsonText out_;
  std::vector<Level> levels_;
};

}  // namespace gputrail::exports
