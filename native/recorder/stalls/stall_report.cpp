#include "recorder/stalls/stall_report.h"

#include "otlp/text.h"
#include "recorder/system/files.h"

namespace gputrail {

StallReport::StallReport(std::string_view json, int64_t start_ns, int64_t now_ns) {
  otlp::put_string(attributes_, otlp::span::kAttribute, otlp::kStall, otlp::repair_utf8(json));
  span_.kind = otlp::Kind::kMarker;
  span_.name = otlp::kStall;
  span_.trace_id_high = random_id();
  span_.trace_id_low = span_.span_id = now_ns;
  span_.start_ns = std::min(start_ns, now_ns);  // the clock may have been set back
  span_.duration_ns = now_ns - span_.start_ns;
  span_.attributes = attributes_.view();
}

void note_stall_in_spool(const std::string& spool) try {
  write_file(spool + "/stalled", otlp::hex(random_id()));
} catch (const std::system_error&) {
  // The report is stored by the next ordinary round.
}

}  // namespace gputrail
