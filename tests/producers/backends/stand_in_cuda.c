// Answers as the CUDA driver's profiler calls do, and prints each call that succeeds.
#include <stdio.h>

int forced_status;
static _Thread_local int has_context;

static int answer(const char* call) {
  if (forced_status != 0) return forced_status;
  if (!has_context) return 201;
  puts(call);
  fflush(stdout);
  return 0;
}

void use_gpu(void) { has_context = 1; }
int cuInit(void) { return puts("cuInit") < 0; }
int cuProfilerStart(void) { return answer("START"); }
int cuProfilerStop(void) { return answer("STOP"); }
