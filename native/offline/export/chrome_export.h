// Writes stored spans as Chrome's trace events, which import/exported_events.h reads back.
//
// An event's category is its kind, and its arguments are its other columns. Pids and tids are made
// up, since the real ones repeat across hosts, and lanes and streams have none.
#pragma once

#include <map>
#include <string>
#include <tuple>

#include "json/json_text.h"
#include "json/json_value.h"
#include "offline/export/lanes.h"
#include "offline/export/rows.h"

namespace gputrail::exports {

class ChromeExport {
 public:
  // Times are written from `base_ns` on. Pids are the rows' process numbers, up to `processes`.
  ChromeExport(int64_t base_ns, int64_t processes) : base_ns_(base_ns), last_tid_(processes) {}

  // Returns events that each have a comma before them, valid until the next call. Over all calls,
  // rows must come in order of their start, and the longer first.
  std::string_view write(const Rows& rows);

 private:
  enum TrackKind { kThread, kWork, kStreamRanges, kStreamSpans, kSamples };
  // A track's key is its process, its kind, and either a thread's id and name or a device and a
  // stream. A missing number is -1.
  using TrackKey = std::tuple<int64_t, TrackKind, int64_t, int64_t, std::string>;

  struct Track {
    Lanes lanes;
    std::vector<int64_t> tids;  // by lane
  };
  using Tracks = std::map<TrackKey, Track, std::less<>>;

  struct Launch {
    int64_t process = 0, correlation = 0, flow = 0;
  };
  static constexpr size_t kLaunches = 1 << 20;

  Tracks::iterator track_of(const Rows& rows, size_t row, otlp::Kind kind);
  int64_t add_lane(const TrackKey& key, size_t lane);
  void write_event(const Rows& rows, size_t row);
  void write_flow(const Rows& rows, size_t row, otlp::Kind kind);
  void write_arguments(const Rows& rows, size_t row, otlp::Kind kind, bool with_thread);
  void write_counters(const Rows& rows, size_t row);
  void write_microseconds(std::string_view key, int64_t ns);

  const int64_t base_ns_;
  int64_t last_tid_, last_flow_ = 0;
  Tracks tracks_;
  std::vector<Launch> launches_;  // the latest ones, in a hash table that overwrites
  JsonText out_;
  traces::JsonParser parser_;
};

}  // namespace gputrail::exports
