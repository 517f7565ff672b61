// A batch of stored spans, in the Arrow buffers that DuckDB gave.
#pragma once

#include <algorithm>
#include <array>

#include "otlp/arrow_columns.h"
#include "otlp/vocabulary.h"

namespace gputrail::exports {

// The columns that were attributes, and become attributes again.
struct Promoted {
  std::string_view column, key;
};
constexpr Promoted kNumbers[] = {
    {"self_ns", otlp::key::kSelf},       {"bytes", otlp::key::kBytes},
    {"thread_id", otlp::key::kThreadId}, {"device", otlp::key::kDevice},
    {"stream", otlp::key::kStream},      {"correlation_id", otlp::key::kCorrelation},
    {"address", otlp::key::kAddress},    {"step", otlp::key::kStep},
    {"in_use_bytes", otlp::key::kInUse}, {"cache_misses", otlp::key::kCacheMisses},
    {"graph_id", otlp::key::kGraph},     {"graph_node_id", otlp::key::kGraphNode}};
constexpr Promoted kTexts[] = {
    {"path", otlp::key::kPath},          {"thread_name", otlp::key::kThreadName},
    {"grid", otlp::key::kGrid},          {"block", otlp::key::kBlock},
    {"color", otlp::key::kColor},        {"capture_id", otlp::key::kCapture},
    {"allocator", otlp::key::kAllocator}};
enum Number : size_t { kSelf, kBytes, kThreadId, kDevice, kStream, kCorrelation, kAddress };
enum Text : size_t { kPath, kThreadName };

using otlp::kSpanKinds;
using otlp::kStatuses;

// The size of `names` if it is not among them.
template <size_t Size>
size_t index_of(const std::string_view (&names)[Size], std::string_view name) {
  return std::find(names, names + Size, name) - names;
}

using arrow::Fixed;
using arrow::Texts;

struct Rows {
  size_t size = 0;
  Fixed<int64_t> start_ns, duration_ns, unfinished, process_number;
  Fixed<uint64_t> trace_id_high, trace_id_low, span_id, parent_span_id;
  Fixed<double> flops;
  Texts kind_name, name, status, status_message, span_kind;
  Texts attributes, events, links, scope, otlp_fields, resource;  // JSON
  std::array<Fixed<int64_t>, std::size(kNumbers)> numbers;
  std::array<Texts, std::size(kTexts)> texts;

  template <class Visit>
  void for_each(Visit visit) {
    visit("start_ns", start_ns), visit("duration_ns", duration_ns);
    visit("unfinished", unfinished), visit("process_number", process_number);
    visit("trace_id_high", trace_id_high), visit("trace_id_low", trace_id_low);
    visit("span_id", span_id), visit("parent_span_id", parent_span_id);
    visit("flops", flops), visit("kind", kind_name), visit("name", name);
    visit("status", status), visit("status_message", status_message);
    visit("span_kind", span_kind), visit("attributes", attributes), visit("events", events);
    visit("links", links), visit("scope", scope), visit("otlp_fields", otlp_fields);
    visit("resource", resource);
    for (size_t i = 0; i < numbers.size(); ++i) visit(kNumbers[i].column, numbers[i]);
    for (size_t i = 0; i < texts.size(); ++i) visit(kTexts[i].column, texts[i]);
  }

  otlp::Kind kind(size_t row) const {
    const size_t index = index_of(otlp::kKindNames, kind_name[row]);
    return index < std::size(otlp::kKindNames) ? static_cast<otlp::Kind>(index) : otlp::Kind::kSpan;
  }

  // These two leave out what the decoder takes for granted.
  std::optional<int64_t> explicit_number(size_t which, size_t row, otlp::Kind kind) const {
    const auto value = numbers[which][row];
    if (which == kBytes && kind == otlp::Kind::kRange && value == 0) return {};
    const bool has_default = which == kSelf && kind != otlp::Kind::kSpan && unfinished[row] != 1;
    return has_default && value == duration_ns[row] ? std::nullopt : value;
  }
  bool has_explicit_text(size_t which, size_t row, otlp::Kind kind) const {
    return texts[which].has(row) &&
           (which != kPath || kind != otlp::Kind::kRange || texts[kPath][row] != name[row]);
  }
};

}  // namespace gputrail::exports
