#include "sources/stalls/python_threads.h"

#include <algorithm>

#include "sources/python_sampler/stack_spans.h"

namespace gputrail::stalls {

#if GPUTRAIL_READS_STACKS
namespace {

using profilers::Frame;
using profilers::StackReader;
using profilers::ThreadState;

constexpr size_t kMaxListedThreads = 100'000, kMaxThreadsBytes = 100'000;
constexpr int kListingTries = 3;

// These files are on a stack only while something is compiled, and not while it runs.
constexpr std::string_view kCompilerFiles[] = {
    "/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py",
    "/torch/utils/cpp_extension.py",   "/triton/compiler/compiler.py",
    "/numba/core/compiler.py",         "/jax/_src/compiler.py",
    "/cupy/cuda/compiler.py"};

bool is_in_a_compiler(const Frame& frame) {
  return std::any_of(std::begin(kCompilerFiles), std::end(kCompilerFiles),
                     [&](auto file) { return frame.code->file.find(file) != std::string::npos; });
}

// `frames` has the innermost first.
template <class Write>
void write_list(JsonText& out, std::string_view key, const std::vector<Frame>& frames,
                Write write) {
  out.key(key).raw("[");
  for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame) {
    if (frame != frames.rbegin()) out.raw(",");
    write(*frame);
  }
  out.raw("]");
}

void write_thread(JsonText& out, const ThreadState& thread, bool is_stepping,
                  const std::vector<Frame>& frames) {
  out.raw("{\"thread_id\":").number(thread.thread_id);
  out.key("name").string(profilers::system_name_of(thread.thread_id));
  out.key("is_stepping").raw(is_stepping ? "true" : "false");
  out.key("holds_gil").raw(thread.holds_gil ? "true" : "false");
  write_list(out, "functions", frames, [&](const Frame& at) { out.string(at.code->function); });
  write_list(out, "files", frames, [&](const Frame& at) { out.string(at.code->file); });
  write_list(out, "lines", frames, [&](const Frame& at) { out.number(at.line); });
  out.raw("}");
}

}  // namespace

bool write_threads(JsonText& out, PyInterpreterState* interpreter, pid_t stepping_thread) {
  std::optional<StackReader> reader;
  try {
    reader.emplace(interpreter);
  } catch (const std::system_error&) {
    return false;
  }
  std::optional<std::vector<ThreadState>> threads;
  for (int tries = 0; !threads && tries < kListingTries; ++tries) {
    threads = reader->threads(kMaxListedThreads);
  }
  if (!threads) return false;

  // The oldest come first, but after those that matter most, which a limit must not leave out.
  std::reverse(threads->begin(), threads->end());
  std::stable_partition(threads->begin(), threads->end(), [&](const ThreadState& thread) {
    return thread.thread_id == stepping_thread || thread.holds_gil;
  });
  const size_t start = out.key("threads").raw("[").view().size();
  std::vector<Frame> frames;
  bool is_compiling = false;
  for (const ThreadState& thread : *threads) {
    if (out.view().size() - start > kMaxThreadsBytes) break;
    const StackReader::Outcome outcome = reader->read(thread, frames);
    if (outcome == StackReader::kEnded) continue;
    const profilers::Stack stack = profilers::stack_of(outcome, frames);
    const bool is_stepping = thread.thread_id == stepping_thread;
    if (stack.frames.empty() && !is_stepping && !thread.holds_gil) continue;
    if (out.view().size() != start) out.raw(",");
    write_thread(out, thread, is_stepping, stack.frames);
    is_compiling |= is_stepping && std::any_of(frames.begin(), frames.end(), is_in_a_compiler);
  }
  out.raw("]");
  return is_compiling;
}
#else
bool write_threads(JsonText&, PyInterpreterState*, pid_t) { return false; }
#endif

}  // namespace gputrail::stalls
