// Takes requests for timed captures from the spool, and answers them. docs/formats.md describes the
// files. All of this runs on the drain thread.
#pragma once

#include <functional>
#include <memory>
#include <set>

#include "recorder/capture/capture_job.h"
#include "recorder/drain/drain.h"

namespace gputrail {

constexpr int kRequestFormat = 1;
constexpr double kMaxCaptureSeconds = 600;

class Requests {
 public:
  // `launch` starts the job, and returns false if the process is stopping.
  using Launch = std::function<bool(std::shared_ptr<CaptureJob>)>;
  Requests(std::string spool, std::string process, Drain& drain, Launch launch);

  // Takes new requests, and closes the capture that is over.
  void poll();

  // Closes the open capture, if any. Call it before the drain's finish().
  void finish();

 private:
  struct Request;

  void read_new_requests();
  void take(const Request& request);
  void answer(CaptureNote note, bool is_awaited = true);

  std::string spool_, process_;
  Drain& drain_;
  Launch launch_;
  std::set<std::string> seen_;
  int64_t polled_at_ns_ = 0;
  std::shared_ptr<CaptureJob> job_;
  std::string job_path_;  // of its request, whose deletion ends it
  bool withdrawn_ = false;
};

}  // namespace gputrail
