// Records, on the calling thread, each CUDA call that puts work on the GPU, allocates or waits.
//
// A launch leaves its correlation id in the thread's ring, among that thread's ranges. So a range
// costs nothing more while kernels are traced, and no clock has a part in the attribution.
#pragma once

#include "sources/cuda/cupti_library.h"

namespace gputrail::cuda {

// Returns CUPTI's answer. It is a refusal while another profiler is subscribed.
CUptiResult subscribe_to_calls(const Cupti& cupti, CUpti_SubscriberHandle& subscriber);

// Counts the kernel and graph launches that succeeded while no graph was being captured.
uint64_t launches_so_far();

// CUPTI's ids wrap at 32 bits. This gives the id that the call with those low bits had, or 0.
uint64_t unwrap_reported(uint32_t correlation_id);

}  // namespace gputrail::cuda
