// What a stack needs of Python's code objects, read without the GIL.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <memory>
#include <string>
#include <unordered_map>

#include "sources/python_sampler/own_memory.h"

namespace gputrail::profilers {

struct Code {
  std::string function, file, line_table;
  int first_line = 0;

  // `instruction` counts from the code's first. 0 if it has no line.
  int line_of(ptrdiff_t instruction) const;
};

struct Frame {
  std::shared_ptr<const Code> code;
  int line;

  bool operator==(const Frame& other) const { return code == other.code && line == other.line; }
};

class CodeCache {
 public:
  // `copy` is of the object at `address`, as it is now. Null if that is no live code object.
  std::shared_ptr<const Code> find(OwnMemory& memory, const void* address,
                                   const PyCodeObject& copy);
  void clear() { entries_.clear(); }

 private:
  // These tell a code object from another that has taken its address.
  struct Entry {
    const PyObject *function, *file, *line_table;
    std::shared_ptr<const Code> code;
  };
  std::unordered_map<const void*, Entry> entries_;
};

}  // namespace gputrail::profilers
