// Turns ExportTraceServiceRequest messages, gputrail's or anyone's, into Arrow columns.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "otlp/columns.h"
#include "otlp/json.h"
#include "otlp/summary.h"
#include "otlp/vocabulary.h"

namespace gputrail::otlp {

// schemas/store/tables.py declares and describes these columns, under the same names.
struct SpanColumns {
  Column<int64_t> trace_id_high, trace_id_low, span_id, parent_span_id, start_ns, duration_ns,
      self_ns, thread_id, device, stream, step, bytes, address, in_use_bytes, cache_misses,
      correlation_id, graph_id, graph_node_id;
  Column<double> flops;
  Column<int8_t> unfinished, folded;
  TextColumn resource, scope, kind, name, path, thread_name, color, capture_id, status,
      status_message, span_kind, attributes, events, links, otlp_fields, short_name, grid, block,
      allocator;

  template <class Visit>
  void for_each(Visit&& visit) {
    visit("trace_id_high", trace_id_high), visit("trace_id_low", trace_id_low);
    visit("span_id", span_id), visit("parent_span_id", parent_span_id);
    visit("start_ns", start_ns), visit("duration_ns", duration_ns), visit("self_ns", self_ns);
    visit("thread_id", thread_id), visit("device", device), visit("stream", stream);
    visit("step", step), visit("bytes", bytes), visit("address", address);
    visit("in_use_bytes", in_use_bytes), visit("cache_misses", cache_misses);
    visit("flops", flops), visit("unfinished", unfinished), visit("resource", resource);
    visit("scope", scope), visit("kind", kind), visit("name", name), visit("path", path);
    visit("thread_name", thread_name), visit("color", color), visit("capture_id", capture_id);
    visit("status", status), visit("status_message", status_message);
    visit("span_kind", span_kind), visit("attributes", attributes), visit("events", events);
    visit("links", links), visit("otlp_fields", otlp_fields);
    visit("correlation_id", correlation_id), visit("graph_id", graph_id);
    visit("graph_node_id", graph_node_id), visit("short_name", short_name);
    visit("grid", grid), visit("block", block), visit("allocator", allocator);
    visit("folded", folded);
  }
};

// One ResourceSpans: the unit that is numbered, and dropped if it was seen before.
struct DecodedBatch {
  size_t message;    // which call of decode() it came from
  size_t rows;       // its rows follow those of the batch before it
  int32_t resource;  // a code in the dictionary of the `resource` column
  int64_t heartbeat_ns = 0;
  std::string heartbeat;    // the heartbeat's attributes as JSON; empty if there is none
  std::string open_ranges;  // the heartbeat's events as JSON
  std::string captures;     // its notes on captures, as JSON objects with commas between
};

class Decoder {
 public:
  // `expected_bytes`, the size of all the messages to come, only saves reallocation.
  explicit Decoder(size_t expected_bytes = 0);

  // Appends the spans of one message. If it is not OTLP, appends nothing and says why.
  std::optional<std::string> decode(std::string_view message);

  size_t rows() const { return rows_; }
  const std::vector<DecodedBatch>& batches() const { return batches_; }

  const SummaryRows& summaries() const { return summaries_; }

  // The columns, each either untouched or long enough for all the rows.
  SpanColumns& finish();

 private:
  // The attributes that have a column. A scope's are the defaults for its spans.
  struct Promoted {
    enum Number {
      kSelf,
      kThread,
      kDevice,
      kStream,
      kStep,
      kBytes,
      kAddress,
      kInUse,
      kMisses,
      kCorrelation,
      kGraph,
      kGraphNode,
      kNumbers
    };
    static constexpr int32_t kNoText = -1;

    bool has(Number which) const { return present >> which & 1; }

    int64_t numbers[kNumbers] = {};
    uint32_t present = 0;
    int32_t path = kNoText, thread_name = kNoText, color = kNoText, capture = kNoText;
    int32_t grid = kNoText, block = kNoText, allocator = kNoText;
    double flops = -1;
    Kind kind = Kind::kSpan;
    bool unfinished = false, folded = false;
  };

  struct SpanFields;

  void decode_batch(std::string_view resource_spans);
  void decode_scope(std::string_view scope_spans, std::string_view resource_schema_url);
  [[gnu::flatten]] void decode_span(std::string_view span, const Promoted& defaults, int32_t scope);
  [[gnu::noinline]] Reader decode_other_field(Reader in, uint32_t tag, SpanFields& fields);
  bool promote(const Attribute& attribute, Promoted& into);
  bool promote_text(std::string_view key, std::string_view text, Promoted& into);
  void add_row(const SpanFields& fields, const Promoted& promoted, int32_t scope);
  [[gnu::noinline]] void add_summary(const SpanFields& fields, const Promoted& promoted);
  [[gnu::noinline]] void add_capture_note(const SpanFields& fields, const Promoted& promoted);
  void add_promoted(const Promoted& promoted);
  int32_t short_name_of(int32_t name_code, std::string_view name);

  SpanColumns columns_;
  std::vector<DecodedBatch> batches_;
  SummaryRows summaries_;
  std::vector<int32_t> short_names_;  // by the code of the name
  size_t rows_ = 0;
  size_t messages_ = 0;
  Json attributes_, events_, links_, others_;  // of the span being decoded
};

}  // namespace gputrail::otlp
