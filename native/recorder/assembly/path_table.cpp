#include "recorder/assembly/path_table.h"

#include <utility>

#include "otlp/text.h"
#include "recorder/ring/name_table.h"

namespace gputrail {

PathTable::PathTable(size_t max_paths, size_t max_bytes)
    : texts_{"", std::string(kOverflowName)}, max_paths_(max_paths), max_bytes_(max_bytes) {}

PathId PathTable::add(std::string_view text) {
  if (texts_.size() >= max_paths_ || bytes_ >= max_bytes_) return kOverflow;
  bytes_ += texts_.emplace_back(otlp::clip(text, kMaxPathBytes)).size();
  followers_.emplace_back();
  return static_cast<PathId>(texts_.size() - 1);
}

PathId PathTable::add_child(PathId parent, NameId id, std::string_view name, bool low_priority) {
  if (parent == kOverflow) return kOverflow;
  if (low_priority && (texts_.size() >= max_paths_ / 2 || bytes_ >= max_bytes_ / 2))
    return kOverflow;

  std::string text = parent == kRoot ? "" : texts_[parent] + '/';
  for (const char c : name) {
    if (c == '/' || c == '\\') text += '\\';
    text += c;
  }
  const PathId path = text.size() > kMaxPathBytes ? kOverflow : add(text);
  if (path == kOverflow) return path;
  if (2 * texts_.size() > mask_) grow();
  entry_for(parent, id) = {parent, id, path};
  return path;
}

void PathTable::grow() {
  mask_ = 2 * mask_ + 1;
  for (const Entry& entry : std::exchange(children_, std::vector<Entry>(mask_ + 1))) {
    if (entry.path != kRoot) entry_for(entry.parent, entry.name) = entry;
  }
}

}  // namespace gputrail
