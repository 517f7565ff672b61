#include "otlp/columns.h"

#include "otlp/text.h"

namespace gputrail::otlp {

ColumnBuffers::Memory ColumnBuffers::enlarge(const Memory& old, size_t old_bytes, size_t bytes) {
  Memory larger(static_cast<char*>(std::calloc(bytes, 1)));
  if (!larger) throw std::bad_alloc();
  if (old) std::memcpy(larger.get(), old.get(), old_bytes);
  return larger;
}

void ColumnBuffers::reserve(size_t rows) {
  if (rows <= capacity_) return;
  const size_t capacity = (std::max({rows, 2 * capacity_, expected_}) + 63) / 64 * 64;
  validity_ = enlarge(validity_, capacity_ / 8, capacity / 8);
  values_ = enlarge(values_, capacity_ * width_, capacity * width_);
  capacity_ = capacity;
}

void ColumnBuffers::erase(size_t first, size_t end) {
  for (size_t row = first; row < std::min(end, capacity_); ++row) {
    validity_.get()[row / 8] &= static_cast<char>(~(1 << row % 8));
  }
}

int32_t& Dictionary::slot_of(std::string_view text) {
  const size_t mask = slots_.size() - 1;
  size_t index = std::hash<std::string_view>()(text) & mask;
  while (slots_[index] != kNone && at(slots_[index]) != text) index = (index + 1) & mask;
  return slots_[index];
}

int32_t Dictionary::add(std::string_view text) {
  if (!is_utf8(text)) return code(repair_utf8(text));
  if (bytes_.size() + text.size() > INT32_MAX) Reader::fail("it holds more than 2 GB of text");

  const auto added = slot_of(text) = static_cast<int32_t>(size());
  bytes_ += text;
  offsets_.push_back(static_cast<int32_t>(bytes_.size()));
  if (2 * size() > slots_.size()) {
    slots_.assign(4 * slots_.size(), kNone);
    for (int32_t known = 0; known <= added; ++known) slot_of(at(known)) = known;
  }
  return added;
}

}  // namespace gputrail::otlp
