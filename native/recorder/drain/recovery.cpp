#include "recorder/drain/recovery.h"

#include "recorder/capture/unmatched_rules.h"
#include "recorder/drain/drain.h"
#include "recorder/stalls/stopped_processes.h"

namespace gputrail {
namespace {

// Rings on tmpfs can be out of our sight and yet in someone else's, such as the process's own
// container or host. They are given up only after the folder has been still for this long.
constexpr int64_t kSecondsBeforeGivingUp = 600;

// Past any real batch, so that this one is read last.
constexpr int64_t kLastSequence = 999'999'999'999;

// How many events the rings held is not known, so the batch says only that they are gone.
void report_lost_rings(SpoolFolder& folder) {
  otlp::Heartbeat beat;
  beat.state = "lost";
  beat.time_ns = wall_ns();
  beat.trace_id_high = beat.span_id = beat.time_ns;
  otlp::Encoder encoder;
  folder.stage(kLastSequence, encoder.finish(folder.resource_at_start(), &beat));
  folder.publish(kLastSequence);
  folder.close();
}

void recover(const std::string& spool, SpoolFolder& folder, SpoolUsage& usage) {
  if (!folder.take_over()) return;
  // One that was never announced has events only if its rings say so.
  const bool is_announced = !folder.resource_at_start().empty();
  if (!exists(folder.rings_path())) {
    if (!is_announced) return folder.close();
    if (age_seconds(folder.path()) >= kSecondsBeforeGivingUp) report_lost_rings(folder);
    return;
  }
  try {
    RingFile rings = RingFile::open(folder.rings_path(), folder.process());
    if (!is_announced && rings.is_dormant()) return folder.close();
    Drain drain(folder, rings, usage);
    drain.resume_dead();
    drain.finish();
    UnmatchedRules::settle_for_dead(
        spool, drain.resource(), drain.assembler().captures().slow_ranges(), rings.layout().names);
  } catch (const otlp::Malformed&) {
    if (!is_announced) return folder.close();
    report_lost_rings(folder);
  }
}

}  // namespace

std::vector<std::string> recover_dead_processes(const std::string& spool, SpoolUsage& usage) {
  std::vector<std::string> failures;
  for (const std::string& name : list_folder(spool)) {
    if (SpoolFolder::is_process_id(name.substr(0, 32))) remove_if_half_made(spool + '/' + name);
    if (!SpoolFolder::is_process_id(name)) continue;
    SpoolFolder folder(spool, name);
    try {
      recover(spool, folder, usage);
    } catch (const std::exception& error) {
      if (exists(folder.path() + "/lock")) failures.push_back(error.what());
    }
  }
  report_stopped_processes(spool);
  return failures;
}

}  // namespace gputrail
