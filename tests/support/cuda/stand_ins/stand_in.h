// Stand-ins for NVIDIA's driver, CUPTI and NVML, compiled against their real headers. They keep the
// documented rules, and abort on a call that would harm a real program. This is how tests drive
// them.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>

extern "C" {

// The driver. While a stream is held, what is put on it follows without a gap and does not happen.
void stand_in_hold(void* stream, int held);
void stand_in_run(void* stream, int64_t duration_ns);
void stand_in_reset(int device);
int stand_in_events();

// CUPTI. One of the two callback ids may be 0; a runtime call encloses its driver call.
void stand_in_call(uint32_t runtime_id, uint32_t driver_id, uint32_t correlation_id, int result);

struct StandInWork {
  enum Kind { kKernel, kCopy, kPeerCopy, kMemset, kAlloc, kFree } kind;
  uint32_t correlation_id, device, stream, graph;
  int32_t grid[3], block[3], direction, from, to;
  uint64_t start_ns, end_ns, bytes, address, graph_node;
  const char* name;
};

// Work with no end yet is incomplete, and holds its buffer back until a forced flush.
void stand_in_report(const StandInWork* work);
void stand_in_deliver();
void stand_in_finish_running();
void stand_in_drop(size_t records);

// What another profiler does.
int stand_in_other_subscribes();
void stand_in_other_unsubscribes();
void stand_in_other_takes_buffers();
void stand_in_other_sets_clock();
void stand_in_other_finalises();
int stand_in_is_clean();  // whether that profiler would find CUPTI as if nobody had used it
}

inline void require(bool rule, const char* what) {
  if (rule) return;
  std::fprintf(stderr, "stand-in: %s\n", what);
  std::abort();
}
