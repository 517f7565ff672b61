#include "offline/export/otlp_export.h"

#include "offline/export/otlp_forms.h"
#include "offline/export/stored_json.h"
#include "otlp/tags.h"

namespace gputrail::exports {
namespace {

using namespace otlp;
using traces::Json;

constexpr size_t kRequestBytes = 900'000;

constexpr Field kResourceSpans{request::kResourceSpans, "resourceSpans", true},
    kResource{resource_spans::kResource, "resource"},
    kScopeSpans{resource_spans::kScopeSpans, "scopeSpans", true},
    kScope{scope_spans::kScope, "scope"}, kSpan{scope_spans::kSpan, "spans", true},
    kSpanAttribute{span::kAttribute, "attributes", true}, kKey{key_value::kKey, "key"},
    kValue{key_value::kValue, "value"}, kString{any_value::kString, "stringValue"},
    kInt{any_value::kInt, "intValue"}, kDouble{any_value::kDouble, "doubleValue"},
    kBool{any_value::kBool, "boolValue"}, kElement{any_value::kElement, "values", true};

template <class Form>
class Request {
 public:
  explicit Request(const Rows& rows) : rows_(rows) {}

  // Writes one resource's rows from `row` on, until the request is full. Returns the next row.
  size_t fill(size_t row) {
    const std::string_view resource = rows_.resource[row];
    const std::string schema_url = resource_schema_url(row);
    const auto belongs = [&] {
      return row < rows_.size && out_.view().size() < kRequestBytes &&
             rows_.resource[row] == resource;
    };
    out_.begin_request();
    out_.open(kResourceSpans);
    out_.open(kResource);
    stored_attributes({resource::kAttribute, "attributes", true}, resource);
    out_.close();
    do {
      const std::string_view scope = rows_.scope[row];
      out_.open(kScopeSpans);
      write_scope(scope);
      do {
        write_span(row++);
      } while (belongs() && rows_.scope[row] == scope);
      out_.close();
    } while (belongs() && resource_schema_url(row) == schema_url);
    if (!schema_url.empty()) out_.text({resource_spans::kSchemaUrl, "schemaUrl"}, schema_url);
    out_.close();
    out_.end_request();
    return row;
  }

  std::string_view view() const { return out_.view(); }

 private:
  std::string resource_schema_url(size_t row) {
    const Json* const scope = parse_stored(parser_, rows_.scope[row]);
    const Json* const url = scope != nullptr ? scope->find("resource_schema_url") : nullptr;
    return std::string(url != nullptr ? url->text(spare_) : "");
  }

  void write_scope(std::string_view stored) {
    const Json* const scope = parse_stored(parser_, stored);
    if (scope == nullptr) return;
    out_.open(kScope);
    copy_text({scope::kName, "name"}, scope->find("name"));
    copy_text({scope::kVersion, "version"}, scope->find("version"));
    members({scope::kAttribute, "attributes", true}, scope->find("attributes"));
    out_.close();
    copy_text({scope_spans::kSchemaUrl, "schemaUrl"}, scope->find("schema_url"));
  }

  void write_span(size_t row) {
    const Kind kind = rows_.kind(row);
    out_.open(kSpan);
    if (const auto high = rows_.trace_id_high[row])
      out_.id({span::kTraceId, "traceId"}, {*high, rows_.trace_id_low[row].value_or(0)});
    if (const auto id = rows_.span_id[row]) out_.id({span::kSpanId, "spanId"}, {*id});
    if (const auto id = rows_.parent_span_id[row])
      out_.id({span::kParentSpanId, "parentSpanId"}, {*id});
    out_.text({span::kName, "name"}, rows_.name[row]);
    if (const size_t i = index_of(kSpanKinds, rows_.span_kind[row]); i < std::size(kSpanKinds))
      out_.small({span::kKind, "kind"}, i + 1);

    const uint64_t start_ns = rows_.start_ns[row].value_or(0);
    const auto duration_ns = rows_.duration_ns[row];
    out_.time({span::kStart, "startTimeUnixNano"}, start_ns);
    out_.time({span::kEnd, "endTimeUnixNano"},
              duration_ns || !has_duration(kind) ? start_ns + duration_ns.value_or(0) : 0);

    write_columns(row, kind);
    stored_attributes(kSpanAttribute, rows_.attributes[row]);
    write_events(row);
    write_links(row);
    if (const Json* const others = parse_stored(parser_, rows_.otlp_fields[row])) {
      copy_text({span::kTraceState, "traceState"}, others->find("trace_state"));
      copy_dropped(span::kDroppedAttributes, *others);
      copy_count({span::kDroppedEvents, "droppedEventsCount"},
                 others->find("dropped_events_count"));
      copy_count({span::kDroppedLinks, "droppedLinksCount"}, others->find("dropped_links_count"));
      copy_count({span::kFlags, "flags"}, others->find("flags"));
    }
    if (rows_.status.has(row) || rows_.status_message.has(row)) {
      out_.open({span::kStatus, "status"});
      if (rows_.status_message.has(row))
        out_.text({status::kMessage, "message"}, rows_.status_message[row]);
      if (rows_.status.has(row))
        out_.small({status::kCode, "code"}, index_of(kStatuses, rows_.status[row]) + 1);
      out_.close();
    }
    out_.close();
  }

