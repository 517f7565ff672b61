// Records each collective of a PyTorch process group as a range, with its identity.
//
// Every collective reaches a virtual method of the group's c10d::Backend, whether Python, DDP's
// reducer or compiled code issued it. Those methods are overridden, so nothing else costs anything,
// no Python runs, and torch.compile has nothing to trace.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace gputrail::collectives {

struct ProcessGroup {
  struct Backend {
    void* object;          // a c10d::Backend
    bool numbers_its_own;  // see Numbering
  };

  std::string name;
  std::vector<int64_t> ranks;  // in the job, in the group's own order
  std::vector<Backend> backends;
};

// Follows each backend until it is destroyed, or returns why it cannot. It does nothing for one
// that is followed already. Any thread may call it, one at a time.
std::optional<std::string> track_group(const ProcessGroup& group);

}  // namespace gputrail::collectives
