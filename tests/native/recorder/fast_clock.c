// Preloaded into a process, this has its clocks go four hours in a second.
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { kSpeed = 4 * 3600, kSecond = 1000000000 };

static long read_ns(clockid_t clock) {
  struct timespec now;
  syscall(SYS_clock_gettime, clock, &now);
  return now.tv_sec * kSecond + now.tv_nsec;
}

int clock_gettime(clockid_t clock, struct timespec* now) {
  static long began_ns, wall_offset_ns;
  if (clock != CLOCK_REALTIME && clock != CLOCK_MONOTONIC) {
    return syscall(SYS_clock_gettime, clock, now);
  }
  if (began_ns == 0) {
    began_ns = read_ns(CLOCK_MONOTONIC);
    wall_offset_ns = read_ns(CLOCK_REALTIME) - began_ns;
  }
  long ns = began_ns + (read_ns(CLOCK_MONOTONIC) - began_ns) * kSpeed;
  if (clock == CLOCK_REALTIME) ns += wall_offset_ns;
  *now = (struct timespec){ns / kSecond, ns % kSecond};
  return 0;
}
