#include "recorder/stalls/stall_watch.h"

#include <cmath>

#include "recorder/stalls/stall_report.h"
#include "recorder/stalls/stopped_processes.h"
#include "recorder/system/threads.h"

namespace gputrail {
namespace {

// The stacks go out without the collectives, if those take longer than this to read.
constexpr int64_t kGatheringNs = kSecondNs;
constexpr int64_t kCheckIfStoppedEveryNs = kSecondNs;
constexpr std::string_view kEngineStep = "engine_step";

}  // namespace

std::atomic<StallDetails*> stall_details{nullptr};

void StallWatch::poll() try {
  StallDetails* const details = stall_details;
  const pid_t distributed_thread = details != nullptr ? details->distributed_thread() : 0;
  const Assembler::Progress progress = drain_.assembler().progress(distributed_thread);
  const int64_t now_ns = monotonic_ns();

  // With nothing to do, a process is as good as advancing.
  const bool has_stepped = progress.boundaries != last_.boundaries;
  const bool has_worked = progress.worked_ns != 0 && progress.worked_ns != last_.worked_ns;
  const bool has_advanced = has_stepped || advanced_wall_ns_ == 0 || is_idle(progress, details);
  const StallSchedule::Report due = schedule_.poll(
      now_ns, {has_advanced, has_worked, progress.usual_step_ns, progress.boundaries != 0});
  if (const auto stopped_ns = start_of_reported_stop(progress.thread != 0, now_ns)) {
    report_resumption(*stopped_ns);
    note_stall_in_spool(spool_);
    schedule_.repeat_report();
  }
  if (due == StallSchedule::kResumed) {
    report_resumption(advanced_wall_ns_);
    if (std::exchange(may_be_a_hang_, false)) note_stall_in_spool(spool_);
  }

  last_ = progress;
  if (schedule_.has_just_advanced()) {
    advanced_wall_ns_ = wall_ns() - (has_stepped ? now_ns - progress.step_began_ns : 0);
    cpu_ = {progress.thread, cpu_ns_of(progress.thread), now_ns};
  }
  if (due != StallSchedule::kStalled) {
    gathering_since_ns_.reset();
  } else if (has_gathered(details, now_ns)) {
    gathering_since_ns_.reset();
    report_stall(progress, details);
  }
} catch (const std::exception&) {
  // Recording does not depend on this.
}

bool StallWatch::is_idle(const Assembler::Progress& progress, StallDetails* details) {
  if (cpu_ns_of(progress.thread) < 0) return true;  // there is no such thread, or it has ended
  // Making an optimiser begins step 0, also in a launcher that never trains.
  const bool is_alone = details == nullptr || details->distributed_thread() == 0;
  if (is_alone && progress.boundaries == 1 && progress.phase == Phase::kOther) return true;
  return details != nullptr && details->is_serving(broadcast.step) &&
         !drain_.assembler().has_open_range(kEngineStep);
}

std::optional<int64_t> StallWatch::start_of_reported_stop(bool is_watched, int64_t now_ns) {
  const std::string_view resource = is_watched ? drain_.resource() : std::string_view();
  if (resource != watched_as_) {
    watched_as_ = resource;
    is_watched ? ask_to_be_watched(folder_.path(), resource) : stop_being_watched(folder_.path());
  } else if (!is_watched || now_ns - checked_ns_ < kCheckIfStoppedEveryNs) {
    return std::nullopt;
  }
  checked_ns_ = now_ns;
  return take_note_of_being_stopped(folder_.path());
}

bool StallWatch::has_gathered(StallDetails* details, int64_t now_ns) {
  if (details == nullptr) return true;
  if (!gathering_since_ns_) {
    gathering_since_ns_ = now_ns;
    details->begin_gathering();
  }
  return details->is_gathered() || now_ns - *gathering_since_ns_ >= kGatheringNs;
}

JsonText& StallWatch::begin_report(JsonText& out, std::string_view state) const {
  out.raw("{\"state\":").string(state).key("step");
  last_.boundaries != 0 ? out.number(last_.step) : out.raw("null");
  out.key("usual_step_ns");
  return last_.usual_step_ns != 0 ? out.number(last_.usual_step_ns) : out.raw("null");
}

void StallWatch::report_stall(const Assembler::Progress& progress, StallDetails* details) {
  JsonText out;
  begin_report(out, "stalled");
  const CpuReading cpu{progress.thread, cpu_ns_of(progress.thread), monotonic_ns()};
  if (const CpuReading before = std::exchange(cpu_, cpu); before.thread == cpu.thread) {
    const double share = (cpu.cpu_ns - before.cpu_ns) / (cpu.at_ns - before.at_ns + 1.0);
    out.key("cpu_share").number(std::round(100 * std::clamp(share, 0.0, 1.0)) / 100);
  }

  StallDetails::Findings found;
  if (details != nullptr) found = details->write(out, progress.thread);
  const Phase phase = found.is_compiling ? Phase::kCompile : progress.phase;
  out.key("phase");
  phase != Phase::kOther ? out.string(name_of(phase)) : out.raw("null");
  if (found.last_collective_ns != 0) schedule_.note_work(wall_ns() - found.last_collective_ns);
  const bool is_progressing = schedule_.is_progressing();
  out.key("is_progressing").raw(is_progressing ? "true" : "false").raw("}");
  schedule_.note_report();
  publish(out.view(), advanced_wall_ns_);
  // A stall in which the process has worked all along, such as an evaluation, is in no hurry.
  may_be_a_hang_ |= !is_progressing;
  if (may_be_a_hang_) note_stall_in_spool(spool_);
}

void StallWatch::report_resumption(int64_t start_ns) {
  JsonText out;
  publish(begin_report(out, "resumed").raw("}").view(), start_ns);
}

void StallWatch::publish(std::string_view json, int64_t start_ns) {
  drain_.publish_note(StallReport(json, start_ns, wall_ns()).span());
}

}  // namespace gputrail
