#include "python/task_ranges.h"

#include <unordered_map>

#include "recorder/ring/ring.h"

namespace gputrail::python {
namespace {

// A range that another thread ends leaves its entry behind, until there are this many.
constexpr size_t kMaxContexts = 65536;

using TaskRanges = std::unordered_map<const PyObject*, Token>;

// Null while it would be empty, which leaves nothing to destroy when the thread ends.
thread_local TaskRanges* ranges = nullptr;

Token find() {
  const PyThreadState* const state = ranges != nullptr ? PyGILState_GetThisThreadState() : nullptr;
  if (state == nullptr) return 0;
  const auto found = ranges->find(state->context);
  return found != ranges->end() ? found->second : 0;
}

}  // namespace

void set_task_range(const PyObject* context, Token innermost) try {
  if (innermost == 0) {
    if (ranges != nullptr && ranges->erase(context) != 0 && ranges->empty()) {
      delete ranges;
      ranges = nullptr;
    }
    return;
  }
  if (ranges == nullptr) {
    ranges = new TaskRanges;
    find_task_range = find;
  }
  if (ranges->size() >= kMaxContexts) ranges->clear();
  (*ranges)[context] = innermost;
} catch (const std::bad_alloc&) {
}

void replace_task_range(const PyObject* context, Token ended, Token innermost) {
  if (ranges == nullptr) return;
  const auto found = ranges->find(context);
  if (found != ranges->end() && found->second == ended) set_task_range(context, innermost);
}

}  // namespace gputrail::python
