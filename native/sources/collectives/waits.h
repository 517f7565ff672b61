// Follows a collective that runs on the host to its end, and records the waits for it.
#pragma once

#include "recorder/ring/ring.h"
#include "sources/collectives/c10d_library.h"

namespace gputrail::collectives {

// Begins one of this source's ranges. `type` is kBegin or kBeginDetached.
Token begin_range(RecordType type, NameId name, std::string_view attributes = {});
void end_range(Token range, bool has_failed);

// A `rank_wait` range, for as long as this lives. One inside another is not recorded.
class RankWait {
 public:
  RankWait();
  ~RankWait();
  RankWait(const RankWait&) = delete;

 private:
  Token range_;
};

// Ends `range` when a thread learns that this c10d::Work is over, or when the last lets go of it.
// For one whose future alone is kept, as DDP's are, that is when gloo has finished it.
void follow_work(const Library& library, void* work, Token range) noexcept;

}  // namespace gputrail::collectives
