#include "python/stream_time.h"

#include <new>

#include "sources/cuda/stream_timer.h"

namespace gputrail::python {

struct StreamTime {
  cuda::StreamTiming* timing;
  PyObject* found;  // holds the stream's owner, so that the stream is not destroyed meanwhile
  NameId name;
};

// The driver's calls block while the stream's queue is full, and the GPU may be waiting for another
// Python thread then. So they are made without the GIL.
StreamTime* begin_stream_time(const Label& label) {
  // Asking a framework for the stream of a thread that has none could make a context on GPU 0.
  if (label.stream == nullptr && !cuda::thread_uses_cuda()) return nullptr;
  PyObject* const asked = label.stream != nullptr ? label.stream : Py_True;
  PyObject* const found = PyObject_CallOneArg(hooks.find_stream, asked);
  PyObject* owner;
  unsigned long long handle;
  int device;
  cuda::StreamTiming* timing = nullptr;
  if (found != nullptr && found != Py_None &&
      PyArg_ParseTuple(found, "OKi", &owner, &handle, &device)) {
    without_gil([&] { timing = cuda::begin_stream_time(reinterpret_cast<void*>(handle), device); });
  }
  if (PyErr_Occurred()) swallow_error();
  if (timing != nullptr) {
    if (auto* time = new (std::nothrow) StreamTime{timing, found, name_id(label.name)}) return time;
    cuda::end_stream_time(timing, 0, 0);
  }
  Py_XDECREF(found);
  return nullptr;
}

void end_stream_time(StreamTime* time, Token range) {
  if (time == nullptr) return;
  const StreamTime ended = *time;
  delete time;
  const auto end = [&] { cuda::end_stream_time(ended.timing, range, ended.name); };
  if (range != 0) {
    without_gil(end);
  } else {
    end();
  }
  Py_DECREF(ended.found);
}

}  // namespace gputrail::python
