// Interned paths: "step/forward/attention". A slash or backslash within a name is escaped.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "recorder/ring/layout.h"

namespace gputrail {

using PathId = uint32_t;

class PathTable {
 public:
  static constexpr PathId kRoot = 0;  // outside any range
  static constexpr PathId kOverflow = 1;
  static constexpr size_t kMaxPathBytes = 2048;

  explicit PathTable(size_t max_paths = 65536, size_t max_bytes = 8 << 20);

  // Returns the path of a range inside one with the path `parent`. A low-priority path overflows
  // once the table is half full, to leave room for the program's own.
  PathId child(PathId parent, NameId id, std::string_view name, bool low_priority = false) {
    const PathId known = known_child(parent, id);
    return known != kRoot ? known : add_child(parent, id, name, low_priority);
  }

  // Does the same for a path that is known already, and returns kRoot for any other. Programs loop,
  // so the first guess is the path that followed the previous answer last time.
  PathId known_child(PathId parent, NameId id) {
    Entry& guess = followers_[last_];
    if (guess.parent != parent || guess.name != id || guess.path == kRoot) {
      guess = entry_for(parent, id);
    }
    return last_ = guess.path;
  }

  // Gives an id to a path that is known only as text.
  PathId add(std::string_view text);

  std::string_view text(PathId path) const { return texts_[path]; }

 private:
  struct Entry {
    PathId parent = kRoot;
    NameId name = 0;
    PathId path = kRoot;  // while it is free
  };

  Entry& entry_for(PathId parent, NameId id) {
    size_t at = (uint64_t{parent} << 32 | id) * 0x9e3779b97f4a7c15 >> 40;
    for (;; ++at) {
      Entry& entry = children_[at & mask_];
      if ((entry.parent == parent && entry.name == id) || entry.path == kRoot) return entry;
    }
  }
  PathId add_child(PathId parent, NameId id, std::string_view name, bool low_priority);
  void grow();

  std::vector<std::string> texts_;
  size_t mask_ = 255;
  std::vector<Entry> children_ = std::vector<Entry>(mask_ + 1);  // at most half full
  std::vector<Entry> followers_ = std::vector<Entry>(2);         // by path
  PathId last_ = kRoot;
  size_t max_paths_, max_bytes_, bytes_ = 0;
};

}  // namespace gputrail
