// Spreads the slices of one thread or stream over lanes, in each of which they nest.
//
// A viewer draws a slice under whatever contains it in time. So a slice shares a lane only with its
// parent, and one that merely runs at the same time, as another task does, takes an idle lane.
#pragma once

#include <queue>
#include <set>
#include <unordered_map>
#include <vector>

#include "otlp/vocabulary.h"

namespace gputrail::exports {

class Lanes {
 public:
  struct Slice {
    int64_t start_ns, end_ns;
    uint64_t id, parent_id;  // 0 for none
    otlp::Kind kind;
  };

  // Returns the slice's lane. Slices must come in order of their start, and the longer first. A new
  // lane has the next number, from 0.
  size_t place(const Slice& slice);

  // An instant goes with its parent, and encloses nothing.
  size_t place_instant(uint64_t parent_id) const;

 private:
  using Ending = std::pair<int64_t, size_t>;  // a slice's end, and its lane

  void end_until(int64_t ns);
  bool nests(const Slice& slice, size_t lane) const;

  std::vector<std::vector<Slice>> stacks_;
  std::priority_queue<Ending, std::vector<Ending>, std::greater<>> endings_;
  std::unordered_map<uint64_t, size_t> lane_of_;  // of the open slices outside lane 0
  std::set<size_t> idle_;                         // besides lane 0
  size_t last_ = 0;
};

}  // namespace gputrail::exports
