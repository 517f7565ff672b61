// Interned paths: "step/forward/attention". A slash or backslash within a name is escaped.
#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "recorder/layout.h"

namespace gputrail {

using PathId = uint32_t;

class PathTable {
 public:
  static constexpr PathId kRoot = 0;  // outside any range
  static constexpr PathId kOverflow = 1;
  static constexpr size_t kMaxPathBytes = 2048;

  explicit PathTable(size_t max_paths = 65536, size_t max_bytes = 8 << 20);

  // The path of a range called `name`, whose id that is, inside a range with the path `parent`.
  PathId child(PathId parent, NameId id, std::string_view name) {
    const uint64_t key = static_cast<uint64_t>(parent) << 32 | id;
    Recent& recent = recent_[(key * 0x9e3779b97f4a7c15) >> 54];
    if (recent.key != key) recent = {key, find_or_add(key, parent, name)};
    return recent.path;
  }

  // Gives an id to a path that is known only as text.
  PathId add(std::string_view text);

  std::string_view text(PathId path) const { return texts_[path]; }

 private:
  struct Recent {
    uint64_t key = UINT64_MAX;
    PathId path = kRoot;
  };

  PathId find_or_add(uint64_t key, PathId parent, std::string_view name);

  std::vector<std::string> texts_;
  std::unordered_map<uint64_t, PathId> children_;
  std::vector<Recent> recent_ = std::vector<Recent>(1024);
  size_t max_paths_, max_bytes_, bytes_ = 0;
};

}  // namespace gputrail
