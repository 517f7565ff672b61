/* gputrail for C and C++. Link with libgputrail; in CMake, find_package(gputrail) gives the target
 * gputrail::gputrail.
 *
 * Any thread may call any of this. No call fails, throws or waits for the GPU, and while nothing is
 * being recorded each is a cheap no-op. Text is UTF-8, is copied, and may be null. A process has
 * one recorder, which Python's gputrail and NVTX feed too. */
#ifndef GPUTRAIL_H_
#define GPUTRAIL_H_

#include <stdint.h>

#ifdef __cplusplus
#define GPUTRAIL_NOEXCEPT noexcept
extern "C" {
#else
#define GPUTRAIL_NOEXCEPT
#endif

#if defined(__GNUC__) && !defined(__clang__)
#define GPUTRAIL_HOT __attribute__((noplt))
#else
#define GPUTRAIL_HOT
#endif

#pragma GCC visibility push(default)

/* Begins recording, and returns whether it is on. Labels that are null come from the environment.
 * Under `gputrail run` it is not needed, and only changes the labels. It may set two variables in
 * the environment, so call it before other threads use that. */
int gputrail_start(const char* service, const char* version) GPUTRAIL_NOEXCEPT;
int gputrail_is_recording(void) GPUTRAIL_NOEXCEPT;

/* Waits for the events so far to reach the spool, and returns whether they did. */
int gputrail_flush(double timeout_s) GPUTRAIL_NOEXCEPT;

/* Flushes and ends recording. It also runs at exit. */
void gputrail_stop(void) GPUTRAIL_NOEXCEPT;

/* A name, looked up once. It lasts as long as the process, also across stop and fork. */
typedef uint32_t gputrail_name;
gputrail_name gputrail_intern(const char* name) GPUTRAIL_NOEXCEPT;

/* The cheapest range. It encloses what its thread does until any thread ends it. */
typedef uint64_t gputrail_range;
GPUTRAIL_HOT gputrail_range gputrail_range_begin(gputrail_name name) GPUTRAIL_NOEXCEPT;
GPUTRAIL_HOT void gputrail_range_end(gputrail_range range) GPUTRAIL_NOEXCEPT;

/* A range that also gets its time on a cudaStream_t or CUstream, which must outlive it. */
typedef struct {
  gputrail_range range;
  void* timing;
  gputrail_name name;
} gputrail_stream_range;
gputrail_stream_range gputrail_stream_range_begin(gputrail_name name,
                                                  void* stream) GPUTRAIL_NOEXCEPT;
void gputrail_stream_range_end(gputrail_stream_range range) GPUTRAIL_NOEXCEPT;

/* Ranges on a stack of the calling thread's. A pop with nothing to end does nothing. */
void gputrail_push_range(const char* name) GPUTRAIL_NOEXCEPT;
void gputrail_pop_range(void) GPUTRAIL_NOEXCEPT;

void gputrail_mark(const char* name) GPUTRAIL_NOEXCEPT;
void gputrail_message(const char* text) GPUTRAIL_NOEXCEPT;
void gputrail_set_thread_name(const char* name) GPUTRAIL_NOEXCEPT;

/* Memory that counts in the ranges around it. `device` is its number, or -1. */
void gputrail_register_allocation(uint64_t address, uint64_t bytes, const char* name,
                                  int device) GPUTRAIL_NOEXCEPT;
void gputrail_unregister_allocation(uint64_t address) GPUTRAIL_NOEXCEPT;

/* Begins the process's next step, or the step `number`, and returns its number. */
int64_t gputrail_step(void) GPUTRAIL_NOEXCEPT;
int64_t gputrail_set_step(int64_t number) GPUTRAIL_NOEXCEPT;

#pragma GCC visibility pop

#ifdef __cplusplus
}

namespace gputrail {

/* A range from here to the end of the scope. */
class ScopedRange {
 public:
  explicit ScopedRange(gputrail_name name) noexcept : range_(gputrail_range_begin(name)) {}
  explicit ScopedRange(const char* name) noexcept : ScopedRange(gputrail_intern(name)) {}
  ScopedRange(const ScopedRange&) = delete;
  ScopedRange& operator=(const ScopedRange&) = delete;
  ~ScopedRange() { gputrail_range_end(range_); }

 private:
  gputrail_range range_;
};

/* The same, with its time on a stream. */
class ScopedStreamRange {
 public:
  ScopedStreamRange(const char* name, void* stream) noexcept
      : range_(gputrail_stream_range_begin(gputrail_intern(name), stream)) {}
  ScopedStreamRange(const ScopedStreamRange&) = delete;
  ScopedStreamRange& operator=(const ScopedStreamRange&) = delete;
  ~ScopedStreamRange() { gputrail_stream_range_end(range_); }

 private:
  gputrail_stream_range range_;
};

} /* namespace gputrail */

/* A ScopedRange whose name, a string literal, is looked up only once. */
#define GPUTRAIL_RANGE(literal) GPUTRAIL_RANGE_(literal, __COUNTER__)
#define GPUTRAIL_RANGE_(literal, n) GPUTRAIL_RANGE_NUMBERED_(literal, n)
#define GPUTRAIL_RANGE_NUMBERED_(literal, n)                                  \
  static const gputrail_name gputrail_name_##n = gputrail_intern("" literal); \
  const ::gputrail::ScopedRange gputrail_range_##n(gputrail_name_##n)

#endif /* __cplusplus */
#endif /* GPUTRAIL_H_ */
