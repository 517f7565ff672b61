#include "recorder/assembly/launch_table.h"

#include <algorithm>

namespace gputrail {

void LaunchTable::add(uint64_t id, const Place& place, bool is_graph) {
  recent_.insert({id, is_graph, false, place});
  if (recent_.launches.size() <= kMaxLaunches) return;
  const Launch& oldest = recent_.launches.front();
  if (oldest.is_graph || !oldest.claimed) owed_.insert(oldest);
  recent_.launches.pop_front();
  if (owed_.launches.size() > kMaxLaunches) owed_.launches.pop_front();
}

const Place* LaunchTable::claim(uint64_t id) {
  Launch* launch = recent_.find(id);
  if (launch == nullptr && (launch = owed_.find(id)) == nullptr) return nullptr;
  launch->claimed = true;
  return &launch->place;
}

void LaunchTable::Queue::insert(const Launch& launch) {
  if (launches.empty() || launches.back().id < launch.id) return launches.push_back(launch);
  const auto earlier = [](const Launch& a, const Launch& b) { return a.id < b.id; };
  const auto at = std::lower_bound(launches.begin(), launches.end(), launch, earlier);
  if (at->id == launch.id) {
    *at = launch;
  } else {
    launches.insert(at, launch);
  }
}

LaunchTable::Launch* LaunchTable::Queue::find(uint64_t id) {
  for (size_t at = last_found; at < std::min(last_found + 2, launches.size()); ++at) {
    if (launches[at].id == id) return &launches[last_found = at];
  }
  const auto at = std::partition_point(launches.begin(), launches.end(),
                                       [&](const Launch& launch) { return launch.id < id; });
  if (at == launches.end() || at->id != id) return nullptr;
  last_found = at - launches.begin();
  return &*at;
}

}  // namespace gputrail
