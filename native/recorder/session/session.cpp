#include "recorder/session/session.h"

#include <utility>

#include "recorder/ring/name_table.h"
#include "recorder/system/threads.h"
#include "recorder/system/warning.h"

namespace gputrail {
namespace {

constexpr int64_t kPumpEveryNs = kSecondNs / 4;

void start_agent(const std::shared_ptr<CaptureJob>& job) try {
  spawn_without_signals("gputrail-agent", [job] {
    try {
      if (const auto agent = capture_agent.load()) agent(*job);
    } catch (const std::exception&) {
    }
    job->finish();
  });
} catch (const std::system_error&) {
  job->cannot_collect_any(TraceOpts::kOnAgentThread, "no thread could be started");
  job->finish();
}

void warn_if_any(Warning kind, const std::string& message) {
  if (!message.empty()) warn_once(kind, message);
}

}  // namespace

Session::Session(const Settings& settings, const std::string& process)
    : folder_(settings.spool, process, settings.destination),
      usage_(settings.spool_bytes),
      sweeper_(settings.spool, usage_) {}

std::shared_ptr<Session> Session::start(const Settings& settings, const std::string& process,
                                        const std::string& resource, uint64_t first_serial,
                                        bool is_dormant) {
  auto session = std::make_shared<Session>(settings, process);
  try {
    const std::string folder =
        settings.ring_folder.value_or(tmpfs_has_room(settings.ring_bytes) ? kTmpfs : "");
    try {
      session->create_files(folder, settings.ring_bytes, resource, first_serial, is_dormant);
    } catch (const std::system_error&) {
      if (settings.ring_folder || folder.empty()) throw;
      session->folder_.close();
      session->create_files("", settings.ring_bytes, resource, first_serial, is_dormant);
    }
    session->drain_->assembler().folding().set_rate(settings.event_budget);
    session->drain_->assembler().captures().set_trigger_interval(settings.trigger_seconds);
    session->requests_.emplace(settings.spool, process, *session->drain_,
                               [self = session.get()](auto job) { return self->launch(job); });
    session->unmatched_rules_.emplace(settings.spool, resource,
                                      session->drain_->assembler().captures().slow_ranges());
    if (settings.stall_seconds != 0) {
      session->stall_watch_.emplace(
          settings.spool, session->folder_, *session->drain_,
          std::max<int64_t>(settings.stall_seconds * kSecondNs, kPumpEveryNs));
    }
    session->spawn_worker("gputrail-sweep", &Session::run_sweeper);
    spawn_without_signals("gputrail-warn", [session] { session->run_helper(); });
    // This comes last, so that if any of them fails, nobody is using the folder when it is closed.
    session->spawn_worker("gputrail-drain", &Session::run_drain);
  } catch (const std::exception&) {
    session->stop(0);
    session->folder_.close();
    throw;
  }
  return session;
}

void Session::create_files(const std::string& ring_folder, int64_t ring_bytes,
                           const std::string& resource, uint64_t first_serial, bool is_dormant) {
  Timebase timebase;
  timebase.advance();  // a first anchor, so that ticks have a rate should we die at once
  const std::string path = folder_.create(ring_folder);
  rings_ = RingFile::create(path, folder_.process(), ring_bytes, first_serial);
  drain_.emplace(folder_, *rings_, usage_).begin(resource, timebase);
  if (is_dormant) return;
  rings_->reserve_storage();
  drain_->announce();
  rings_->wake(/*has_storage=*/true);
}

void Session::wake() {
  const bool was_dormant = is_dormant();
  bool has_storage = true;
  try {
    rings_->reserve_storage_without_io();
    NameTable::instance().mirror_to(layout().names);
  } catch (const std::exception& error) {
    has_storage = false;
    warn_once(Warning::kRingFull,
              std::string("there is no room for the rings (") + error.what() +
                  "), so events are dropped and counted in `losses` until there is.");
  }
  rings_->wake(has_storage);
  if (was_dormant) ask_for_flush();  // so that the process is known at once
}

// Returns once the thread has left the program's descriptors, so that the program may close them.
void Session::spawn_worker(const char* name, void (Session::*work)()) {
  std::unique_lock<std::mutex> lock(mutex_);
  const int before = workers_;
  spawn_without_signals(name, [self = shared_from_this(), work] {
    const auto change = [&](auto&& what) {
      const std::lock_guard<std::mutex> changing(self->mutex_);
      what();
      self->changed_.notify_all();
    };
    use_private_descriptors();
    if (work == &Session::run_drain) self->drain_->read_host_usage();
    // This comes before any use of thread-local data, which may need the loader's lock: the thread
    // that waits for us holds that lock if it began recording in a library's constructor.
    change([&] { ++self->workers_; });
    const std::function<void(std::string_view)> relay = [&](auto warning) {
      change([&] { self->warnings_.emplace_back(warning); });
    };
    relay_warnings(&relay);
    (*self.*work)();
    change([&] { --self->workers_; });
  });
  changed_.wait(lock, [&] { return workers_ > before; });
}

uint64_t Session::ask_for_flush(std::optional<std::string> next_resource) {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (next_resource) next_resource_ = std::move(next_resource);
  wake_drain_thread();
  return ++flushes_asked_;
}

bool Session::wait_for_flush(uint64_t ticket, double timeout_s) {
  std::unique_lock<std::mutex> lock(mutex_);
  return changed_.wait_for(lock, seconds(timeout_s), [&] { return flushes_done_ >= ticket; }) &&
         last_flush_written_;
}

void Session::set_rules(std::vector<SlowRule> rules) {
  const std::lock_guard<std::mutex> lock(mutex_);
  next_rules_ = std::move(rules);
}

bool Session::launch(std::shared_ptr<CaptureJob> job) {
  const std::lock_guard<std::mutex> lock(mutex_);
  if (!takes_requests_ || stopping_) return false;
  job_ = job_to_start_ = std::move(job);
  changed_.notify_all();
  return true;
}

std::shared_ptr<CaptureJob> Session::close_to_requests() {
  const std::lock_guard<std::mutex> lock(mutex_);
  takes_requests_ = false;
  return std::move(job_);
}

void Session::end_captures(double timeout_s) {
  const std::shared_ptr<CaptureJob> job = close_to_requests();
  if (job == nullptr || job->is_done) return;
  job->cut_short(timeout_s);
  wait_for_flush(ask_for_flush(), timeout_s);  // which answers it
}

bool Session::stop(double timeout_s) {
  std::unique_lock<std::mutex> lock(mutex_);
  stopping_ = true;
  changed_.notify_all();
  wake_drain_thread();
  return changed_.wait_for(lock, seconds(timeout_s), [&] { return ended_; });
}

void Session::run_drain() {
  bool has_finished = false;
  try {
    drain_until_stopped();
    requests_->finish();
    drain_->finish();
    has_finished = true;
  } catch (const std::exception& error) {
    warn_once(Warning::kSpool,
              std::string("recording has stopped (") + error.what() + "). The program runs on.");
  }
  {
    std::unique_lock<std::mutex> lock(mutex_);
    flushes_done_ = UINT64_MAX;
    last_flush_written_ = stopping_;
    changed_.notify_all();
    // After a failure the rings stay, to count what they drop.
    changed_.wait(lock, [&] { return stopping_.load(); });
  }
  const bool has_recorded = !is_dormant();
  rings_->retire();
  if (has_finished && has_recorded) warn_of_unmatched_rules();
}

// The sweeper ends by recovering our dead children, which may have matched a rule.
void Session::warn_of_unmatched_rules() try {
  std::unique_lock<std::mutex> lock(mutex_);
  changed_.wait(lock, [&] { return workers_ == 1; });
  lock.unlock();
  warn_if_any(Warning::kRulesAtEnd, unmatched_rules_->finish());
} catch (const std::bad_alloc&) {
}

void Session::drain_until_stopped() {
  drain_->seal();  // so that the process is known before it has events
  for (;;) {
    const uint32_t wakeups = wakeup_count();
    std::unique_lock<std::mutex> lock(mutex_);
    const bool stopping = stopping_;
    const uint64_t asked = flushes_asked_;
    const bool flushing = asked != flushes_done_;
    std::optional<std::string> resource = std::exchange(next_resource_, std::nullopt);
    const auto rules = std::exchange(next_rules_, std::nullopt);
    lock.unlock();
    if (rules) drain_->assembler().captures().set_rules(*rules);
    if (stopping && !flushing) return;

    if (!is_dormant() && !has_storage()) drain_->wake();
    drain_->pump();
    if (!is_dormant()) warn_if_any(Warning::kRulesSoFar, unmatched_rules_->poll(monotonic_ns()));
    const bool written = flushing && drain_->seal();
    drain_->seal_if_due();
    if (resource) drain_->relabel(std::move(*resource));
    requests_->poll();
    if (stall_watch_ && !is_dormant()) stall_watch_->poll();
    if (flushing) {
      lock.lock();
      flushes_done_ = asked;
      last_flush_written_ = written;
      changed_.notify_all();
      lock.unlock();
    }
    if (!stopping) wait_for_wakeup(wakeups, kPumpEveryNs);
  }
}

void Session::run_sweeper() {
  std::unique_lock<std::mutex> lock(mutex_);
  while (!stopping_) {
    lock.unlock();
    sweeper_.sweep_if_due(stopping_);
    const bool alone = only_our_threads_are_left();
    lock.lock();
    if (alone && !std::exchange(must_exit_, true)) changed_.notify_all();
    changed_.wait_for(lock, seconds(1), [&] { return stopping_.load(); });
  }
  lock.unlock();
  sweeper_.recover();  // for our dead children, whose rings would stay in memory
}

// Does what the workers cannot, as they lack the program's descriptors: prints their warnings,
// starts a capture's agent, and exits the process.
void Session::run_helper() {
  std::unique_lock<std::mutex> lock(mutex_);
  for (bool exiting = false; workers_ != 0 || !warnings_.empty();) {
    changed_.wait(lock, [&] {
      return workers_ == 0 || !warnings_.empty() || must_exit_ != exiting || job_to_start_;
    });
    // The exit's handlers expect the program's descriptors, which this thread has.
    if (must_exit_ && !std::exchange(exiting, true)) exit_as_last_thread();
    const std::vector<std::string> warnings = std::exchange(warnings_, {});
    const std::shared_ptr<CaptureJob> job = std::move(job_to_start_);
    lock.unlock();
    if (job) start_agent(job);
    for (const std::string& warning : warnings) print_warning(warning);
    lock.lock();
  }
  ended_ = true;
  changed_.notify_all();
}

}  // namespace gputrail
