// The newest folded events, kept in memory so that a trigger can still have them raw.
#pragma once

#include <array>
#include <optional>

#include "otlp/encoder.h"
#include "recorder/assembly/path_table.h"

namespace gputrail {

// The ids from which a span's name, path and thread can be filled in later.
struct Origin {
  static constexpr uint32_t kNone = UINT32_MAX;

  uint64_t ring_id = 0;
  int32_t thread_id = 0;
  NameId name = kNone;  // GPU work has only the text
  PathId path = kNone;
  uint16_t period = 0;  // the budget's, when it began or was launched
};

// An execution in a compact form. Its name, attributes and error follow it in the buffer.
struct Packed {
  static void write(otlp::Writer& out, const otlp::Span& span, const Origin& origin);

  // The span lacks the name and the path that `origin` has ids for.
  static otlp::Span read(otlp::Reader& in, Origin& origin);

  otlp::SpanNumbers numbers;
  Origin origin;
  int32_t device;
  uint16_t name_size, attributes_size, error_size;
  otlp::Kind kind;
  bool failed;
};

class History {
 public:
  // Returns the buffer in which to pack an event that ended at `end_ns`. Buffers grow as they fill.
  otlp::Writer& writer_for(int64_t end_ns) {
    if (chunks_[newest_].size() >= kChunkBytes) {
      newest_ = (newest_ + 1) % kChunks;
      if (chunks_[newest_].size() != 0)
        complete_since_ns_ = std::max(complete_since_ns_, ends_[newest_]);
      chunks_[newest_].truncate(0);
      ends_[newest_] = 0;
    }
    ends_[newest_] = std::max(ends_[newest_], end_ns);
    const std::string_view written = chunks_[newest_].view();
    const uintptr_t next_write =
        reinterpret_cast<uintptr_t>(written.data()) + written.size() + 1024;
    __builtin_prefetch(reinterpret_cast<void*>(next_write), 1, 0);
    __builtin_prefetch(reinterpret_cast<void*>(next_write + 64), 1, 0);
    return chunks_[newest_];
  }

  // No event that ended after this has been pushed out.
  int64_t complete_since_ns() const { return complete_since_ns_; }

  // Calls visit(span, origin) for each, oldest first, and forgets them.
  template <class Visit>
  void take_all(Visit&& visit) {
    for (size_t age = 1; age <= kChunks; ++age) {
      otlp::Writer& chunk = chunks_[(newest_ + age) % kChunks];
      for (otlp::Reader in(chunk.view()); in.more();) {
        Origin origin;
        otlp::Span span = Packed::read(in, origin);
        visit(span, origin);
      }
      chunk.truncate(0);
    }
  }

 private:
  static constexpr size_t kChunkBytes = (256 - 16) << 10;  // with its last event, under 256 KB
  static constexpr size_t kChunks = 64;

  std::array<otlp::Writer, kChunks> chunks_;
  std::array<int64_t, kChunks> ends_ = {};
  int64_t complete_since_ns_ = 0;
  size_t newest_ = 0;
};

}  // namespace gputrail
