// A process that stands beside the job of `gputrail run`, and tells which signals it was sent.
//
// A signal to the job's process group or cgroup reaches the job by itself, and one to `run` alone
// does not. Nothing in a signal says which it was, but only the first kind comes here too.
// It is started with those signals blocked. For each byte of input it writes the ones that are
// pending, as 64 bits in which bit 0 is signal 1. It ends when its input does.
#include <signal.h>
#include <unistd.h>

#include <cstdint>

int main() {
  sigset_t blocked;
  sigprocmask(SIG_BLOCK, nullptr, &blocked);
  const timespec no_wait = {};
  for (char question; read(STDIN_FILENO, &question, 1) == 1;) {
    uint64_t seen = 0;
    for (int number; (number = sigtimedwait(&blocked, nullptr, &no_wait)) > 0;) {
      seen |= uint64_t{1} << (number - 1);
    }
    if (write(STDOUT_FILENO, &seen, sizeof seen) != sizeof seen) return 1;
  }
}
