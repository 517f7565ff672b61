// The writers of `gputrail export`: Arrow's buffers in, bytes out.
#include "python/module.h"

#include <memory>

#include "exports/chrome_export.h"
#include "exports/otlp_export.h"
#include "python/held_rows.h"

namespace gputrail::python {
namespace {

PyObject* export_otlp(PyObject*, PyObject* args) {
  Py_ssize_t size;
  PyObject* columns;
  int as_json;
  HeldRows<exports::Rows> held;
  if (!PyArg_ParseTuple(args, "nO!p", &size, &PyDict_Type, &columns, &as_json) ||
      !held.take(size, columns)) {
    return nullptr;
  }
  PyObject* requests = PyList_New(0);
  exports::write_otlp(held.rows, as_json, [&](std::string_view request) {
    if (requests == nullptr) return;
    PyObject* const bytes = PyBytes_FromStringAndSize(request.data(), request.size());
    if (bytes == nullptr || PyList_Append(requests, bytes) != 0) Py_CLEAR(requests);
    Py_XDECREF(bytes);
  });
  return requests;
}

struct ChromeObject {
  PyObject base;
  exports::ChromeExport* writer;
};

PyObject* write_chrome(PyObject* self, PyObject* args) {
  Py_ssize_t size;
  PyObject* columns;
  HeldRows<exports::Rows> held;
  if (!PyArg_ParseTuple(args, "nO!", &size, &PyDict_Type, &columns) || !held.take(size, columns))
    return nullptr;
  const std::string_view events = reinterpret_cast<ChromeObject*>(self)->writer->write(held.rows);
  return PyBytes_FromStringAndSize(events.data(), events.size());
}

PyObject* new_chrome(PyTypeObject* type, PyObject* args, PyObject*) {
  long long base_ns, processes;
  if (!PyArg_ParseTuple(args, "LL", &base_ns, &processes)) return nullptr;
  auto writer = std::make_unique<exports::ChromeExport>(base_ns, processes);
  ChromeObject* const self = PyObject_New(ChromeObject, type);
  if (self == nullptr) return nullptr;
  self->writer = writer.release();
  return &self->base;
}

PyMethodDef chrome_methods[] = {method<write_chrome>("write", METH_VARARGS), {}};

PyTypeObject chrome_type = [] {
  PyTypeObject type =
      make_type("gputrail._native.ChromeExport", sizeof(ChromeObject), [](PyObject* self) {
        delete reinterpret_cast<ChromeObject*>(self)->writer;
        PyObject_Free(self);
      });
  type.tp_methods = chrome_methods;
  type.tp_new = Guarded<new_chrome>::call;
  return type;
}();

PyMethodDef functions[] = {method<export_otlp>("export_otlp", METH_VARARGS), {}};

}  // namespace

bool add_exports(PyObject* module) {
  return PyModule_AddType(module, &chrome_type) == 0 &&
         PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace gputrail::python
