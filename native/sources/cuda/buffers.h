// The bounded pool of buffers that CUPTI fills with activity records.
#pragma once

#include <cupti_activity.h>

#include <vector>

namespace gputrail::cuda::buffers {

// Buffers are small, since CUPTI holds one back until all its kernels have ended or it is full.
constexpr size_t kBufferBytes = 256 << 10;

struct Filled {
  uint8_t* data;
  size_t bytes;
};

// CUPTI's two callbacks. With none to lend, CUPTI drops records, and counts them.
void CUPTIAPI lend(uint8_t** buffer, size_t* size, size_t* max_records) noexcept;
void CUPTIAPI take_back(CUcontext, uint32_t, uint8_t* buffer, size_t, size_t filled_bytes) noexcept;

std::vector<Filled> take_filled();
void recycle(uint8_t* buffer);

struct Usage {
  uint64_t exchanges;  // requests and returns so far
  size_t lent;         // and not yet back
};
Usage usage();

// Forgets the lent buffers, which will never come back once another profiler has been given them.
void write_off_lent();

}  // namespace gputrail::cuda::buffers
