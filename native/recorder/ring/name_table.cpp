#include "recorder/ring/name_table.h"

#include <cstring>

#include "otlp/text.h"
#include "recorder/system/warning.h"

namespace gputrail {

NameTable& NameTable::instance() {
  static NameTable* const table = new NameTable;  // never destroyed: threads outlive main()
  return *table;
}

NameId NameTable::intern(std::string_view name, bool low_priority) try {
  name = otlp::clip(name, kMaxNameBytes);
  const std::lock_guard<std::mutex> lock(mutex_);
  if (const auto known = ids_.find(name); known != ids_.end()) return known->second;

  const auto size = static_cast<uint16_t>(name.size());
  const size_t entry_size = sizeof size + size;
  if (ids_.size() >= kMaxNames >> low_priority || used_ + entry_size > kNameBytes >> low_priority) {
    warn_once(Warning::kNames,
              "too many distinct names: new ones are recorded as \"(overflow)\". Put ids and "
              "counters in attributes, not in names.");
    return kOverflow;
  }
  char* const entry = names_ + used_;
  std::memcpy(entry, &size, sizeof size);
  name.copy(entry + sizeof size, size);
  const auto id = static_cast<NameId>(used_);
  ids_.emplace(std::string_view(entry + sizeof size, size), id);
  if (mirror_ != nullptr) std::memcpy(mirror_ + used_, entry, entry_size);
  used_ += entry_size;
  return id;
} catch (const std::bad_alloc&) {
  return kOverflow;
}

NameId NameTable::intern_text(std::string_view name, bool low_priority) try {
  static thread_local NameId recent[1024];
  name = otlp::clip(name, kMaxNameBytes);
  NameId& id = recent[std::hash<std::string_view>()(name) % std::size(recent)];
  NameTable& table = instance();
  if (table.text(id) != name) id = table.intern(otlp::repair_utf8(name), low_priority);
  return id;
} catch (const std::bad_alloc&) {
  return kOverflow;
}

void NameTable::mirror_to(char* names) {
  const std::lock_guard<std::mutex> lock(mutex_);
  mirror_ = names;
  if (mirror_ != nullptr) std::memcpy(mirror_, names_, used_);
}

std::string_view NameTable::read(const char* names, uint64_t id) {
  uint16_t size;
  if (id > kNameBytes - sizeof size) return kOverflowName;
  std::memcpy(&size, names + id, sizeof size);
  if (size > kMaxNameBytes || id + sizeof size + size > kNameBytes) return kOverflowName;
  return {names + id + sizeof size, size};
}

}  // namespace gputrail
