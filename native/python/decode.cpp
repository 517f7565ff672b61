// decode(): OTLP messages in, Arrow's buffers out, with no copy and no dependency on Arrow.
#include "python/module.h"

#include <memory>

#include "otlp/decoder.h"

namespace gputrail::python {
namespace {

// A read-only window on memory that a Decoder, inside the capsule `owner`, holds.
struct Buffer {
  PyObject base;
  PyObject* owner;
  const char* data;
  Py_ssize_t size;
};

Buffer& as_buffer(PyObject* self) { return *reinterpret_cast<Buffer*>(self); }

PyBufferProcs buffer_procs = {[](PyObject* self, Py_buffer* view, int flags) {
                                const Buffer& buffer = as_buffer(self);
                                return PyBuffer_FillInfo(view, self, const_cast<char*>(buffer.data),
                                                         buffer.size, 1, flags);
                              },
                              nullptr};

PyTypeObject buffer_type = [] {
  PyTypeObject type = make_type("gputrail._native.Buffer", sizeof(Buffer), [](PyObject* self) {
    Py_DECREF(as_buffer(self).owner);
    PyObject_Free(self);
  });
  type.tp_as_buffer = &buffer_procs;
  return type;
}();

PyObject* window(PyObject* owner, std::string_view memory) {
  Buffer* const buffer = PyObject_New(Buffer, &buffer_type);
  if (buffer == nullptr) return nullptr;
  buffer->owner = Py_NewRef(owner);
  buffer->data = memory.data();
  buffer->size = static_cast<Py_ssize_t>(memory.size());
  return &buffer->base;
}

template <class T>
PyObject* window(PyObject* owner, const std::vector<T>& items) {
  const char* const data = items.empty() ? "" : reinterpret_cast<const char*>(items.data());
  return window(owner, std::string_view(data, items.size() * sizeof(T)));
}

PyObject* dictionary_of(PyObject*, const otlp::ColumnBuffers&) { Py_RETURN_NONE; }

PyObject* dictionary_of(PyObject* owner, const otlp::TextColumn& column) {
  const otlp::Dictionary& texts = column.dictionary;
  return Py_BuildValue("nNN", static_cast<Py_ssize_t>(texts.size()), window(owner, texts.offsets()),
                       window(owner, texts.bytes()));
}

// Sets dict[key] = value, taking over both. On any failure the dict is dropped and becomes null.
void put(PyObject*& dict, PyObject* key, PyObject* value) {
  if (dict == nullptr || key == nullptr || value == nullptr ||
      PyDict_SetItem(dict, key, value) != 0) {
    Py_CLEAR(dict);
  }
  Py_XDECREF(key);
  Py_XDECREF(value);
}

PyObject* export_columns(PyObject* owner, otlp::Decoder& decoder) {
  PyObject* columns = PyDict_New();
  decoder.finish().for_each([&](std::string_view name, auto& column) {
    if (columns == nullptr) return;
    const size_t rows = column.untouched() ? 0 : decoder.rows();
    put(columns, PyUnicode_FromStringAndSize(name.data(), name.size()),
        Py_BuildValue("nNNN", static_cast<Py_ssize_t>(rows), window(owner, column.validity(rows)),
                      window(owner, column.values(rows)), dictionary_of(owner, column)));
  });
  return columns;
}

PyObject* export_batch(const otlp::DecodedBatch& batch) {
  return Py_BuildValue("nniLsssss", static_cast<Py_ssize_t>(batch.message),
                       static_cast<Py_ssize_t>(batch.rows), batch.resource,
                       static_cast<long long>(batch.heartbeat_ns), batch.heartbeat.c_str(),
                       batch.open_ranges.c_str(), batch.captures.c_str(), batch.step_stacks.c_str(),
                       batch.stalls.c_str());
}

PyObject* decode(PyObject*, PyObject* tuple) {
  std::vector<std::string_view> messages;
  size_t total_bytes = 0;
  for (Py_ssize_t i = 0; PyTuple_Check(tuple) && i < PyTuple_GET_SIZE(tuple); ++i) {
    char* data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(PyTuple_GET_ITEM(tuple, i), &data, &size) != 0) return nullptr;
    total_bytes += messages.emplace_back(data, size).size();
  }
  if (!PyTuple_Check(tuple))
    return PyErr_Format(PyExc_TypeError, "decode() takes a tuple of bytes");

  auto decoder = std::make_unique<otlp::Decoder>(total_bytes);
  std::vector<std::pair<size_t, std::string>> failures;
  without_gil([&] {
    for (size_t i = 0; i < messages.size(); ++i) {
      if (auto why = decoder->decode(messages[i])) failures.emplace_back(i, std::move(*why));
    }
    decoder->finish();
  });

  PyObject* const owner = PyCapsule_New(decoder.get(), nullptr, [](PyObject* capsule) {
    delete static_cast<otlp::Decoder*>(PyCapsule_GetPointer(capsule, nullptr));
  });
  if (owner == nullptr) return nullptr;
  otlp::Decoder& done = *decoder.release();
  PyObject* errors = PyDict_New();
  for (const auto& [index, why] : failures) {
    put(errors, PyLong_FromSize_t(index), PyUnicode_FromString(why.c_str()));
  }
  const otlp::SummaryRows& summaries = done.summaries();
  PyObject* const result =
      Py_BuildValue("nNNNN(NNN)", static_cast<Py_ssize_t>(done.rows()), export_columns(owner, done),
                    to_list(done.batches(), export_batch), window(owner, done.step_rows()), errors,
                    window(owner, summaries.rows), window(owner, summaries.buckets),
                    window(owner, summaries.runs));
  Py_DECREF(owner);
  return result;
}

PyMethodDef functions[] = {method<decode>("decode", METH_O), {}};

}  // namespace

bool add_decoder(PyObject* module) {
  return PyType_Ready(&buffer_type) == 0 && PyModule_AddFunctions(module, functions) == 0;
}

}  // namespace gputrail::python
