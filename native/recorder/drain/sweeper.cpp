#include "recorder/drain/sweeper.h"

#include <sys/statvfs.h>
#include <unistd.h>

#include "otlp/vocabulary.h"
#include "recorder/drain/recovery.h"
#include "recorder/ring/clock.h"
#include "recorder/system/warning.h"

namespace gputrail {
namespace {

constexpr int64_t kSweepEveryNs = 5 * kSecondNs;
constexpr int64_t kSweepsPerSpool = 32, kRestPerCost = 500, kUrgentRestPerCost = 50;
constexpr int64_t kShipperNoteSeconds = 60;

// A forked child inherits this, so that a pool of workers does not list the spool once each.
struct {
  std::atomic<pid_t> pid{0};
  std::atomic<size_t> spool_hash{0};
  std::atomic<int64_t> bytes{0}, copy_bytes{0}, share_of_disk_bytes{0}, at_ns{0}, cost_ns{0};
} last_sweep;

void relay_shipper_error(const std::string& spool) {
  const std::string note = spool + "/shipper-error";
  if (age_seconds(note).value_or(INT64_MAX) >= kShipperNoteSeconds) return;
  const std::string text = read_small_file(note).value_or("");
  if (!text.empty()) warn_once(Warning::kShipper, text);
}

// The job's checkpoints may be on the same disk.
int64_t share_of_disk(const std::string& spool, const SpoolContents& found) {
  struct statvfs disk;
  if (statvfs(spool.c_str(), &disk) != 0 || disk.f_blocks == 0) return INT64_MAX;
  const double free_bytes = static_cast<double>(disk.f_bavail) * disk.f_frsize;
  return std::min((found.bytes + found.copy_bytes + free_bytes) / 2, 1e18);
}

void delete_oldest_copies(const SpoolContents& found, SpoolUsage& usage) {
  for (const auto& [name, copy] : found.copies) {
    if (usage.copy_bytes <= usage.room_for_copies()) return;
    if (unlink((copy.first + name).c_str()) == 0) usage.copy_bytes -= copy.second;
  }
}

}  // namespace

Sweeper::Sweeper(std::string spool, SpoolUsage& usage) : spool_(std::move(spool)), usage_(usage) {
  if (last_sweep.pid == getpid() || last_sweep.spool_hash != std::hash<std::string>()(spool_))
    return;
  usage_.measured_bytes = last_sweep.bytes.load();
  usage_.copy_bytes = last_sweep.copy_bytes.load();
  usage_.share_of_disk_bytes = last_sweep.share_of_disk_bytes.load();
  swept_at_ns_ = last_sweep.at_ns;
  cost_ns_ = last_sweep.cost_ns;
}

void Sweeper::sweep_if_due(const std::atomic<bool>& stopping) try {
  const int64_t began_ns = monotonic_ns();
  const int64_t added_before = usage_.added_bytes;
  const int64_t copies_before = usage_.copy_bytes;
  const bool urgent = added_before > usage_.limit_bytes() / kSweepsPerSpool ||
                      copies_before > std::max<int64_t>(usage_.room_for_copies(), 0) ||
                      usage_.max_bytes - usage_.bytes() < int64_t{otlp::kMaxMessageBytes};
  const int64_t rest_ns =
      urgent ? kUrgentRestPerCost * cost_ns_ : kSweepEveryNs + kRestPerCost * cost_ns_;
  if (swept_at_ns_ != 0 && began_ns - swept_at_ns_ < rest_ns) return;

  relay_shipper_error(spool_);
  const SpoolContents found = measure_spool(spool_, stopping);
  if (stopping) return;
  last_sweep.bytes = usage_.measured_bytes = found.bytes;
  usage_.added_bytes -= added_before;
  usage_.copy_bytes += found.copy_bytes - copies_before;
  last_sweep.share_of_disk_bytes = usage_.share_of_disk_bytes = share_of_disk(spool_, found);
  delete_oldest_copies(found, usage_);
  last_sweep.copy_bytes = usage_.copy_bytes.load();
  last_sweep.at_ns = swept_at_ns_ = monotonic_ns();
  last_sweep.cost_ns = cost_ns_ = std::min(swept_at_ns_ - began_ns, kSecondNs);
  last_sweep.spool_hash = std::hash<std::string>()(spool_);
  last_sweep.pid = getpid();
  recover();
} catch (const std::bad_alloc&) {
  // Recording does not depend on this.
}

void Sweeper::recover() try {
  recover_dead_processes(spool_, usage_);
} catch (const std::bad_alloc&) {
  // They stay for the next reader.
}

}  // namespace gputrail
