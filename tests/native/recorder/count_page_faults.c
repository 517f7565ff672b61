// Preloaded, it turns a request for the hardware's cache misses into one for page faults, which the
// kernel counts on any machine. All the rest is the real perf event.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <linux/perf_event.h>
#include <stdarg.h>
#include <sys/syscall.h>

long syscall(long number, ...) {
  static long (*real)(long, ...);
  if (!real) *(void**)&real = dlsym(RTLD_NEXT, "syscall");
  long given[6];
  va_list list;
  va_start(list, number);
  for (int i = 0; i < 6; ++i) given[i] = va_arg(list, long);
  va_end(list);
  struct perf_event_attr* event = (struct perf_event_attr*)given[0];
  if (number == SYS_perf_event_open && event->type == PERF_TYPE_HARDWARE &&
      event->config == PERF_COUNT_HW_CACHE_MISSES) {
    event->type = PERF_TYPE_SOFTWARE;
    event->config = PERF_COUNT_SW_PAGE_FAULTS;
  }
  return real(number, given[0], given[1], given[2], given[3], given[4], given[5]);
}
