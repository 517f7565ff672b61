// Names one of the application's own OpenTelemetry spans.
#pragma once

#include <cstdint>

namespace gputrail {

// Saved in checkpoints as it is. A span id of 0 is "none".
struct SpanIds {
  uint64_t trace_id_high = 0, trace_id_low = 0, span_id = 0;

  bool operator!=(const SpanIds& other) const {
    return span_id != other.span_id || trace_id_low != other.trace_id_low ||
           trace_id_high != other.trace_id_high;
  }
};

}  // namespace gputrail
