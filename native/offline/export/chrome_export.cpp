#include "offline/export/chrome_export.h"

#include "offline/export/stored_json.h"

namespace gputrail::exports {
namespace {

using otlp::Kind;

std::string numbered(const char* what, int64_t number) {
  return number < 0 ? what : what + (' ' + std::to_string(number));
}

}  // namespace

[[gnu::flatten]] std::string_view ChromeExport::write(const Rows& rows) {
  out_.clear();
  for (size_t row = 0; row < rows.size; ++row) write_event(rows, row);
  return out_.view();
}

ChromeExport::Tracks::iterator ChromeExport::track_of(const Rows& rows, size_t row, Kind kind) {
  const auto number = [&](Number which) { return rows.numbers[which][row].value_or(-1); };
  const TrackKind track_kind = is_gpu_work(kind)                             ? kWork
                               : kind == Kind::kGpuRange                     ? kStreamRanges
                               : kind == Kind::kSample                       ? kSamples
                               : kind == Kind::kSpan && number(kStream) >= 0 ? kStreamSpans
                                                                             : kThread;
  const int64_t process = rows.process_number[row].value_or(0), none = -1;
  const std::string_view no_name;
  const auto key = track_kind == kThread ? std::tuple(process, track_kind, number(kThreadId), none,
                                                      rows.texts[kThreadName][row])
                   : track_kind == kSamples
                       ? std::tuple(process, track_kind, none, none, no_name)
                       : std::tuple(process, track_kind, number(kDevice), number(kStream), no_name);
  const auto found = tracks_.find(key);
  return found != tracks_.end() ? found : tracks_.try_emplace(TrackKey(key)).first;
}

[[gnu::noinline]] int64_t ChromeExport::add_lane(const TrackKey& key, size_t lane) {
  const auto& [process, track_kind, first, stream, thread_name] = key;
  std::string name = "samples";
  int64_t order = INT32_MAX;  // threads by their ids, then streams by theirs
  if (track_kind == kThread) {
    name = numbered("thread", first);
    if (!thread_name.empty()) name = first < 0 ? thread_name : thread_name + " (" + name + ')';
    order = first & ((1 << 30) - 1);
  } else if (track_kind != kSamples) {
    name = numbered("GPU", first) + (stream < 0 ? "" : numbered(" stream", stream)) +
           (track_kind == kStreamRanges  ? " ranges"
            : track_kind == kStreamSpans ? " spans"
                                         : "");
    order = 1 << 30 | (first & 255) << 20 | (stream & 0x3ffff) << 2 | track_kind;
  }
  if (lane != 0) name += numbered(", lane", static_cast<int64_t>(lane) + 1);

  const int64_t pid = process, tid = ++last_tid_;
  const auto begin = [&](std::string_view what) -> JsonText& {
    out_.raw(",\n{\"ph\":\"M\"").key("name").string(what).key("pid").number(pid);
    return out_.key("tid").number(tid).key("args");
  };
  begin("thread_sort_index").raw("{\"sort_index\":").number(order).raw("}}");
  begin("thread_name").raw("{\"name\":").string(name);
  if (track_kind == kThread && first >= 0) out_.key("thread_id").number(first);
  if (!thread_name.empty()) out_.key("thread_name").string(thread_name);
  out_.raw("}}");
  return tid;
}

void ChromeExport::write_event(const Rows& rows, size_t row) {
  const Kind kind = rows.kind(row);
  const int64_t start_ns = rows.start_ns[row].value_or(base_ns_);
  const auto duration_ns = rows.duration_ns[row];
  const uint64_t parent = rows.parent_span_id[row].value_or(0);
  auto& [key, track] = *track_of(rows, row, kind);
  const size_t lane = duration_ns ? track.lanes.place({start_ns, start_ns + *duration_ns,
                                                       rows.span_id[row].value_or(0), parent, kind})
                                  : track.lanes.place_instant(parent);
  if (lane == track.tids.size()) track.tids.push_back(add_lane(key, lane));

  out_.raw(duration_ns ? ",\n{\"ph\":\"X\"" : ",\n{\"ph\":\"i\",\"s\":\"t\"");
  out_.key("cat").string(otlp::name_of(kind)).key("name").string(rows.name[row]);
  out_.key("pid").number(std::get<0>(key)).key("tid").number(track.tids[lane]);
  write_microseconds("ts", start_ns - base_ns_);
  if (duration_ns) {
    write_microseconds("dur", *duration_ns);
    write_flow(rows, row, kind);
  }
  write_arguments(rows, row, kind, std::get<TrackKind>(key) != kThread);
  out_.raw("}");
  if (kind == Kind::kSample) write_counters(rows, row);
}

// Work gets an arrow only from a launch that came before it, as a viewer can draw no other.
void ChromeExport::write_flow(const Rows& rows, size_t row, Kind kind) {
  const auto correlation = rows.numbers[kCorrelation][row];
  if (!correlation || (kind != Kind::kRuntime && !is_gpu_work(kind))) return;
  launches_.resize(kLaunches);
  const int64_t process = rows.process_number[row].value_or(0);
  const uint64_t spread = static_cast<uint64_t>(process) * 648'055;  // by the golden ratio
  Launch& launch = launches_[(spread + *correlation) % kLaunches];
  const bool known = launch.process == process && launch.correlation == *correlation;
  if (kind == Kind::kRuntime && !known) {
    launch = {process, *correlation, ++last_flow_};
    out_.key("bind_id").number(launch.flow).raw(",\"flow_out\":true");
  } else if (is_gpu_work(kind) && known) {
    out_.key("bind_id").number(launch.flow).raw(",\"flow_in\":true");
  }
}

void ChromeExport::write_arguments(const Rows& rows, size_t row, Kind kind, bool with_thread) {
  const auto id = [](JsonText& out, uint64_t value) { out.raw("\"").hex(value).raw("\""); };
  id(out_.raw(",\"args\":{\"span_id\":"), rows.span_id[row].value_or(0));
  if (const auto parent = rows.parent_span_id[row]) id(out_.key("parent_span_id"), *parent);
  if (const auto high = rows.trace_id_high[row])
    out_.key("trace_id").raw("\"").hex(*high).hex(rows.trace_id_low[row].value_or(0)).raw("\"");
  for (size_t i = 0; i < std::size(kTexts); ++i) {
    if (rows.has_explicit_text(i, row, kind) && (with_thread || i != kThreadName))
      out_.key(kTexts[i].column).string(rows.texts[i][row]);
  }
  for (size_t i = 0; i < std::size(kNumbers); ++i) {
    const auto number = rows.explicit_number(i, row, kind);
    if (!number || (i == kThreadId && !with_thread)) continue;
    if (i == kAddress) {
      id(out_.key(kNumbers[i].column), *number);
    } else {
      out_.key(kNumbers[i].column).number(*number);
    }
  }
  if (const auto flops = rows.flops[row]) out_.key("flops").number(*flops);
  if (rows.unfinished[row] == 1) out_.key("unfinished").raw("true");
  if (rows.status.has(row)) out_.key("status").string(rows.status[row]);
  if (rows.status_message.has(row)) out_.key("status_message").string(rows.status_message[row]);
  if (rows.span_kind[row] != otlp::kSpanKinds[0]) out_.key("span_kind").string(rows.span_kind[row]);
  if (rows.attributes.has(row)) out_.key("attributes").raw(rows.attributes[row]);
  if (rows.events.has(row)) out_.key("events").raw(rows.events[row]);
  out_.raw("}");
}

// Writes a sample's numbers as counters, which a viewer draws as graphs.
[[gnu::noinline]] void ChromeExport::write_counters(const Rows& rows, size_t row) {
  std::string name(rows.name[row]);
  if (name == "gputrail.stack") return;
  const traces::Json* const attributes = parse_stored(parser_, rows.attributes[row]);
  if (attributes == nullptr) return;
  if (const traces::Json* uuid = attributes->find("hw.id"); uuid && name == "gputrail.other_device")
    name = uuid->raw;
  if (name.rfind(otlp::key::kPrefix, 0) == 0) name.erase(0, otlp::key::kPrefix.size());
  if (const auto device = rows.numbers[kDevice][row])
    name = numbered("GPU", *device) + (name == "device" ? "" : ' ' + name);
  bool begun = false;
  for (const traces::Json& member : *attributes) {
    if (member.type != traces::Json::kNumber) continue;
    if (!begun) {
      out_.raw(",\n{\"ph\":\"C\"").key("name").string(name);
      out_.key("pid").number(rows.process_number[row].value_or(0));
      write_microseconds("ts", rows.start_ns[row].value_or(base_ns_) - base_ns_);
    }
    out_.raw(begun ? ",\"" : ",\"args\":{\"").raw(member.key).raw("\":").raw(member.raw);
    begun = true;
  }
  if (begun) out_.raw("}}");
}

void ChromeExport::write_microseconds(std::string_view key, int64_t ns) {
  const auto digit = [&](int unit) { return static_cast<char>('0' + ns / unit % 10); };
  const char fraction[] = {'.', digit(100), digit(10), digit(1)};
  out_.key(key).number(ns / 1000).raw({fraction, sizeof fraction});
}

}  // namespace gputrail::exports
