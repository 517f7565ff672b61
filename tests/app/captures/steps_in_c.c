#define _POSIX_C_SOURCE 200809L
#include <gputrail.h>
#include <poll.h>
#include <stdio.h>

int main(void) {
  gputrail_start("trainer", "v1");
  puts("recording");
  fflush(stdout);
  struct pollfd input = {0, POLLIN, 0};
  for (int ended = 0; !ended;) {
    gputrail_step();
    gputrail_push_range("solve");
    ended = poll(&input, 1, 10);
    gputrail_pop_range();
  }
}
