// gputrail.range(): the context manager and decorator.
#pragma once

#include "python/scope.h"

namespace gputrail::python {

struct Range {
  PyObject base;
  vectorcallfunc call;
  Label label;
  bool entered;
  Entry entry;
  std::vector<Entry>* shared;  // replaces `entry` once the object is entered twice at a time
};

extern PyTypeObject range_type;

}  // namespace gputrail::python
