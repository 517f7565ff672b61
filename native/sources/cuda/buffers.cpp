#include "sources/cuda/buffers.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "sources/cuda/monitor.h"

namespace gputrail::cuda::buffers {
namespace {

constexpr size_t kMaxBuffers = 256, kMaxIdle = 8, kFilledToWake = 8;

// The lists have room for every buffer, so that a callback never has to allocate for them.
struct Pool {
  Pool() {
    idle.reserve(kMaxBuffers);
    lent.reserve(kMaxBuffers);
    filled.reserve(kMaxBuffers);
  }

  std::mutex mutex;
  std::vector<uint8_t*> idle, lent;
  std::vector<Filled> filled;
  size_t allocated = 0;
  uint64_t exchanges = 0;
};

Pool& pool = *new Pool;  // never destroyed: CUPTI's thread outlives main()

}  // namespace

void CUPTIAPI lend(uint8_t** buffer, size_t* size, size_t* max_records) noexcept {
  *buffer = nullptr;
  *size = 0;
  *max_records = 0;
  if (is_forked_child()) return;
  const std::lock_guard<std::mutex> lock(pool.mutex);
  ++pool.exchanges;
  if (!pool.idle.empty()) {
    *buffer = pool.idle.back();
    pool.idle.pop_back();
  } else if (pool.allocated < kMaxBuffers) {
    // This uses malloc, since a profiler that takes over is handed our buffers, and may free them.
    *buffer = static_cast<uint8_t*>(std::malloc(kBufferBytes));
    pool.allocated += *buffer != nullptr;
  }
  if (*buffer == nullptr) return;
  pool.lent.push_back(*buffer);
  *size = kBufferBytes;
}

void CUPTIAPI take_back(CUcontext, uint32_t, uint8_t* buffer, size_t,
                        size_t filled_bytes) noexcept {
  if (is_forked_child()) return;
  std::unique_lock<std::mutex> lock(pool.mutex);
  const auto ours = std::find(pool.lent.begin(), pool.lent.end(), buffer);
  if (ours == pool.lent.end()) return;  // an earlier profiler's
  pool.lent.erase(ours);
  ++pool.exchanges;
  pool.filled.push_back({buffer, std::min(filled_bytes, kBufferBytes)});
  const bool many = pool.filled.size() == kFilledToWake;
  lock.unlock();
  if (many) wake_monitor();
}

std::vector<Filled> take_filled() {
  const std::lock_guard<std::mutex> lock(pool.mutex);
  std::vector<Filled> taken = pool.filled;
  pool.filled.clear();
  return taken;
}

void recycle(uint8_t* buffer) {
  std::unique_lock<std::mutex> lock(pool.mutex);
  if (pool.idle.size() < kMaxIdle) return pool.idle.push_back(buffer);
  --pool.allocated;
  lock.unlock();
  std::free(buffer);
}

Usage usage() {
  const std::lock_guard<std::mutex> lock(pool.mutex);
  return {pool.exchanges, pool.lent.size()};
}

void write_off_lent() {
  const std::lock_guard<std::mutex> lock(pool.mutex);
  pool.lent.clear();
}

}  // namespace gputrail::cuda::buffers
