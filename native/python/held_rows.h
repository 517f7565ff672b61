// Keeps Arrow's buffers alive while C++ reads rows from them.
#pragma once

#include "python/module.h"

#include <algorithm>
#include <deque>
#include <string>

namespace gputrail::python {

template <class Rows>
class HeldRows {
 public:
  ~HeldRows() {
    for (Py_buffer& buffer : held_) PyBuffer_Release(&buffer);
  }

  // `args` are the count of rows, a dict of each column's validity, values and text, and then
  // `flag` if that is given. Returns false with an exception set.
  bool take(PyObject* args, int* flag = nullptr) {
    Py_ssize_t size;
    PyObject* columns;
    if (!PyArg_ParseTuple(args, flag ? "nO!p" : "nO!", &size, &PyDict_Type, &columns, flag))
      return false;
    rows.size = static_cast<size_t>(std::max<Py_ssize_t>(size, 0));
    rows.for_each([&](std::string_view name, auto& column) {
      PyObject* const given = PyDict_GetItemString(columns, std::string(name).c_str());
      if (given == nullptr || PyErr_Occurred()) return;
      Py_buffer parts[3];
      if (!PyArg_Parse(given, "(y*y*y*)", &parts[0], &parts[1], &parts[2])) return;
      column.validity = hold(parts[0]);
      column.values = hold(parts[1]);
      column.text = hold(parts[2]);
      if (rows.size > column.values.size() || column.values.size() < column.bytes_for(rows.size) ||
          (!column.validity.empty() && column.validity.size() * 8 < rows.size)) {
        PyErr_Format(PyExc_ValueError, "the column %s is too short", std::string(name).c_str());
      }
    });
    return !PyErr_Occurred();
  }

  Rows rows;

 private:
  std::string_view hold(const Py_buffer& buffer) {
    held_.push_back(buffer);
    return {static_cast<const char*>(buffer.buf), static_cast<size_t>(buffer.len)};
  }

  std::deque<Py_buffer> held_;
};

}  // namespace gputrail::python
