// The sampler's reader of stacks by itself, for ctypes, which calls it without the GIL.
#include "sources/python_sampler/python_stacks.h"

// A line for each frame, the innermost first.
extern "C" const char* read_stack(int thread_id) {
  using gputrail::profilers::StackReader;
  static StackReader reader(PyInterpreterState_Main());
  static std::string text;
  text.clear();
  const auto threads = reader.threads(100).value();
  for (const auto& thread : threads) {
    std::vector<gputrail::profilers::Frame> stack;
    if (thread.thread_id != thread_id || reader.read(thread, stack) != StackReader::kWhole)
      continue;
    for (const auto& [code, line] : stack) {
      text += code->function + ' ' + code->file + ' ' + std::to_string(line) + '\n';
    }
  }
  return text.c_str();
}
