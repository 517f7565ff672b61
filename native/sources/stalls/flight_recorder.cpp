#include "sources/stalls/flight_recorder.h"

#include <functional>
#include <set>
#include <utility>

#include "otlp/text.h"
#include "recorder/ring/ring.h"
#include "recorder/session/settings.h"
#include "recorder/system/threads.h"
#include "sources/cuda/library.h"

namespace gputrail::stalls {
namespace {

constexpr double kWaitAtExitSeconds = 0.25;

template <class Function>
Function* find(std::string_view library, const char* symbol) {
  const std::string path = cuda::loaded_path(library);
  void* const handle = path.empty() ? nullptr : dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  return handle != nullptr ? reinterpret_cast<Function*>(dlsym(handle, symbol)) : nullptr;
}

bool is_nccl(std::string_view backend) { return otlp::starts_with(backend, "nccl"); }

// Each takes whether to list the collectives, and whether to leave the finished ones out.
using Dump = std::string(bool, bool);
using DumpOfBackend = std::string(bool, bool, const std::string&);

// Readies this thread to ask about CUDA events without harm to the program. In its default mode
// that would break another thread's graph capture, and with no context it could make one on GPU 0.
class BorrowedContext {
 public:
  BorrowedContext() {
    int relaxed_mode = 2, devices = 0;
    call("cuThreadExchangeStreamCaptureMode", &relaxed_mode);
    call("cuDeviceGetCount", &devices);
    for (int ordinal = 0; ordinal < devices && !device_; ++ordinal) {
      int device = 0, is_active = 0;
      unsigned flags = 0;
      void* context = nullptr;
      if (call("cuDeviceGet", &device, ordinal) &&
          call("cuDevicePrimaryCtxGetState", device, &flags, &is_active) && is_active != 0 &&
          call("cuDevicePrimaryCtxRetain", &context, device)) {
        device_ = device;
        call("cuCtxSetCurrent", context);
      }
    }
  }
  BorrowedContext(const BorrowedContext&) = delete;

  ~BorrowedContext() {
    if (!device_) return;
    call("cuCtxSetCurrent", static_cast<void*>(nullptr));
    call("cuDevicePrimaryCtxRelease_v2", *device_);
  }

 private:
  template <class... Args>
  static bool call(const char* name, Args... args) {
    const auto function = find<int(Args...)>("libcuda.so", name);
    return function != nullptr && function(args...) == 0;
  }

  std::optional<int> device_;
};

// Returns the functions that dump this backend's collectives. Where a release has several for NCCL,
// those that are not in use dump nothing.
std::vector<std::function<std::string()>> dumps_of(const std::string& backend) {
  constexpr const char* kOfNccl = "_ZN4c10d20dump_nccl_trace_jsonB5cxx11Ebb";
  constexpr const char* kOfGloo = "_ZN4c10d18dump_fr_trace_jsonB5cxx11Ebb";
  constexpr const char* kOfAny =
      "_ZN4c10d18dump_fr_trace_jsonEbbRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";
  std::vector<std::function<std::string()>> dumps;
  if (Dump* const dump = is_nccl(backend)    ? find<Dump>("libtorch_cuda.so", kOfNccl)
                         : backend == "gloo" ? find<Dump>("libtorch_cpu.so", kOfGloo)
                                             : nullptr) {
    dumps.push_back([dump] { return dump(true, false); });
  }
  if (const auto dump = find<DumpOfBackend>("libtorch_cpu.so", kOfAny)) {
    // Which of these a group that asks for "nccl" gets is PyTorch's choice.
    for (const std::string name : {"gloo", "nccl", "nccl2", "nccl-lazy"}) {
      if (is_nccl(backend) ? is_nccl(name) : name == backend) {
        dumps.push_back([dump, name] { return dump(true, false, name); });
      }
    }
  }
  return dumps;
}

// Only these are dumped, as a backend's Flight Recorder reads its settings at its first use.
std::set<std::string> backends_of(const std::vector<ProcessGroup>& groups) {
  std::set<std::string> backends;
  for (const ProcessGroup& group : groups) {
    for_each_item(group.backends, [&](std::string_view of_device) {
      const std::string_view name = of_device.substr(of_device.find(':') + 1);
      backends.emplace(is_nccl(name) ? "nccl" : name);
    });
  }
  return backends;
}

std::optional<FlightRecord> read(const std::vector<ProcessGroup>& groups) try {
  FlightRecord record;
  for (const ProcessGroup& group : groups) record.add_group(group);
  for (const std::string& backend : backends_of(groups)) {
    const auto context = is_nccl(backend) ? std::make_unique<BorrowedContext>() : nullptr;
    for (const auto& dump : dumps_of(backend)) record.add_dump(dump());
  }
  return record;
} catch (const std::exception&) {
  return std::nullopt;
}

}  // namespace

// Some backends' collectives alone could say that a rank waits for nothing, so it is all or none.
std::optional<std::string> why_unreadable(const std::vector<ProcessGroup>& groups) {
  for (const std::string& backend : backends_of(groups)) {
    if (dumps_of(backend).empty()) {
      return "this build of PyTorch has no known function that dumps it for " + backend;
    }
  }
  return std::nullopt;
}

void FlightRecorder::start_thread() {
  spawn_without_signals("gputrail-flight", [this] { run(); });
}

void FlightRecorder::run() {
  std::unique_lock<std::mutex> lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return asked_ != nullptr && !is_closed_; });
    const Groups groups = std::exchange(asked_, nullptr);
    is_reading_ = true;
    lock.unlock();
    std::optional<FlightRecord> record = read(*groups);
    lock.lock();
    is_reading_ = false;
    if (asked_ == nullptr) answer_ = std::move(record);  // or else it answers an earlier question
    changed_.notify_all();
    wake_drain_thread();
  }
}

void FlightRecorder::ask(Groups groups) {
  const std::lock_guard<std::mutex> lock(mutex_);
  answer_.reset();
  asked_ = std::move(groups);
  changed_.notify_all();
}

bool FlightRecorder::has_answered() {
  const std::lock_guard<std::mutex> lock(mutex_);
  return is_closed_ || (asked_ == nullptr && !is_reading_);
}

std::optional<FlightRecord> FlightRecorder::take_answer() {
  const std::lock_guard<std::mutex> lock(mutex_);
  return std::exchange(answer_, std::nullopt);
}

void FlightRecorder::close() {
  std::unique_lock<std::mutex> lock(mutex_);
  is_closed_ = true;
  changed_.wait_for(lock, seconds(kWaitAtExitSeconds), [&] { return !is_reading_; });
}

}  // namespace gputrail::stalls
