#include "recorder/assembly/step_tracker.h"

#include "recorder/ring/name_table.h"
#include "recorder/steps/waits.h"

namespace gputrail {
namespace {

// A hook's call of the first kind is only a part of the second phase. The hooks have the same list,
// as PART_OF in producers/frameworks/phases.py, but see only Python's ranges.
constexpr std::pair<Phase, Phase> kPartOf[] = {
    {Phase::kData, Phase::kEvaluation},      {Phase::kForward, Phase::kData},
    {Phase::kForward, Phase::kBackward},     {Phase::kForward, Phase::kCheckpoint},
    {Phase::kForward, Phase::kEvaluation},   {Phase::kBackward, Phase::kData},
    {Phase::kBackward, Phase::kEvaluation},  {Phase::kOptimizer, Phase::kData},
    {Phase::kOptimizer, Phase::kCheckpoint}, {Phase::kOptimizer, Phase::kEvaluation},
    {Phase::kCheckpoint, Phase::kData},      {Phase::kEvaluation, Phase::kForward}};

}  // namespace

// Of two threads that step at once, the later may be read first. It then stands for both.
std::optional<StepTracker::Step> StepTracker::add_boundary(const RecordingThread& thread,
                                                           uint64_t serial, int64_t next_step,
                                                           int64_t now_ns) {
  if (serial <= last_boundary_) return std::nullopt;
  const int64_t steps = serial - std::exchange(last_boundary_, serial);
  records_.follow_thread(thread.id);
  records_.next_step(next_step, thread.ring_id, now_ns, steps);

  const uint64_t began_ns = std::exchange(latest_, {next_step, now_ns}).start_ns;
  if (stepping_thread_ != 0) {  // The difference is unsigned, as damaged times may overflow.
    recent_durations_ns_[durations_++ % recent_durations_ns_.size()] = (now_ns - began_ns) / steps;
  }

  const bool begins_first_step = std::exchange(stepping_thread_, thread.id) == 0;
  if (begins_first_step) return std::nullopt;
  const std::optional<Step> ended = std::exchange(under_way_, Step{next_step, now_ns});
  return steps == 1 ? ended : std::nullopt;
}

// Of an even number it is the shorter, so the first step's warm-up counts only until the next ends.
int64_t StepTracker::usual_step_ns() const {
  auto durations_ns = recent_durations_ns_;
  const size_t count = std::min<uint64_t>(durations_, durations_ns.size());
  if (count == 0) return 0;
  const auto median = durations_ns.begin() + (count - 1) / 2;
  std::nth_element(durations_ns.begin(), median, durations_ns.begin() + count);
  return std::max<int64_t>(*median, 1);
}

const StepTracker::Meaning& StepTracker::meaning_of(NameId name) {
  Meaning& recent = recent_[name % std::size(recent_)];
  if (recent.name != name) {
    const std::string_view text = NameTable::read(names_, name);
    recent = {name, phase_named(text), names_a_wait(text)};
  }
  return recent;
}

PhaseClock& StepTracker::waits_of(const RecordingThread& thread) {
  records_.note_wait();
  return records_.phases_of(thread.is_autograd ? StepRecords::kAutogradThreads : thread.ring_id);
}

bool StepTracker::is_left_to_program(NameId name, uint64_t ring_id) {
  const Phase phase = phase_of(name);
  if (phase == Phase::kOther) return false;
  const PhaseClock& clock = records_.phases_of(ring_id);
  if (program_has_own_[static_cast<size_t>(phase)] || clock.is_in(phase)) return true;
  return std::any_of(std::begin(kPartOf), std::end(kPartOf),
                     [&](auto& pair) { return pair.first == phase && clock.is_in(pair.second); });
}

void StepTracker::enter(const OpenRange& range, const RecordingThread& thread, int64_t now_ns) {
  const auto [name, phase, is_wait] = meaning_of(range.name);
  if (is_wait) waits_of(thread).enter_wait(range.token, now_ns);
  if (phase == Phase::kOther) return;
  records_.phases_of(range.ring_id).enter(range.token, phase, now_ns);

  // A hook cannot know that the program's range is coming, except from the last time.
  for (const OpenRange* outer = range.parent(); outer != nullptr; outer = outer->parent()) {
    if (outer->is_automatic && !range.is_automatic && outer->name == range.name) {
      program_has_own_[static_cast<size_t>(phase)] = true;
    }
  }
}

void StepTracker::leave(const OpenRange& range, int64_t end_ns) {
  const auto [name, phase, is_wait] = meaning_of(range.name);
  if (phase == Phase::kOther && !is_wait) return;
  if (phase == Phase::kGc) last_gc_end_ns_ = end_ns;
  records_.start(end_ns);  // a recovered range may be older than all records
  records_.phases_of(range.ring_id).leave(range.token, end_ns);
  if (is_wait) records_.phases_of(StepRecords::kAutogradThreads).leave(range.token, end_ns);
}

void StepTracker::add_ended(NameId name, const RecordingThread& thread, int64_t start_ns,
                            int64_t end_ns) {
  const Meaning& meaning = meaning_of(name);
  if (meaning.phase == Phase::kGc) last_gc_end_ns_ = end_ns;
  if (meaning.is_wait) waits_of(thread).add_ended_wait(start_ns, end_ns);
  if (meaning.phase != Phase::kOther) {
    records_.phases_of(thread.ring_id).add_ended(meaning.phase, start_ns, end_ns);
  }
}

void StepTracker::save(otlp::Writer& out) {
  out.varint(sends_records_);
  out.varint(last_boundary_);
  records_.save(out);
}

void StepTracker::restore(otlp::Reader& in) {
  sends_records_ = in.more() && in.varint() != 0;
  if (sends_records_) {
    last_boundary_ = in.varint();
    records_.restore(in);
  }
}

}  // namespace gputrail
