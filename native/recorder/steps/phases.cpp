#include "recorder/steps/phases.h"

#include <utility>

namespace gputrail {

using otlp::minus, otlp::plus;

int64_t& PhaseClock::innermost_time() { return times_.all[static_cast<size_t>(innermost())]; }

void PhaseClock::count_wait(int64_t wait_ns) {
  int64_t& waiting_ns = times_.waiting[static_cast<size_t>(innermost())];
  waiting_ns = plus(waiting_ns, wait_ns);
}

void PhaseClock::count_to(int64_t now_ns) {
  if (now_ns <= counted_to_ns_) return;
  innermost_time() = plus(innermost_time(), minus(now_ns, counted_to_ns_));
  if (is_waiting()) count_wait(minus(now_ns, counted_to_ns_));
  counted_to_ns_ = now_ns;
}

void PhaseClock::enter(uint64_t range, Phase phase, int64_t now_ns) {
  count_to(now_ns);
  open_.push_back({range, counted_to_ns_, phase, /*is_wait=*/false});
}

void PhaseClock::enter_wait(uint64_t range, int64_t now_ns) {
  count_to(now_ns);
  open_.push_back({range, counted_to_ns_, innermost(), /*is_wait=*/true});
}

void PhaseClock::add_ended_wait(int64_t start_ns, int64_t end_ns) {
  start_ns = std::max(start_ns, from_ns_);
  if (end_ns <= start_ns || is_waiting()) return;
  count_to(end_ns);
  count_wait(minus(end_ns, start_ns));
}

void PhaseClock::leave(uint64_t range, int64_t now_ns) {
  const auto found = std::find_if(open_.rbegin(), open_.rend(),
                                  [&](const Open& open) { return open.range == range; });
  if (found == open_.rend()) return;
  count_to(now_ns);
  if (!found->is_wait) cover({found->start_ns, counted_to_ns_});
  open_.erase(std::next(found).base());
}

// Notes that a phase has had this interval, and returns how much of it no phase inside it had.
int64_t PhaseClock::cover(Interval interval) {
  int64_t inside_ns = 0;
  for (; !ended_.empty() && ended_.back().end_ns > interval.start_ns; ended_.pop_back()) {
    const Interval& inner = ended_.back();
    inside_ns = plus(inside_ns, minus(inner.end_ns, inner.start_ns));
    interval = {std::min(interval.start_ns, inner.start_ns),
                std::max(interval.end_ns, inner.end_ns)};
  }
  if (ended_.size() == kMaxEnded) ended_.erase(ended_.begin(), ended_.begin() + kMaxEnded / 2);
  ended_.push_back(interval);
  return minus(minus(interval.end_ns, interval.start_ns), inside_ns);
}

// Its time has gone to the phase around it so far.
void PhaseClock::add_ended(Phase phase, int64_t start_ns, int64_t end_ns) {
  start_ns = std::max(start_ns, open_.empty() ? from_ns_ : open_.back().start_ns);
  if (end_ns <= start_ns) return;
  count_to(end_ns);
  const int64_t own_ns =
      std::max<int64_t>(std::min(cover({start_ns, end_ns}), innermost_time()), 0);
  innermost_time() = minus(innermost_time(), own_ns);
  if (is_waiting()) count_wait(-own_ns);
  int64_t& time_ns = times_.all[static_cast<size_t>(phase)];
  time_ns = plus(time_ns, own_ns);
}

PhaseClock::Times PhaseClock::take(int64_t now_ns) {
  count_to(now_ns);
  from_ns_ = counted_to_ns_;
  for (Open& open : open_) open.start_ns = from_ns_;
  ended_.clear();
  return std::exchange(times_, {});
}

// The ended phases are left out. They matter only to a compile that is under way.
void PhaseClock::save(otlp::Writer& out) const {
  out.plain(from_ns_);
  out.plain(counted_to_ns_);
  out.plain(times_);
  out.varint(open_.size());
  for (const Open& open : open_) {
    out.plain(open.range);
    out.plain(open.start_ns);
    out.plain(open.phase);
    out.varint(open.is_wait);
  }
}

PhaseClock PhaseClock::restore(otlp::Reader& in) {
  PhaseClock clock(in.plain<int64_t>());
  clock.counted_to_ns_ = in.plain<int64_t>();
  clock.times_ = in.plain<Times>();
  for (uint64_t left = in.varint(); left > 0; --left) {
    clock.open_.push_back({in.plain<uint64_t>(), in.plain<int64_t>(),
                           static_cast<Phase>(in.plain<uint8_t>() % kPhases), in.varint() != 0});
  }
  return clock;
}

}  // namespace gputrail
