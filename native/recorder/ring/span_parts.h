// Puts a span that is encoded already in the calling thread's ring, as several records if need be.
#pragma once

#include "recorder/ring/ring.h"

namespace gputrail {

// `scope` is the fields of its ScopeSpans. The first part that finds no room counts it as dropped.
inline void append_in_parts(std::string_view encoded, std::string_view scope) {
  constexpr size_t kPartBytes = 3900;  // two fill a block
  static_assert(kPartBytes <= kMaxTextBytes);
  for (size_t at = 0; at < encoded.size(); at += kPartBytes) {
    const bool last = at + kPartBytes >= encoded.size();
    const Payload part{SpanPartDetail{{}, at}, encoded.substr(at, kPartBytes), last ? scope : ""};
    if (Ring::current().append(RecordType::kSpanPart, last, part) == 0) return;
  }
}

}  // namespace gputrail
