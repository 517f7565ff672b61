#include "recorder/session/recorder.h"

#include <pthread.h>

#include <cerrno>

#include "otlp/text.h"
#include "recorder/ring/cache_misses.h"
#include "recorder/ring/name_table.h"
#include "recorder/session/session.h"
#include "recorder/system/warning.h"

namespace gputrail {
namespace {

// What a forked child takes along.
struct InheritedState {
  Settings settings;
  StartOptions options;
  Sources sources;
  Labels found_by_sources;
  std::vector<SlowRule> slow_rules;  // the program's, which override the settings'
  uint64_t next_serial = 1;
};

struct Control : InheritedState {
  std::mutex mutex;  // never held while waiting for the drain thread
  std::shared_ptr<Session> session;
  std::string process;
  Labels defaults;

  std::string resource() const {
    Labels labels = defaults;
    labels.update(found_by_sources);
    labels.update(options.labels);
    return encode_resource(process, sources, labels);
  }

  void send_rules() const {
    std::map<NameId, SlowRule> by_name;
    for (const auto* rules : {&settings.slow_rules, &slow_rules}) {
      for (SlowRule rule : *rules) {
        rule.id = NameTable::instance().intern(rule.name);
        by_name[rule.id] = rule;
      }
    }
    std::vector<SlowRule> rules;
    for (const auto& [id, rule] : by_name) {
      if (id != NameTable::kOverflow) rules.push_back(rule);
    }
    if (session) session->set_rules(std::move(rules));
  }

  // No thread can claim a block with a serial this high from the present session.
  void skip_serials() {
    if (session) next_serial = session->layout().header->offered + 2 * kMaxBlocks;
  }
};

Control* control = new Control;  // never destroyed: threads outlive main()
std::atomic<bool> child_may_resume{false};
std::atomic<uint64_t> step_boundaries{0};  // a gap in these serials shows that some were dropped

std::shared_ptr<Session> current_session() {
  const std::lock_guard<std::mutex> lock(control->mutex);
  return control->session;
}

void switch_off() {
  broadcast.layout = nullptr;
  broadcast.step = kNoStep;
  broadcast.publish();
  NameTable::instance().mirror_to(nullptr);
}

void before_fork() {
  control->mutex.lock();
  control->skip_serials();
  NameTable::instance().lock();
}

void after_fork_in_parent() {
  NameTable::instance().unlock();
  control->mutex.unlock();
}

// The session's threads and mappings did not come along, so it cannot even be destroyed.
void after_fork_in_child() {
  NameTable::instance().unlock();
  if (control->session) child_may_resume = true;
  InheritedState& parent = *control;
  control = new Control;
  static_cast<InheritedState&>(*control) = std::move(parent);
  switch_off();
  Ring::current().abandon();
  forget_cache_miss_counter();
}

[[maybe_unused]] const int registered =
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);

void start_session(bool is_dormant) {
  control->process = otlp::hex(random_id()) + otlp::hex(random_id());
  control->defaults = default_labels(control->process, control->options.program);
  const auto why_no_misses = control->settings.cache_misses
                                 ? why_no_cache_misses()
                                 : "it is opt-in: set GPUTRAIL_CACHE_MISSES=1";
  control->sources["cache_misses"] = why_no_misses;
  if (control->settings.cache_misses && why_no_misses) {
    warn_once(Warning::kCacheMisses, "cache misses are not counted: " + *why_no_misses + ".");
  }

  std::optional<std::string>& why_no_stalls = control->sources["stalls"];
  why_no_stalls.reset();
  if (control->settings.stall_seconds == 0) {
    why_no_stalls = is_disabled("stalls") ? kDisabledReason : "GPUTRAIL_STALL_SECONDS is 0";
  }

  control->session = Session::start(control->settings, control->process, control->resource(),
                                    control->next_serial, is_dormant);
  if (!is_dormant) NameTable::instance().mirror_to(control->session->layout().names);
  control->send_rules();
  broadcast.cache_misses = !why_no_misses;
  broadcast.layout = new Layout(control->session->layout());
  broadcast.publish();
}

bool warn_not_recording(const std::exception& error) {
  warn_once(Warning::kSpool, std::string("not recording: cannot use the spool (") + error.what() +
                                 "). The program runs on; set GPUTRAIL_SPOOL to a folder that it "
                                 "can write.");
  return false;
}

}  // namespace

std::atomic<void (*)()> before_resuming{nullptr};

bool start(const StartOptions& options, double timeout_s) try {
  resume_in_child();
  std::unique_lock<std::mutex> lock(control->mutex);
  if (const std::shared_ptr<Session> session = control->session) {
    const bool is_relabelled = control->options.labels.update(options.labels);
    if (!is_relabelled && !session->is_dormant()) return true;
    const uint64_t ticket = session->ask_for_flush(control->resource());
    lock.unlock();
    session->wait_for_flush(ticket, timeout_s);
    if (!options.waits_for_an_event) wake();
    return true;
  }
  control->settings = Settings::from_environment(options.spool);
  control->options = options;
  start_session(options.waits_for_an_event);
  return true;
} catch (const std::exception& error) {
  return warn_not_recording(error);
}

