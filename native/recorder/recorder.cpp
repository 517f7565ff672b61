#include "recorder/recorder.h"

#include <pthread.h>

#include "recorder/name_table.h"
#include "recorder/warning.h"

namespace gputrail {
namespace {

struct Control {
  std::mutex mutex;  // never held while waiting for the drain thread
  std::shared_ptr<Session> session;
  uint64_t next_serial = 1;

  // No thread can claim a block with a serial this high from the present run.
  void skip_serials() {
    if (session) next_serial = session->layout().header->offered + 2 * kMaxBlocks;
  }
};

Control* control = new Control;  // never destroyed: threads outlive main()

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
  const uint64_t next_serial = control->next_serial;
  control = new Control;
  control->next_serial = next_serial;
  switch_off();
  Ring::current().abandon();
}

}  // namespace

bool start(const Options& options) try {
  [[maybe_unused]] static const int registered =
      pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
  const std::lock_guard<std::mutex> lock(control->mutex);
  if (control->session) return true;

  control->session = Session::start(options, control->next_serial);
  NameTable::instance().mirror_to(control->session->layout().names);
  broadcast.layout = new Layout(control->session->layout());
  broadcast.publish();
  return true;
} catch (const std::exception& error) {
  warn_once(Trouble::kSpool, std::string("not recording: cannot use the spool (") + error.what() +
                                 "). The program runs on; set GPUTRAIL_SPOOL to a folder that it "
                                 "can write.");
  return false;
}

bool flush(double timeout_s, std::optional<std::string> next_resource) {
  std::unique_lock<std::mutex> lock(control->mutex);
  const std::shared_ptr<Session> session = control->session;
  lock.unlock();
  return session && session->flush(std::move(next_resource), timeout_s);
}

void stop(double timeout_s) {
  std::unique_lock<std::mutex> lock(control->mutex);
  if (!control->session) return;
  control->skip_serials();
  const std::shared_ptr<Session> session = std::move(control->session);
  switch_off();
  lock.unlock();
  if (!session->stop(timeout_s)) {
    warn_once(Trouble::kSlow,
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
  return after;
}

}  // namespace gputrail
