// The recorder from one start() to its stop(): its files and its background threads.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "recorder/capture/requests.h"
#include "recorder/capture/unmatched_rules.h"
#include "recorder/drain/drain.h"
#include "recorder/drain/sweeper.h"
#include "recorder/session/settings.h"
#include "recorder/stalls/stall_watch.h"

namespace gputrail {

class Session : public std::enable_shared_from_this<Session> {
 public:
  // `process` is 32 hex digits and `resource` an encoded OTLP Resource. Throws if the spool cannot
  // be written or a thread cannot be started. A dormant session takes almost no memory, and
  // publishes nothing.
  static std::shared_ptr<Session> start(const Settings& settings, const std::string& process,
                                        const std::string& resource, uint64_t first_serial,
                                        bool is_dormant);

  // Gives storage to rings that have none. Only one thread at a time may call it.
  void wake();
  bool has_storage() const { return rings_->has_storage(); }
  bool is_dormant() const { return rings_->is_dormant(); }

  const Layout& layout() const { return rings_->layout(); }

  // Events after the flush get `next_resource`, if there is one. Returns a ticket to wait with.
  uint64_t ask_for_flush(std::optional<std::string> next_resource = std::nullopt);

  // These wait for the drain thread, and return false if it does not answer in time.
  bool wait_for_flush(uint64_t ticket, double timeout_s);
  bool stop(double timeout_s);

  void set_rules(std::vector<SlowRule> rules);

  // Both stop taking requests. The first returns the last request's job, and the second ends it.
  std::shared_ptr<CaptureJob> close_to_requests();
  void end_captures(double timeout_s);

  Session(const Settings& settings, const std::string& process);

 private:
  void create_files(const std::string& ring_folder, int64_t ring_bytes, const std::string& resource,
                    uint64_t first_serial, bool is_dormant);
  void spawn_worker(const char* name, void (Session::*work)());
  void run_drain();
  void drain_until_stopped();
  void warn_of_unmatched_rules();
  void run_sweeper();
  bool launch(std::shared_ptr<CaptureJob> job);
  void run_helper();

  SpoolFolder folder_;
  SpoolUsage usage_;
  Sweeper sweeper_;
  std::optional<RingFile> rings_;
  std::optional<Drain> drain_;
  std::optional<Requests> requests_;
  std::optional<UnmatchedRules> unmatched_rules_;
  std::optional<StallWatch> stall_watch_;

  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t flushes_asked_ = 0, flushes_done_ = 0;
  bool last_flush_written_ = false;
  std::optional<std::string> next_resource_;
  std::optional<std::vector<SlowRule>> next_rules_;
  std::shared_ptr<CaptureJob> job_, job_to_start_;
  bool takes_requests_ = true;
  std::atomic<bool> stopping_{false};
  int workers_ = 0;
  std::vector<std::string> warnings_;  // from the workers, which cannot reach stderr
  bool must_exit_ = false, ended_ = false;
};

}  // namespace gputrail
