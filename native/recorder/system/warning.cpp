#include "recorder/system/warning.h"

#include <sys/uio.h>
#include <unistd.h>

#include <atomic>

namespace gputrail {

namespace {
// This is a pointer, as a thread_local with a destructor takes the loader's lock.
thread_local const std::function<void(std::string_view)>* thread_relay = nullptr;
}  // namespace

void relay_warnings(const std::function<void(std::string_view)>* relay) { thread_relay = relay; }

void warn_once(Warning kind, std::string_view message) {
  static std::atomic<unsigned> warned{0};
  const unsigned bit = 1u << static_cast<unsigned>(kind);
  if (warned.fetch_or(bit, std::memory_order_relaxed) & bit) return;
  thread_relay ? (*thread_relay)(message) : print_warning(message);
}

void print_warning(std::string_view message) {
  const auto part = [](std::string_view text) {
    return iovec{const_cast<char*>(text.data()), text.size()};
  };
  const iovec line[] = {part("gputrail: "), part(message), part("\n")};
  [[maybe_unused]] const ssize_t written = writev(STDERR_FILENO, line, 3);
}

}  // namespace gputrail
