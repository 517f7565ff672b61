// Reads CUPTI's activity records: kernels, copies, memsets and the driver's allocations.
#pragma once

#include <deque>
#include <unordered_map>

#include "sources/cuda/buffers.h"
#include "sources/cuda/cupti_library.h"
#include "sources/cuda/gpu_work.h"

namespace gputrail::cuda {

class ActivityReader {
 public:
  // `offset_ns` takes CUPTI's times to the wall clock.
  void read(const Cupti& cupti, const buffers::Filled& buffer, int64_t offset_ns);

  // Whether so many records in a row had no times that tracing is of no use.
  bool has_lost_timing() const { return invalid_in_a_row_ >= kMaxInvalidInARow; }

 private:
  static constexpr uint64_t kMaxInvalidInARow = 100'000;

  void add(const CUpti_Activity& record);
  void add_kernel(const CUpti_ActivityKernel9& kernel);
  void add_memory(const CUpti_ActivityMemory3& memory);
  template <class Record>
  void add_copy(const Record& copy, uint32_t correlation_id);
  template <class Record>
  void add_timed(const Record& record, otlp::Kind kind, std::string_view name,
                 uint32_t correlation_id);
  bool count_if_invalid(uint64_t start, uint64_t end);
  std::string_view demangled(const char* symbol);

  WorkWriter writer_;
  int64_t offset_ns_ = 0, earliest_ns_ = 0;
  uint64_t invalid_in_a_row_ = 0;
  std::deque<std::string> symbols_;
  std::unordered_map<std::string_view, std::string> names_;  // keyed by views of `symbols_`
  size_t name_bytes_ = 0;
};

}  // namespace gputrail::cuda
