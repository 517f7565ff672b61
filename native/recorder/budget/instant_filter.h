// Chooses which markers, messages, allocations and samples to drop while they are rationed.
//
// What is kept must not mislead: an allocation that is kept has its free, or it would read as a
// leak, and the peak of memory in use is kept to within 1%.
#pragma once

#include <map>
#include <unordered_set>

#include "otlp/encoder.h"

namespace gputrail {

class InstantFilter {
 public:
  bool keeps(const otlp::Span& span, bool has_room);

 private:
  static constexpr size_t kMaxDropped = 1 << 18;

  bool is_new_peak(const otlp::Span& allocation);

  std::unordered_set<uint64_t> dropped_[2];  // live addresses: [0] registered, [1] the driver's
  std::map<int64_t, int64_t> peaks_;         // by device
};

}  // namespace gputrail
