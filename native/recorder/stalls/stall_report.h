// A report of a stall as a span, and the note by which `gputrail run` learns of one at once.
#pragma once

#include <string>

#include "otlp/encoder.h"

namespace gputrail {

class StallReport {
 public:
  // `json` is the object that docs/stalls.md describes. Times are the wall clock's.
  StallReport(std::string_view json, int64_t start_ns, int64_t now_ns);
  StallReport(const StallReport&) = delete;

  const otlp::Span& span() const { return span_; }

 private:
  otlp::Writer attributes_;
  otlp::Span span_;
};

// Rewrites the spool's file `stalled`. Call it once the report's batch is published.
void note_stall_in_spool(const std::string& spool);

}  // namespace gputrail
