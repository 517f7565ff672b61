// What was open at each launch, kept until the GPU's work for it is reported.
//
// Nothing says when a launch has had its last record: a graph owns hundreds, and a launch that was
// captured or failed owns none. So launches age out. One that may still be owed records gets a
// second, slower queue, as a hung collective holds its buffer back while other streams go on.
#pragma once

#include <deque>

#include "recorder/assembly/path_table.h"
#include "recorder/budget/budget.h"

namespace gputrail {

// Where in the program something happened.
struct Place {
  uint64_t parent_span_id = 0, trace_id_high = 0, trace_id_low = 0, capture = 0;
  uint64_t stream = 0;  // the thread's, in the rings
  int64_t step = 0;
  int32_t thread_id = 0;
  PathId path = PathTable::kRoot;
  Keep keep = Keep::kRaw;
  uint16_t period = 0;
};

class LaunchTable {
 public:
  // Ids come nearly in order. A graph's launch is never taken to be complete.
  void add(uint64_t id, const Place& place, bool is_graph);

  // Null if the launch was not seen, or has aged out. Valid until the next add().
  const Place* claim(uint64_t id);

 private:
  static constexpr size_t kMaxLaunches = 65536;  // in each queue

  struct Launch {
    uint64_t id : 62, is_graph : 1, claimed : 1;
    Place place;
  };

  struct Queue {
    void insert(const Launch& launch);
    Launch* find(uint64_t id);

    std::deque<Launch> launches;  // by id
    size_t last_found = 0;
  };

  Queue recent_, owed_;
};

}  // namespace gputrail
