// Encodes the parts of an OpenTelemetry span as OTLP, within a size. It runs no Python code.
#pragma once

#include "python/module.h"

#include "otlp/wire.h"

namespace gputrail::python {

class SpanWriter {
 public:
  // Texts are cut to `max_value` bytes, and lists to as many items.
  SpanWriter(otlp::Writer& out, size_t max_bytes, size_t max_value)
      : out_(out), max_bytes_(max_bytes), max_value_(max_value) {}

  // Each writes nothing for None, an empty value or a count of 0.
  void text(uint32_t tag, PyObject* value);
  void count(uint32_t tag, uint64_t number);

  // `values` is a dict. Returns how many were left out.
  uint64_t attributes(uint32_t tag, PyObject* values);

  // Takes back what was written since `start` if it went past the size.
  bool keep(size_t start);

  bool overflowed() const { return overflowed_; }
  bool cut() const { return cut_ || overflowed_; }

 private:
  std::string_view clip(std::string_view text);
  void pair(uint32_t tag, std::string_view key, PyObject* item, int depth);
  void value(PyObject* item, int depth);
  bool has_room(Py_ssize_t items_written);

  otlp::Writer& out_;
  const size_t max_bytes_, max_value_;
  bool overflowed_ = false, cut_ = false;
};

}  // namespace gputrail::python
