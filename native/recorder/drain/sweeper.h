// Measures the spool, deletes its oldest copies, and recovers dead processes. Listing a large spool
// is slow, so this has a thread of its own, and rests in proportion to the time that it took.
#pragma once

#include <atomic>
#include <string>

#include "recorder/drain/spool.h"

namespace gputrail {

class Sweeper {
 public:
  // In a forked child it goes on from its parent's last measurement.
  Sweeper(std::string spool, SpoolUsage& usage);

  // Neither throws. A sweep is cut short when `stopping` is set.
  void sweep_if_due(const std::atomic<bool>& stopping);
  void recover();

 private:
  const std::string spool_;
  SpoolUsage& usage_;
  int64_t swept_at_ns_ = 0, cost_ns_ = 0;
};

}  // namespace gputrail
