#include "recorder/path_table.h"

#include "otlp/text.h"
#include "recorder/name_table.h"

namespace gputrail {

PathTable::PathTable(size_t max_paths, size_t max_bytes)
    : texts_{"", std::string(kOverflowName)}, max_paths_(max_paths), max_bytes_(max_bytes) {}

PathId PathTable::add(std::string_view text) {
  if (texts_.size() >= max_paths_ || bytes_ >= max_bytes_) return kOverflow;
  bytes_ += texts_.emplace_back(otlp::clip(text, kMaxPathBytes)).size();
  return static_cast<PathId>(texts_.size() - 1);
}

PathId PathTable::find_or_add(uint64_t key, PathId parent, std::string_view name) {
  if (const auto known = children_.find(key); known != children_.end()) return known->second;
  if (parent == kOverflow) return kOverflow;

  std::string text = parent == kRoot ? "" : texts_[parent] + '/';
  for (const char c : name) {
    if (c == '/' || c == '\\') text += '\\';
    text += c;
  }
  const PathId path = text.size() > kMaxPathBytes ? kOverflow : add(text);
  if (path != kOverflow) children_.emplace(key, path);
  return path;
}

}  // namespace gputrail
