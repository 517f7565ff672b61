#include "sources/python_sampler/thread_watch.h"

#include <thread>
#include <utility>

#include "otlp/text.h"
#include "recorder/capture/profiler_limits.h"
#include "recorder/system/threads.h"

#if GPUTRAIL_READS_STACKS
namespace gputrail::profilers {
namespace {

constexpr size_t kMaxThreads = 10'000, kMaxWaitingRuns = 20'000;
constexpr int64_t kMaxRunningSamples = 100, kMaxWaitingSamples = 1000;
constexpr uint64_t kRoundsPerCodeCache = 100, kRoundsPerListing = 10;
constexpr int64_t kNameWaitNs = 500'000'000, kLastWaitNs = 5'000'000'000;

std::optional<std::string> task_file(pid_t thread, const char* name) {
  return read_small_file("/proc/self/task/" + std::to_string(thread) + '/' + name);
}

// Whether it is on a CPU or ready for one. The file reads "4711 (name) R ...", and the name may
// hold brackets.
std::optional<bool> is_runnable(pid_t thread) {
  const std::string status = task_file(thread, "stat").value_or("");
  const size_t end = status.rfind(')');
  if (end == status.npos) return std::nullopt;
  return status.compare(end, 3, ") R") == 0;
}

}  // namespace

std::string system_name_of(pid_t thread) {
  const std::string name = task_file(thread, "comm").value_or("");
  return otlp::repair_utf8(name.substr(0, name.find('\n')));
}

void ThreadWatch::sample_all(const ThreadNames* names) {
  if (++rounds_ % kRoundsPerCodeCache == 0) reader_.forget_code();
  list_threads();
  take_names(names);
  for (auto thread = threads_.begin(); thread != threads_.end();) {
    if (sample_thread(thread->second)) {
      ++thread;
    } else {
      end_run(thread->second.run);
      thread = threads_.erase(thread);
    }
  }
  write_ended_before(monotonic_ns() - kNameWaitNs);
}

// The whole list is read twice when it has a new head, and now and then besides, because a thread
// is listed before it has its id.
void ThreadWatch::list_threads() {
  if (rounds_ % kRoundsPerListing != 0) {
    const auto head = reader_.threads(1);
    if (!head || head->empty() || head->front().id <= newest_) return;
  }
  const auto listed = reader_.threads(kMaxThreads);
  if (!listed || listed->empty()) return;
  const ThreadState& head = listed->front();
  if (head.thread_id == left_out_ || threads_.count(head.id) != 0) newest_ = head.id;
  for (const ThreadState& state : *listed) {
    if (state.thread_id == left_out_) continue;
    Watched& thread = threads_[state.id];
    if (thread.run.thread != nullptr && thread.state.thread_id == state.thread_id) continue;
    end_run(thread.run);
    thread = {state, {}};
    thread.run.thread = std::make_shared<SampledThread>(
        SampledThread{state.thread_id, system_name_of(state.thread_id)});
  }
}

void ThreadWatch::take_names(const ThreadNames* names) {
  if (names == nullptr) return;
  for (auto& [id, thread] : threads_) {
    const auto found = names->find(thread.state.thread_id);
    if (found != names->end()) thread.run.thread->name = found->second;
  }
}

bool ThreadWatch::sample_thread(Watched& thread) {
  const pid_t id = thread.state.thread_id;
  const int64_t cpu_ns = cpu_ns_of(id), now_ns = monotonic_ns();
  if (cpu_ns < 0) return false;
  const int64_t used_ns = cpu_ns - std::exchange(thread.cpu_ns, cpu_ns);
  const int64_t passed_ns = now_ns - std::exchange(thread.sampled_at_ns, now_ns);
  if (used_ns == 0) {
    add_sample(thread.run, thread.run.stack);
    return true;  // it cannot have moved
  }

  const StackReader::Outcome outcome = reader_.read(thread.state, frames_);
  if (outcome == StackReader::kEnded) return false;
  const bool running = cpu_ns_of(id) != cpu_ns || is_runnable(id).value_or(used_ns > passed_ns / 2);
  Stack stack = stack_of(outcome, frames_);
  stack.running = running;
  if (stack.frames.empty()) {
    add_sample(thread.run, nullptr);
    return true;
  }
  const bool same = thread.run.stack != nullptr && *thread.run.stack == stack;
  add_sample(thread.run, same ? thread.run.stack : std::make_shared<Stack>(std::move(stack)));
  return true;
}

void ThreadWatch::add_sample(StackRun& run, std::shared_ptr<const Stack> stack) {
  const int64_t step = broadcast.step;
  const bool goes_on = stack == run.stack && stack != nullptr &&
                       (stack->running ? run.samples < kMaxRunningSamples && step == run.step
                                       : run.samples < kMaxWaitingSamples);
  if (!goes_on) {
    end_run(run);
    if (stack == nullptr) return;
    run = {run.thread, std::move(stack), wall_ns(), step, 0};
  }
  ++run.samples;
}

void ThreadWatch::end_run(StackRun& run) {
  if (run.stack == nullptr) return;
  if (waiting_.size() < kMaxWaitingRuns) {
    waiting_.push_back({run, monotonic_ns()});
  } else {
    lost_samples_ += run.samples;
  }
  run.stack = nullptr;
}

void ThreadWatch::write_ended_before(int64_t time_ns) {
  for (; !waiting_.empty() && waiting_.front().ended_ns < time_ns; waiting_.pop_front()) {
    if (!rings_have_room()) return wake_drain_thread();
    const StackRun& run = waiting_.front().run;
    if (run.thread->name.rfind("gputrail-", 0) != 0) writer_.write(run);
  }
}

int64_t ThreadWatch::finish(const ThreadNames* names) {
  take_names(names);
  for (auto& [id, thread] : threads_) end_run(thread.run);
  const int64_t deadline_ns = monotonic_ns() + kLastWaitNs;
  while (true) {
    write_ended_before(INT64_MAX);
    if (waiting_.empty() || !recording() || monotonic_ns() > deadline_ns) break;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  for (const Waiting& unwritten : waiting_) lost_samples_ += unwritten.run.samples;
  return lost_samples_;
}

}  // namespace gputrail::profilers
#endif
