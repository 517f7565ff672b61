// The spool on disk, as its writers see it. docs/formats.md describes it.
//
//   format                    the spool's format version
//   shipper-error             why the shipper is stuck, while it is
//   stalled                   rewritten after each report of a stall that may be a hang
//   requests/, answers/       for captures
//   rules/                    see capture/job_notes.h
//   <process>/lock            flocked while the process lives; holds its encoded resource
//   <process>/destination     the store or the topic that its events are for
//   <process>/rings           the ring file, or a link to it on tmpfs
//   <process>/<number>.tmp    a batch that is being written
//   <process>/<number>.otlp   a published batch
//   <process>/copy-<ns>.otlp  raw copies of executions that a summary stands for
//   <process>/holding         says that it holds totals back
//   <process>/wanted          a reader's request for them, deleted once they are published
//   <process>/watched         and `paused` and `stopped`: see stalls/stopped_processes.h
#pragma once

#include <algorithm>
#include <atomic>
#include <map>
#include <string>

#include "recorder/system/files.h"

namespace gputrail {

constexpr int kSpoolFormat = 1;

// Creates the spool if need be. Throws if it cannot, or UnsupportedFormat.
void prepare_spool(const std::string& spool);

// Removes this entry of the spool if it is a folder that a process died in the middle of making.
void remove_if_half_made(const std::string& path);

constexpr int64_t disk_bytes(int64_t size) { return (size + 4095) / 4096 * 4096; }

// An estimate of the spool's size, shared by the threads that write it and the one that measures.
struct SpoolUsage {
  explicit SpoolUsage(int64_t max_bytes) : max_bytes(max_bytes), share_of_disk_bytes(max_bytes) {}
  int64_t bytes() const { return measured_bytes + added_bytes; }  // without the copies
  int64_t limit_bytes() const { return std::min<int64_t>(max_bytes, share_of_disk_bytes); }
  int64_t room_for_copies() const { return (limit_bytes() - bytes()) / 2; }

  const int64_t max_bytes;
  std::atomic<int64_t> share_of_disk_bytes;  // half of what the spool could take
  std::atomic<int64_t> measured_bytes{0};
  std::atomic<int64_t> added_bytes{0};  // by this process, since that measurement
  std::atomic<int64_t> copy_bytes{0};
};

// The disk space that published batches take.
struct SpoolContents {
  int64_t bytes = 0, copy_bytes = 0;
  std::multimap<std::string, std::pair<std::string, int64_t>> copies;  // by name: folder and bytes
};

// This is slow on a large backlog, so `stopping` cuts it short.
SpoolContents measure_spool(const std::string& spool, const std::atomic<bool>& stopping);

// One process's folder in the spool.
class SpoolFolder {
 public:
  SpoolFolder(std::string spool, std::string process, std::string destination = "");

  static bool is_process_id(std::string_view name);
  const std::string& process() const { return process_; }
  const std::string& path() const { return path_; }
  std::string rings_path() const { return path_ + "/rings"; }

  // Makes the folder and holds its lock. Rings will lie in `ring_folder`, or here if it is empty.
  // Returns where the ring file is to be created.
  std::string create(const std::string& ring_folder);

  // Says that the process records, so that it is missed if it dies and its rings are gone.
  void announce(std::string_view resource);
  bool is_announced() const { return !resource_.empty(); }

  // Takes the lock of a dead process. Returns false if it lives, or has nothing to recover.
  bool take_over();
  std::string resource_at_start() const;  // empty if it was never announced

  // Writing a batch takes two steps, so that its checkpoint can be committed between them.
  void stage(int64_t sequence, std::string_view message);
  void publish(int64_t sequence) const;
  void discard(int64_t sequence) const;
  bool is_staged(int64_t sequence) const { return exists(batch_path(sequence, ".tmp")); }

  // Copies' names sort by age, over all processes.
  std::string copy_path(int64_t wall_ns) const;

  void mark_as_holding(bool is_holding);
  bool is_marked_as_holding() const { return is_marked_; }
  bool totals_are_wanted() const { return is_marked_ && exists(path_ + "/wanted"); }
  void mark_as_answered() const;

  // Removes the rings and the lock: the folder now holds only batches.
  void close();

 private:
  std::string batch_path(int64_t sequence, const char* suffix) const;
  std::string ring_file_name() const { return "/gputrail-" + process_ + ".rings"; }

  std::string spool_, process_, path_, destination_;
  std::string resource_, ring_folder_;  // to make the folder again if someone deletes it
  std::optional<Mapping> lock_;
  bool is_marked_ = false;
};

}  // namespace gputrail
