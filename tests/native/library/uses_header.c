// Each function of the public header, from C. It never calls gputrail_start().
#include <gputrail.h>
#include <stddef.h>
#include <stdio.h>

int main(void) {
  const gputrail_name name = gputrail_intern("interned");
  gputrail_pop_range();
  gputrail_set_thread_name("solver");
  printf("%d %ld", gputrail_is_recording(), (long)gputrail_set_step(41));
  printf(" %ld", (long)gputrail_step());

  gputrail_push_range("pushed");
  const gputrail_range range = gputrail_range_begin(name);
  gputrail_mark(NULL);
  gputrail_message("not UTF-8: \xff");
  gputrail_register_allocation(UINT64_MAX, 100, "buffer", 1);
  gputrail_unregister_allocation(UINT64_MAX);
  gputrail_range_end(range);
  gputrail_range_end(range);
  gputrail_stream_range_end(gputrail_stream_range_begin(gputrail_intern("no GPU"), NULL));
  gputrail_pop_range();

  printf(" %d", gputrail_flush(10));
  gputrail_stop();
  gputrail_mark("after the stop");
  printf(" %d\n", gputrail_is_recording());
}
