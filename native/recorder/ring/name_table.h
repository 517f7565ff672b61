// Interned names. Ids last as long as the process, across stop(), start() and fork().
#pragma once

#include <mutex>
#include <string_view>
#include <unordered_map>

#include "recorder/ring/layout.h"

namespace gputrail {

// Stands in for each name or path past a limit, so that its time is still counted somewhere.
constexpr std::string_view kOverflowName = "(overflow)";

class NameTable {
 public:
  static constexpr NameId kOverflow = 0;

  static NameTable& instance();

  // Takes a lock that only recording threads share, so callers keep the id. `name` is UTF-8. A
  // low-priority name is refused once the table is half full: libraries' NVTX names, which the
  // program cannot change, must leave room for its own.
  NameId intern(std::string_view name, bool low_priority = false);

  // Does the same for callers that cannot keep the id, and for any bytes. It takes no lock for a
  // name that the calling thread has used lately.
  static NameId intern_text(std::string_view name, bool low_priority = false);

  std::string_view text(NameId id) const { return read(names_, id); }

  // Keeps a copy of the table in a ring file's names, or nowhere for null.
  void mirror_to(char* names);

  // Reads a name back out of a copy, which may be damaged.
  static std::string_view read(const char* names, uint64_t id);

  // Call these around fork(), so that the child's table is whole.
  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  static constexpr size_t kMaxNames = 65536;

  NameTable() { intern(kOverflowName); }

  std::mutex mutex_;
  std::unordered_map<std::string_view, NameId> ids_;
  size_t used_ = 0;
  char* mirror_ = nullptr;
  char names_[kNameBytes];
};

}  // namespace gputrail
