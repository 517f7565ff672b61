// Starting, flushing and stopping the recorder, and recovering dead processes.
#include "python/arguments.h"

#include "recorder/recorder.h"
#include "recorder/recovery.h"
#include "recorder/warning.h"

namespace gputrail::python {
namespace {

// The labels that come first are the ones that are kept.
std::string encode_resource(PyObject* labels) {
  otlp::Writer out;
  PyObject *name, *value;
  for (Py_ssize_t at = 0; PyDict_Next(labels, &at, &name, &value);) {
    std::string spare;
    const size_t before = out.size();
    put_attribute(out, otlp::resource::kAttribute, utf8(name, spare), value);
    if (out.size() <= otlp::kMaxResourceBytes) continue;
    out.truncate(before);
    warn_once(Trouble::kArgument, "a process has 32 KB for labels; the rest are left out.");
  }
  return std::string(out.view());
}

PyObject* start_recorder(PyObject*, PyObject* args) {
  const char *spool, *process;
  PyObject *labels, *ring_folder;
  long long ring_bytes, spool_bytes;
  if (!PyArg_ParseTuple(args, "ysO!OLL", &spool, &process, &PyDict_Type, &labels, &ring_folder,
                        &ring_bytes, &spool_bytes)) {
    return nullptr;
  }
  Options options{spool, process, encode_resource(labels), std::nullopt, ring_bytes, spool_bytes};
  if (PyBytes_Check(ring_folder)) options.ring_folder = PyBytes_AS_STRING(ring_folder);
  return PyBool_FromLong(start(options));
}

PyObject* flush_recorder(PyObject*, PyObject* args) {
  double timeout_s;
  PyObject* labels = nullptr;
  if (!PyArg_ParseTuple(args, "d|O!", &timeout_s, &PyDict_Type, &labels)) return nullptr;
  std::optional<std::string> resource;
  if (labels != nullptr) resource = encode_resource(labels);
  bool flushed = false;
  without_gil([&] { flushed = flush(timeout_s, resource); });
  return PyBool_FromLong(flushed);
}

PyObject* stop_recorder(PyObject*, PyObject* args) {
  double timeout_s;
  if (!PyArg_ParseTuple(args, "d", &timeout_s)) return nullptr;
  without_gil([&] { stop(timeout_s); });
  Py_RETURN_NONE;
}

PyObject* is_recording(PyObject*, PyObject*) { return PyBool_FromLong(recording()); }

PyObject* recover(PyObject*, PyObject* args) {
  const char* spool;
  if (!PyArg_ParseTuple(args, "y", &spool)) return nullptr;
  std::vector<std::string> failures;
  without_gil([&] {
    SpoolUsage unlimited(INT64_MAX / 2);
    failures = recover_dead_processes(spool, unlimited);
  });
  PyObject* const lines = PyList_New(0);
  for (size_t i = 0; lines != nullptr && i < failures.size(); ++i) {
    PyObject* const line = PyUnicode_DecodeFSDefault(failures[i].c_str());
    const bool added = line != nullptr && PyList_Append(lines, line) == 0;
    Py_XDECREF(line);
    if (!added) return Py_DECREF(lines), nullptr;
  }
  return lines;
}

PyMethodDef functions[] = {
    method<start_recorder>("start", METH_VARARGS),
    method<flush_recorder>("flush", METH_VARARGS),
    method<stop_recorder>("stop", METH_VARARGS),
    method<is_recording>("is_recording", METH_NOARGS,
                         "is_recording($module, /)\n--\n\nWhether events are being recorded."),
    method<recover>("recover", METH_VARARGS),
    {},
};

}  // namespace

bool add_control(PyObject* module) { return PyModule_AddFunctions(module, functions) == 0; }

}  // namespace gputrail::python