  [[gnu::flatten]] void write_columns(size_t row, Kind kind) {
    if (kind != Kind::kSpan)
      attribute(kSpanAttribute, key::kKind, [&] { out_.text(kString, name_of(kind)); });
    for (size_t i = 0; i < std::size(kTexts); ++i) {
      if (rows_.has_explicit_text(i, row, kind))
        attribute(kSpanAttribute, kTexts[i].key, [&] { out_.text(kString, rows_.texts[i][row]); });
    }
    for (size_t i = 0; i < std::size(kNumbers); ++i) {
      if (const auto number = rows_.explicit_number(i, row, kind))
        attribute(kSpanAttribute, kNumbers[i].key, [&] { out_.integer(kInt, *number); });
    }
    if (const auto flops = rows_.flops[row])
      attribute(kSpanAttribute, key::kFlops, [&] { out_.real(kDouble, *flops); });
    if (rows_.unfinished[row] == 1)
      attribute(kSpanAttribute, key::kUnfinished, [&] { out_.flag(kBool, true); });
  }

  void write_events(size_t row) {
    const Json* const events = parse_stored(parser_, rows_.events[row]);
    if (events == nullptr) return;
    for (const Json& one : *events) {
      out_.open({span::kEvent, "events", true});
      if (const Json* const time = one.find("time_ns"))
        out_.time({event::kTime, "timeUnixNano"}, number_from<uint64_t>(time->raw).value_or(0));
      copy_text({event::kName, "name"}, one.find("name"));
      members({event::kAttribute, "attributes", true}, one.find("attributes"));
      copy_dropped(event::kDroppedAttributes, one);
      out_.close();
    }
  }

  void write_links(size_t row) {
    const Json* const links = parse_stored(parser_, rows_.links[row]);
    if (links == nullptr) return;
    for (const Json& one : *links) {
      out_.open({span::kLink, "links", true});
      if (const Json* const id = one.find("trace_id"))
        out_.id({link::kTraceId, "traceId"}, {id_part(id->raw, 0), id_part(id->raw, 1)});
      if (const Json* const id = one.find("span_id"))
        out_.id({link::kSpanId, "spanId"}, {id_part(id->raw, 0)});
      copy_text({link::kTraceState, "traceState"}, one.find("trace_state"));
      members({link::kAttribute, "attributes", true}, one.find("attributes"));
      copy_dropped(link::kDroppedAttributes, one);
      copy_count({link::kFlags, "flags"}, one.find("flags"));
      out_.close();
    }
  }

  void copy_text(const Field& field, const Json* value) {
    if (value != nullptr) out_.text(field, value->text(spare_));
  }

  void copy_count(const Field& field, const Json* value) {
    if (value != nullptr) out_.small(field, static_cast<uint32_t>(value->whole().value_or(0)));
  }

  void copy_dropped(uint32_t tag, const Json& owner) {
    copy_count({tag, "droppedAttributesCount"}, owner.find("dropped_attributes_count"));
  }

  template <class WriteValue>
  void attribute(const Field& field, std::string_view key, WriteValue write_value) {
    out_.open(field);
    out_.text(kKey, key);
    out_.open(kValue);
    write_value();
    out_.close();
    out_.close();
  }

  // Attributes that are nested too deeply to be parsed are kept as one text.
  void stored_attributes(const Field& field, std::string_view stored) {
    if (const Json* const object = parse_stored(parser_, stored)) {
      members(field, object);
    } else if (!stored.empty()) {
      attribute(field, "gputrail.attributes", [&] { out_.text(kString, stored); });
    }
  }

  void members(const Field& field, const Json* object) {
    if (object == nullptr) return;
    for (const Json& member : *object) {
      const bool plain = member.key.find('\\') == member.key.npos;
      const std::string_view key = plain ? member.key : (spare_ = traces::unescape(member.key));
      attribute(field, key, [&] { write_value(member); });
    }
  }

  void write_value(const Json& value) {
    if (value.type == Json::kString) {
      out_.text(kString, value.text(spare_));
    } else if (value.type == Json::kBool) {
      out_.flag(kBool, value.raw == "true");
    } else if (value.type == Json::kNumber) {
      if (const auto whole = number_from<int64_t>(value.raw)) return out_.integer(kInt, *whole);
      out_.real(kDouble, number_from<double>(value.raw).value_or(0));
    } else if (value.type == Json::kObject) {
      out_.open({any_value::kMap, "kvlistValue"});
      members(kElement, &value);
      out_.close();
    } else if (value.type == Json::kArray) {
      out_.open({any_value::kArray, "arrayValue"});
      for (const Json& element : value) {
        out_.open(kElement);
        write_value(element);
        out_.close();
      }
      out_.close();
    }
  }

  const Rows& rows_;
  Form out_;
  traces::JsonParser parser_;
  std::string spare_;
};

template <class Form>
void write_requests(const Rows& rows, const std::function<void(std::string_view)>& take) {
  for (size_t row = 0; row < rows.size;) {
    Request<Form> request(rows);
    row = request.fill(row);
    take(request.view());
  }
}

}  // namespace

void write_otlp(const Rows& rows, bool as_json, const std::function<void(std::string_view)>& take) {
  if (as_json) return write_requests<JsonForm>(rows, take);
  write_requests<ProtobufForm>(rows, take);
}

}  // namespace gputrail::exports
