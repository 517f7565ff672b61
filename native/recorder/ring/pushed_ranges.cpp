#include "recorder/ring/pushed_ranges.h"

namespace gputrail {

int PushedRanges::find(const void* group) {
  int index = size_ - 1;
  while (index >= 0 && at(index).group != group) --index;
  return index;
}

int PushedRanges::push(Token token, const void* group) noexcept {
  if (size_ == kInlineEntries && on_heap_ == nullptr) {
    on_heap_ = static_cast<Entry*>(std::malloc(kMaxDepth * sizeof(Entry)));
  }
  if (overflowed_ != 0 || size_ == kMaxDepth || (size_ == kInlineEntries && on_heap_ == nullptr)) {
    ++overflowed_;
    return size_;
  }
  const int outer = find(group);
  const int depth = outer >= 0 ? at(outer).depth + 1 : 0;
  at(size_++) = {token, group, depth};
  return depth;
}

int PushedRanges::pop(const void* group) noexcept {
  if (overflowed_ != 0) {
    --overflowed_;
    return size_;
  }
  int index = find(group);
  if (index < 0) return -1;
  const Entry ended = at(index);
  Ring::current().end(ended.token);
  for (--size_; index < size_; ++index) at(index) = at(index + 1);
  if (size_ == 0 && on_heap_ != nullptr) {
    std::free(on_heap_);
    on_heap_ = nullptr;
  }
  return ended.depth;
}

}  // namespace gputrail
