#include "sources/stalls/python_threads.h"

#include "sources/stalls/python_details.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "recorder/session/recorder.h"
#include "recorder/stalls/stall_watch.h"
#include "sources/python_sampler/package_folders.h"
#include "sources/stalls/flight_recorder.h"

namespace gputrail::stalls {
namespace {

constexpr std::string_view kFlightRecorderSource = "flight_recorder";

// A forked child has none of its parent's groups or threads, and must not touch their locks.
struct Distributed {
  const pid_t pid = getpid();
  std::atomic<pid_t> thread{0};
  std::atomic<bool> reads_collectives{false};
  FlightRecorder flight_recorder;
  bool has_flight_thread = false;

  Groups groups() {
    const std::lock_guard<std::mutex> lock(mutex_);
    return groups_;
  }
  void set_groups(Groups groups) {
    const std::lock_guard<std::mutex> lock(mutex_);
    groups_.swap(groups);
  }

 private:
  std::mutex mutex_;  // held only to copy the pointer
  Groups groups_ = std::make_shared<std::vector<ProcessGroup>>();
};

std::atomic<Distributed*> latest_distributed{nullptr};  // never freed

Distributed* distributed() {
  Distributed* const latest = latest_distributed;
  return latest != nullptr && latest->pid == getpid() ? latest : nullptr;
}

std::atomic<bool> has_engine{false};
std::atomic<int64_t> engine_step{kNoStep};

class PythonDetails : public StallDetails {
 public:
  pid_t distributed_thread() override {
    Distributed* const process = distributed();
    return process != nullptr ? process->thread.load() : 0;
  }

  bool is_serving(int64_t step) override { return has_engine && step == engine_step; }

  void begin_gathering() override {
    Distributed* const process = distributed();
    if (process == nullptr) return;
    process->flight_recorder.ask(process->reads_collectives ? process->groups() : nullptr);
  }

  bool is_gathered() override {
    Distributed* const process = distributed();
    return process == nullptr || process->flight_recorder.has_answered();
  }

  Findings write(JsonText& out, pid_t stepping_thread) override {
    write_package_folders(out);
    const bool is_compiling = write_threads(out, interpreter_, stepping_thread);
    Distributed* const process = distributed();
    if (process == nullptr || process->thread == 0) return {is_compiling};
    std::optional<FlightRecord> record = process->flight_recorder.take_answer();
    if (!record) {
      record.emplace();
      const Groups groups = process->groups();
      for (const ProcessGroup& group : *groups) record->add_group(group);
    }
    record->write(out);
    return {is_compiling, record->last_created_ns()};
  }

 private:
  void write_package_folders(JsonText& out) const {
    const size_t start = out.key("package_folders").raw("[").view().size();
    for (const std::string& folder : profilers::package_folders(import_folders_)) {
      out.raw(out.view().size() != start ? "," : "").string(folder);
    }
    out.raw("]");
  }

  PyInterpreterState* const interpreter_ = PyInterpreterState_Main();
  const std::vector<std::string> import_folders_ = profilers::import_folders();
};

std::optional<std::string> start_flight_thread(Distributed& process) try {
  if (process.has_flight_thread) return std::nullopt;
  process.flight_recorder.start_thread();
  process.has_flight_thread = true;
  // It is registered after PyTorch was loaded, so it runs before PyTorch's static destructors.
  std::atexit([] {
    if (Distributed* const exiting = distributed()) exiting->flight_recorder.close();
  });
  return std::nullopt;
} catch (const std::system_error& error) {
  return std::string("cannot start the thread that reads it: ") + error.what();
}

}  // namespace

void add_python_details() {
  if (stall_details == nullptr) stall_details = new PythonDetails;
}

void set_process_groups(std::optional<std::vector<ProcessGroup>> groups,
                        std::optional<std::string> why_off) {
  if (distributed() == nullptr) latest_distributed = new Distributed;
  Distributed& process = *distributed();
  const bool has_groups = groups && !groups->empty();
  if (has_groups) {
    if (!why_off) why_off = why_unreadable(*groups);
    if (!why_off) why_off = start_flight_thread(process);
    set_source(kFlightRecorderSource, why_off);
  }
  process.reads_collectives = has_groups && !why_off;
  process.thread = groups ? static_cast<pid_t>(syscall(SYS_gettid)) : 0;
  process.set_groups(std::make_shared<std::vector<ProcessGroup>>(
      std::move(groups).value_or(std::vector<ProcessGroup>())));
  if (process.thread != 0 && recording_or_resumed()) wake();  // it may hang before its first event
}

void note_engine_step() {
  engine_step = broadcast.step.load();
  has_engine = true;
}

}  // namespace gputrail::stalls
