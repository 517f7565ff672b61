// The two functions of the public header whose cost counts. They have a file of their own for the
// sake of its compiler options, which CMakeLists.txt explains.
#include "include/gputrail.h"
#include "recorder/ring/ring.h"

namespace gputrail {
Token begin_slowly(NameId name) noexcept;  // in c_api.cpp
}

gputrail_range gputrail_range_begin(gputrail_name name) noexcept {
  using namespace gputrail;
  Ring& ring = Ring::current();
  const bool plain = ring.is_ready() && find_task_range.load(std::memory_order_relaxed) == nullptr;
  return __builtin_expect(plain, 1) ? ring.begin_when_ready(name) : begin_slowly(name);
}

void gputrail_range_end(gputrail_range range) noexcept { gputrail::Ring::current().end(range); }
