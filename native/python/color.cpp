#include "python/color.h"

#include "otlp/text.h"
#include "python/arguments.h"

namespace gputrail::python {
namespace {

Rgba unpack(uint32_t rgba) {
  const auto channel = [&](int shift) { return static_cast<uint8_t>(rgba >> shift); };
  return {channel(24), channel(16), channel(8), channel(0)};
}

std::optional<Rgba> from_text(std::string_view text) {
  if (text.substr(0, 1) == "#" && (text.size() == 7 || text.size() == 9)) {
    const auto digits = otlp::number_from<uint32_t>(text.substr(1), 16);
    if (!digits) return std::nullopt;
    return unpack(text.size() == 7 ? *digits << 8 | 255 : *digits);
  }
  std::string name(text.substr(0, 32));
  for (char& letter : name) letter = Py_TOUPPER(letter);
  PyObject* const named = PyDict_GetItemString(hooks.named_colors, name.c_str());
  return named != nullptr ? to_color(named) : std::nullopt;
}

}  // namespace

std::optional<Rgba> to_color(PyObject* value) {
  if (std::string storage; PyUnicode_Check(value)) return from_text(utf8(value, storage));
  if (PyLong_Check(value)) {
    const int64_t rgb = to_count(value).value_or(INT64_MAX);
    return rgb <= 0xffffff ? std::optional(unpack(rgb << 8 | 255)) : std::nullopt;
  }
  if (!PyTuple_Check(value) && !PyList_Check(value)) return std::nullopt;
  const Py_ssize_t count = PySequence_Fast_GET_SIZE(value);
  if (count != 3 && count != 4) return std::nullopt;
  Rgba color = {0, 0, 0, 255};
  for (Py_ssize_t i = 0; i < count; ++i) {
    PyObject* const item = PySequence_Fast_GET_ITEM(value, i);
    const int64_t channel = PyLong_Check(item) ? to_count(item).value_or(256) : 256;
    if (channel > 255) return std::nullopt;
    color[i] = static_cast<uint8_t>(channel);
  }
  return color;
}

}  // namespace gputrail::python