bool resume_in_child() try {
  if (!child_may_resume.load(std::memory_order_acquire)) return recording();
  if (before_resuming != nullptr) before_resuming.load()();
  const std::lock_guard<std::mutex> lock(control->mutex);
  if (child_may_resume) start_session(/*is_dormant=*/true);
  child_may_resume = false;
  return recording();
} catch (const std::exception& error) {
  child_may_resume = false;
  return warn_not_recording(error);
}

void wake_rings(const Header* header, bool is_drain_thread) try {
  const int callers_errno = errno;
  const std::lock_guard<std::mutex> lock(control->mutex);
  Session* const session = control->session.get();
  if (session != nullptr && session->layout().header == header && !session->has_storage() &&
      (session->is_dormant() || is_drain_thread)) {
    session->wake();
  }
  errno = callers_errno;
} catch (const std::bad_alloc&) {
}

void wake() {
  if (const Layout* layout = broadcast.layout.load(std::memory_order_acquire)) {
    wake_rings(layout->header);
  }
}

std::string process_id() {
  const std::lock_guard<std::mutex> lock(control->mutex);
  return control->session ? control->process : "";
}

void set_source(std::string_view name, std::optional<std::string_view> why_off) try {
  const std::lock_guard<std::mutex> lock(control->mutex);
  const auto [entry, is_new] = control->sources.try_emplace(std::string(name));
  if (!is_new && entry->second == why_off) return;
  entry->second = why_off;
  if (control->session) control->session->ask_for_flush(control->resource());
} catch (const std::bad_alloc&) {
}

void set_label(std::string_view key, std::string_view text) try {
  const std::lock_guard<std::mutex> lock(control->mutex);
  control->found_by_sources.set_text(key, text);
  if (control->session) control->session->ask_for_flush(control->resource());
} catch (const std::bad_alloc&) {
}

void set_rank(int64_t rank) try {
  const std::lock_guard<std::mutex> lock(control->mutex);
  Labels label;
  label.set_number(otlp::key::kRank, rank);
  if (control->found_by_sources.update(label) && control->session) {
    control->session->ask_for_flush(control->resource());
  }
} catch (const std::bad_alloc&) {
}

Sources sources() {
  const std::lock_guard<std::mutex> lock(control->mutex);
  return control->sources;
}

bool set_slow_rule(SlowRule rule) try {
  const std::lock_guard<std::mutex> lock(control->mutex);
  std::vector<SlowRule>& rules = control->slow_rules;
  const auto same = std::find_if(rules.begin(), rules.end(),
                                 [&](const SlowRule& other) { return other.name == rule.name; });
  const size_t in_force = std::count_if(rules.begin(), rules.end(),
                                        [](const SlowRule& one) { return one.has_limit(); });
  const bool is_one_more = rule.has_limit() && (same == rules.end() || !same->has_limit());
  if (is_one_more && in_force >= SlowRule::kMaxRules) return false;
  (same != rules.end() ? *same : rules.emplace_back()) = std::move(rule);
  control->send_rules();
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

void abandon_captures() {
  const std::lock_guard<std::mutex> lock(control->mutex);
  if (control->session) control->session->close_to_requests();
}

void end_captures(double timeout_s) {
  if (const auto session = current_session()) session->end_captures(timeout_s);
}

bool flush(double timeout_s) {
  const auto session = current_session();
  return session && session->wait_for_flush(session->ask_for_flush(), timeout_s);
}

void finish_with(const Labels& labels) try {
  const std::lock_guard<std::mutex> lock(control->mutex);
  child_may_resume = false;
  if (!control->session) return;
  switch_off();
  if (control->options.labels.update(labels)) control->session->ask_for_flush(control->resource());
} catch (const std::bad_alloc&) {
}

void stop(double timeout_s) {
  std::unique_lock<std::mutex> lock(control->mutex);
  child_may_resume = false;
  if (!control->session) return;
  control->skip_serials();
  const std::shared_ptr<Session> session = std::move(control->session);
  switch_off();
  lock.unlock();
  if (!session->stop(timeout_s)) {
    warn_once(Warning::kSlow,
              "the spool is too slow to wait for; the last events will be recovered later.");
  }
}

int64_t step(std::optional<int64_t> number) {
  if (!recording()) return 0;
  int64_t before = broadcast.step, after;
  do {
    after = number.value_or(before == kNoStep || before == INT64_MAX ? 1 : before + 1);
  } while (!broadcast.step.compare_exchange_weak(before, after));
  broadcast.publish();
  if (after != before) {
    Ring::current().append(RecordType::kStepBoundary, ++step_boundaries, {StepDetail{{}, after}});
  }
  return after;
}

}  // namespace gputrail
