#include "python/span_writer.h"

#include "otlp/attributes.h"
#include "otlp/text.h"
#include "python/arguments.h"

namespace gputrail::python {
namespace {

namespace any = otlp::any_value;

constexpr int kMaxNesting = 30;

}  // namespace

std::string_view SpanWriter::clip(std::string_view text) {
  cut_ |= text.size() > max_value_;
  return otlp::clip(text, max_value_);
}

void SpanWriter::text(uint32_t tag, PyObject* value) {
  std::string storage;
  const std::string_view text = PyUnicode_Check(value) ? clip(utf8(value, storage)) : "";
  if (!text.empty()) out_.bytes(tag, text);
}

void SpanWriter::count(uint32_t tag, uint64_t number) {
  if (number != 0) out_.head(tag, std::min<uint64_t>(number, UINT32_MAX));
}

bool SpanWriter::keep(size_t start) {
  if (out_.size() <= max_bytes_) return true;
  out_.truncate(start);
  overflowed_ = true;
  return false;
}

uint64_t SpanWriter::attributes(uint32_t tag, PyObject* values) {
  uint64_t left_out = 0;
  PyObject *name, *item;
  for (Py_ssize_t at = 0; PyDict_Check(values) && PyDict_Next(values, &at, &name, &item);) {
    std::string storage;
    const std::string_view key = PyUnicode_Check(name) ? utf8(name, storage) : otlp::key::kPrefix;
    const bool reserved = otlp::starts_with(key, otlp::key::kPrefix);
    const size_t start = out_.size();
    if (!reserved) pair(tag, key, item, 0);
    left_out += reserved || !keep(start);
  }
  return left_out;
}

void SpanWriter::pair(uint32_t tag, std::string_view key, PyObject* item, int depth) {
  // A key that is cut here is too long anyway, and keep() takes it back.
  otlp::put_key_value(out_, tag, key.substr(0, max_bytes_), [&] { value(item, depth); });
}

bool SpanWriter::has_room(Py_ssize_t items_written) {
  const bool has = static_cast<size_t>(items_written) < max_value_ && out_.size() <= max_bytes_;
  cut_ |= !has;
  return has;
}

void SpanWriter::value(PyObject* item, int depth) {
  std::string storage;
  if (PyUnicode_Check(item)) {
    out_.bytes(any::kString, clip(utf8(item, storage)));
  } else if (PyLong_Check(item) || PyFloat_Check(item)) {
    put_value(out_, item);
  } else if (PyBytes_Check(item)) {
    const size_t size = PyBytes_GET_SIZE(item);
    cut_ |= size > max_value_;
    out_.bytes(any::kBytes, {PyBytes_AS_STRING(item), std::min(size, max_value_)});
  } else if (depth < kMaxNesting && (PyTuple_Check(item) || PyList_Check(item))) {
    const size_t array = out_.open(any::kArray);
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(item) && has_room(i); ++i) {
      const size_t element = out_.open(any::kElement);
      value(PySequence_Fast_GET_ITEM(item, i), depth + 1);
      out_.close(element);
    }
    out_.close(array);
  } else if (depth < kMaxNesting && PyDict_Check(item)) {
    const size_t map = out_.open(any::kMap);
    PyObject *name, *member;
    for (Py_ssize_t at = 0, i = 0; PyDict_Next(item, &at, &name, &member) && has_room(i); ++i) {
      if (PyUnicode_Check(name)) pair(any::kElement, utf8(name, storage), member, depth + 1);
    }
    out_.close(map);
  } else {
    cut_ |= item != Py_None;
  }
}

}  // namespace gputrail::python
