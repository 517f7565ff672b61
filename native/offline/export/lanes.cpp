#include "offline/export/lanes.h"

namespace gputrail::exports {

void Lanes::end_until(int64_t ns) {
  for (; !endings_.empty() && endings_.top().first <= ns; endings_.pop()) {
    const size_t lane = endings_.top().second;
    if (lane != 0) lane_of_.erase(stacks_[lane].back().id);
    stacks_[lane].pop_back();
    if (lane != 0 && stacks_[lane].empty()) idle_.insert(lane);
  }
}

// Calls and stream ranges nest by time, as the parent of each is a range on the host.
bool Lanes::nests(const Slice& slice, size_t lane) const {
  if (stacks_[lane].empty()) return false;
  const Slice& around = stacks_[lane].back();
  const bool by_time = slice.kind == otlp::Kind::kRuntime || slice.kind == otlp::Kind::kGpuRange;
  return slice.end_ns <= around.end_ns && ((around.id != 0 && around.id == slice.parent_id) ||
                                           (by_time && around.kind == slice.kind));
}

size_t Lanes::place(const Slice& slice) {
  if (stacks_.empty()) stacks_.emplace_back();
  end_until(slice.start_ns);
  size_t lane = place_instant(slice.parent_id);
  if (!nests(slice, lane) && !nests(slice, lane = last_) && !stacks_[lane = 0].empty()) {
    if (idle_.empty()) {
      lane = stacks_.size();
      stacks_.emplace_back();
    } else {
      lane = idle_.extract(idle_.begin()).value();
    }
  }
  stacks_[lane].push_back(slice);
  endings_.emplace(slice.end_ns, lane);
  if (lane != 0 && slice.id != 0) lane_of_[slice.id] = lane;
  return last_ = lane;
}

size_t Lanes::place_instant(uint64_t parent_id) const {
  const auto found = lane_of_.find(parent_id);
  return found != lane_of_.end() ? found->second : 0;
}

}  // namespace gputrail::exports
