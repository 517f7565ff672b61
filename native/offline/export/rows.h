// A batch of stored spans, in the Arrow buffers that DuckDB gave.
#pragma once

#include <array>

#include "otlp/arrow_columns.h"
#include "otlp/promoted.h"
#include "otlp/text.h"

namespace gputrail::exports {

using namespace otlp::promoted;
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
    visit("start_ns", start_ns);
    visit("duration_ns", duration_ns);
    visit("unfinished", unfinished);
    visit("process_number", process_number);
    visit("trace_id_high", trace_id_high);
    visit("trace_id_low", trace_id_low);
    visit("span_id", span_id);
    visit("parent_span_id", parent_span_id);
    visit("flops", flops);
    visit("kind", kind_name);
    visit("name", name);
    visit("status", status);
    visit("status_message", status_message);
    visit("span_kind", span_kind);
    visit("attributes", attributes);
    visit("events", events);
    visit("links", links);
    visit("scope", scope);
    visit("otlp_fields", otlp_fields);
    visit("resource", resource);
    for (size_t i = 0; i < numbers.size(); ++i) visit(kNumbers[i].column, numbers[i]);
    for (size_t i = 0; i < texts.size(); ++i) visit(kTexts[i].column, texts[i]);
  }

  otlp::Kind kind(size_t row) const {
    const size_t index = otlp::index_of(otlp::kKindNames, kind_name[row]);
    return index < std::size(otlp::kKindNames) ? static_cast<otlp::Kind>(index) : otlp::Kind::kSpan;
  }

  // These two leave out the values that the decoder assumes by default.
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
