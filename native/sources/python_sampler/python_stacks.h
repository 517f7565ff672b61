// Reads the interpreter's threads and their stacks while they run, without the GIL.
//
// A sampler that takes the GIL sees a thread only where that thread lets go of it, which in a
// PyTorch program is at the next operator, and sees nothing while one call holds it.
#pragma once

#include <vector>

#include "sources/python_sampler/python_code.h"

namespace gputrail::profilers {

// The frames' layout is the interpreter's own affair, and is taken from its headers.
#if PY_VERSION_HEX < 0x030F0000 && !defined(Py_GIL_DISABLED)
#define GPUTRAIL_READS_STACKS 1
#else
#define GPUTRAIL_READS_STACKS 0
#endif

constexpr const char* kUnknownPython =
    "the sampler knows the stacks of Python 3.11 to 3.14, with the GIL, and this is " PY_VERSION;

struct ThreadState {
  const PyThreadState* address;
  uint64_t id;  // the interpreter's, which counts up
  pid_t thread_id;
  bool holds_gil = false;  // when it was listed
};

class StackReader {
 public:
  explicit StackReader(PyInterpreterState* interpreter) : interpreter_(interpreter) {}  // may throw

  // Lists the threads, the newest first. Returns nothing if the list changed while it was read.
  std::optional<std::vector<ThreadState>> threads(size_t at_most);

  enum Outcome { kWhole, kTooDeep, kTorn, kEnded };

  // Reads a stack, the innermost frame first. One that is too deep lacks its outermost frames.
  Outcome read(const ThreadState& thread, std::vector<Frame>& stack);

  void forget_code() { codes_.clear(); }

 private:
  struct RawFrame {
    const char *code, *instruction;
    bool is_generator;
  };
  struct Window {
    const char* start = nullptr;
    std::vector<char> bytes;

    bool holds(const char* address, size_t size) const;
  };

  Outcome walk(const ThreadState& thread);
  bool copy_frame(const char* address, void* to, size_t size);
  bool describe(std::vector<Frame>& stack);

  PyInterpreterState* const interpreter_;
  OwnMemory memory_;
  CodeCache codes_;
  Window top_, other_;
  std::vector<RawFrame> frames_;
  std::vector<const char*> code_addresses_;
  std::vector<PyCodeObject> code_copies_;
};

}  // namespace gputrail::profilers
