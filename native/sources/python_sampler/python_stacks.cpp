#define Py_BUILD_CORE_MODULE  // for the internal headers
#include "sources/python_sampler/python_stacks.h"

#include <algorithm>
#include <cstring>

#if GPUTRAIL_READS_STACKS
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#endif

namespace gputrail::profilers {
namespace {

constexpr size_t kMaxDepth = 20'000, kPageBytes = 4096, kMaxTopBytes = 64 << 10;
constexpr size_t kFrameBytes = offsetof(_PyInterpreterFrame, localsplus);
constexpr size_t kFirstInstruction = offsetof(PyCodeObject, co_code_adaptive);
constexpr int kTries = 6;

const char* bytes_at(const void* address) { return static_cast<const char*>(address); }

#if PY_VERSION_HEX >= 0x030E0000
const char* code_of(const _PyInterpreterFrame& frame) {
  return reinterpret_cast<const char*>(frame.f_executable.bits & ~uintptr_t{3});
}
bool is_shim(const _PyInterpreterFrame& frame) { return frame.owner >= FRAME_OWNED_BY_INTERPRETER; }
#elif PY_VERSION_HEX >= 0x030D0000
const char* code_of(const _PyInterpreterFrame& frame) { return bytes_at(frame.f_executable); }
bool is_shim(const _PyInterpreterFrame& frame) { return frame.owner == FRAME_OWNED_BY_CSTACK; }
#elif PY_VERSION_HEX >= 0x030C0000
const char* code_of(const _PyInterpreterFrame& frame) { return bytes_at(frame.f_code); }
bool is_shim(const _PyInterpreterFrame& frame) { return frame.owner == FRAME_OWNED_BY_CSTACK; }
#else
const char* code_of(const _PyInterpreterFrame& frame) { return bytes_at(frame.f_code); }
bool is_shim(const _PyInterpreterFrame&) { return false; }
#endif

#if PY_VERSION_HEX >= 0x030D0000
const char* instruction_of(const _PyInterpreterFrame& frame) { return bytes_at(frame.instr_ptr); }
const char* where_top_frame_is(const PyThreadState* address, const PyThreadState&) {
  return bytes_at(address) + offsetof(PyThreadState, current_frame);
}
#else
const char* instruction_of(const _PyInterpreterFrame& frame) { return bytes_at(frame.prev_instr); }
const char* where_top_frame_is(const PyThreadState*, const PyThreadState& copy) {
  return bytes_at(copy.cframe) + offsetof(_PyCFrame, current_frame);
}
#endif

#if PY_VERSION_HEX >= 0x030C0000
bool holds_gil(const PyThreadState*, const PyThreadState& copy) { return copy._status.active; }
#else
// Here the current thread state is the whole process's, so any thread can read it.
bool holds_gil(const PyThreadState* address, const PyThreadState&) {
  return address == _PyThreadState_UncheckedGet();
}
#endif

}  // namespace

std::optional<std::vector<ThreadState>> StackReader::threads(size_t at_most) {
  std::vector<ThreadState> found;
  const PyThreadState* address = PyInterpreterState_ThreadHead(interpreter_);
  for (PyThreadState copy; address != nullptr && found.size() < at_most; address = copy.next) {
    if (!memory_.read(address, copy) || copy.interp != interpreter_) return std::nullopt;
    if (!found.empty() && copy.id >= found.back().id) return std::nullopt;
    found.push_back(
        {address, copy.id, static_cast<pid_t>(copy.native_thread_id), holds_gil(address, copy)});
  }
  return found;
}

StackReader::Outcome StackReader::read(const ThreadState& thread, std::vector<Frame>& stack) {
  for (int attempt = 0; attempt < kTries; ++attempt) {
    const Outcome outcome = walk(thread);
    if (outcome == kEnded || (outcome != kTorn && describe(stack))) return outcome;
  }
  return kTorn;
}

StackReader::Outcome StackReader::walk(const ThreadState& thread) {
  frames_.clear();
  PyThreadState state;
  if (!memory_.read(thread.address, state) || state.id != thread.id) return kEnded;

  // The newest frames and the pointer to them are copied in one call, so that they agree.
  const char* address = nullptr;
  memory_.add(where_top_frame_is(thread.address, state), &address, sizeof address);
  top_.start = bytes_at(state.datastack_chunk);
  const size_t in_use = bytes_at(state.datastack_top) - top_.start;
  const size_t chunk = bytes_at(state.datastack_limit) - top_.start;
  top_.bytes.resize(std::min({in_use + 1024, chunk, kMaxTopBytes}));
  if (!top_.bytes.empty()) memory_.add(top_.start, top_.bytes.data(), top_.bytes.size());
  other_.bytes.clear();
  if (!memory_.read_added()) return kTorn;

  bool ends_in_generator = false;
  const char* mark = nullptr;  // moved on at each power of two, which finds a cycle
  for (size_t depth = 1; address != nullptr; ++depth) {
    _PyInterpreterFrame frame;
    if (address == mark || !copy_frame(address, &frame, kFrameBytes)) return kTorn;
    if (depth > kMaxDepth) return kTooDeep;
    if ((depth & (depth - 1)) == 0) mark = address;
    ends_in_generator = frame.owner == FRAME_OWNED_BY_GENERATOR;
    if (!is_shim(frame)) {
      frames_.push_back({code_of(frame), instruction_of(frame), ends_in_generator});
    }
    address = bytes_at(frame.previous);
  }
  // A generator that has just yielded has no caller. One that native code drives never had any.
  const bool lost_its_caller = ends_in_generator && in_use > offsetof(_PyStackChunk, data) + 8;
  return lost_its_caller ? kTorn : kWhole;
}

bool StackReader::Window::holds(const char* address, size_t size) const {
  const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(start);
  return bytes.size() >= size && offset <= bytes.size() - size;
}

bool StackReader::copy_frame(const char* address, void* to, size_t size) {
  const Window& window = top_.holds(address, size) ? top_ : other_;
  if (!window.holds(address, size)) {  // its callers are likely to lie just before it
    const size_t before = reinterpret_cast<uintptr_t>(address) % kPageBytes;
    other_.start = address - before;
    other_.bytes.resize(before + size);
    if (!memory_.read(other_.start, other_.bytes.data(), other_.bytes.size())) return false;
  }
  std::memcpy(to, window.bytes.data() + (address - window.start), size);
  return true;
}

// Returns false if a frame points outside a code object, as one that has just returned may.
bool StackReader::describe(std::vector<Frame>& stack) {
  std::vector<const char*>& addresses = code_addresses_;
  addresses.clear();
  for (const RawFrame& frame : frames_) addresses.push_back(frame.code);
  std::sort(addresses.begin(), addresses.end());
  addresses.erase(std::unique(addresses.begin(), addresses.end()), addresses.end());
  code_copies_.resize(addresses.size());
  for (size_t i = 0; i < addresses.size(); ++i) {
    memory_.add(addresses[i], &code_copies_[i], kFirstInstruction);
  }
  if (!memory_.read_added()) return false;

  stack.clear();
  for (const RawFrame& frame : frames_) {
    const auto found = std::lower_bound(addresses.begin(), addresses.end(), frame.code);
    const PyCodeObject& copy = code_copies_[found - addresses.begin()];
    const ptrdiff_t instruction = (frame.instruction - (frame.code + kFirstInstruction)) / 2;
    if (instruction < -1 || instruction > copy.ob_base.ob_size) return false;
    auto code = codes_.find(memory_, frame.code, copy);
    if (code == nullptr) return false;
    if (!frame.is_generator && instruction < copy._co_firsttraceable) continue;  // not begun yet
    const int line = code->line_of(instruction);
    stack.push_back({std::move(code), line});
  }
  return true;
}

}  // namespace gputrail::profilers
#endif
