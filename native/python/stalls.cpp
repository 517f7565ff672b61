// What Python needs of stalls' reports.
#include "python/arguments.h"

#include "sources/stalls/flight_record.h"

namespace gputrail::python {
namespace {

PyObject* stall_of_flight_record(PyObject*, PyObject* args) {
  const char* dump;
  Py_ssize_t size;
  if (!PyArg_ParseTuple(args, "s#", &dump, &size)) return nullptr;
  stalls::FlightRecord record;
  try {
    record.add_dump({dump, static_cast<size_t>(size)});
  } catch (const traces::Refused& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
    return nullptr;
  }
  JsonText out;
  record.write(out.raw("{\"state\":\"stalled\""));
  const std::string_view report = out.raw("}").view();
  return PyUnicode_DecodeUTF8(report.data(), report.size(), "replace");
}

PyMethodDef functions[] = {
    method<stall_of_flight_record>("stall_of_flight_record", METH_VARARGS),
    {},
};

}  // namespace

bool add_stalls(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace gputrail::python
