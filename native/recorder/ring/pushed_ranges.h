// One thread's pushed ranges, for interfaces whose pop does not say which range it means.
#pragma once

#include <cstdlib>

#include "recorder/ring/ring.h"

namespace gputrail {

// It has no destructor, so that it can still be used by the destructors that run after its
// thread's; what it allocated is freed when it is popped empty.
class PushedRanges {
 public:
  // Each `group` is a stack of its own. Both return the range's depth in it, from 0; a pop with
  // nothing to end gives -1.
  int push(Token token, const void* group = nullptr) noexcept;
  int pop(const void* group = nullptr) noexcept;

 private:
  static constexpr int kInlineEntries = 32, kMaxDepth = 8192;  // more than the drain thread keeps

  struct Entry {
    Token token;
    const void* group;
    int depth;
  };

  Entry& at(int index) {
    return index < kInlineEntries ? inline_[index] : on_heap_[index - kInlineEntries];
  }
  int find(const void* group);

  Entry inline_[kInlineEntries] = {};
  Entry* on_heap_ = nullptr;
  int size_ = 0;
  int64_t overflowed_ = 0;  // pushed when there was no room
};

}  // namespace gputrail
