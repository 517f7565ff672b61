// One run of the recorder, from start() to stop(): its files and its background threads.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "recorder/drain.h"
#include "recorder/sweeper.h"

namespace gputrail {

struct Options {
  std::string spool;                       // an absolute path
  std::string process;                     // 32 hex digits, random for each run
  std::string resource;                    // an encoded OTLP Resource, not empty
  std::optional<std::string> ring_folder;  // empty: in the spool. None: tmpfs if it has room
  int64_t ring_bytes = 0;
  int64_t spool_bytes = 0;
};

class Session : public std::enable_shared_from_this<Session> {
 public:
  // Throws if the spool cannot be written or a thread cannot be started.
  static std::shared_ptr<Session> start(const Options& options, uint64_t first_serial);

  const Layout& layout() const { return rings_->layout(); }

  // These wait for the drain thread, and return false if it does not answer in time.
  bool flush(std::optional<std::string> next_resource, double timeout_s);
  bool stop(double timeout_s);

  explicit Session(const Options& options);

 private:
  void create_files(const Options& options, const std::string& ring_folder, uint64_t first_serial);
  void spawn_worker(const char* name, void (Session::*work)());
  void run_drain();
  void drain_until_stopped();
  void run_sweeper();
  void print_warnings();

  SpoolFolder folder_;
  SpoolUsage usage_;
  Sweeper sweeper_;
  std::optional<RingFile> rings_;
  std::optional<Drain> drain_;

  std::mutex mutex_;
  std::condition_variable changed_;
  uint64_t flushes_asked_ = 0, flushes_done_ = 0;
  bool last_flush_written_ = false;
  std::optional<std::string> next_resource_;
  std::atomic<bool> stopping_{false};
  int workers_ = 0;
  std::vector<std::string> warnings_;  // from the workers, which cannot reach stderr
  bool ended_ = false;
};

}  // namespace gputrail
