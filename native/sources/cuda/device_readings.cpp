#include "sources/cuda/device_readings.h"

#include <nvml.h>

#include <condition_variable>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "otlp/attributes.h"
#include "otlp/text.h"
#include "recorder/session/recorder.h"
#include "recorder/system/threads.h"
#include "sources/cuda/driver.h"
#include "sources/cuda/library.h"

namespace gputrail::cuda {
namespace {

// These are indexed by their bit in NVML's mask.
constexpr std::string_view kThrottleReasons[] = {
    "idle",           "application_clocks", "power_cap",  "hardware_slowdown",
    "sync_boost",     "sw_thermal",         "hw_thermal", "power_brake",
    "display_clocks", "board_limit",        "reliability"};

// The types are spelled out, as the headers of CUDA 13 deprecate calls that older drivers need.
struct Nvml {
  template <class... Args>
  using Call = nvmlReturn_t (*)(Args...);

  std::optional<std::string> load();
  std::string explain(const char* call, nvmlReturn_t result) const {
    return std::string(call) + " failed: " + error_string(result);
  }

  const char* (*error_string)(nvmlReturn_t);
  Call<const char*, nvmlDevice_t*> find;
  Call<unsigned*> count;
  Call<unsigned, nvmlDevice_t*> at;
  Call<nvmlDevice_t, char*, unsigned> name, uuid;
  Call<nvmlDevice_t, nvmlUtilization_t*> utilisation;
  Call<nvmlDevice_t, nvmlMemory_t*> memory;
  Call<nvmlDevice_t, unsigned*> power, power_limit;
  Call<nvmlDevice_t, nvmlTemperatureSensors_t, unsigned*> temperature;
  Call<nvmlDevice_t, nvmlClockType_t, unsigned*> clock;
  Call<nvmlDevice_t, unsigned long long*> throttle;
};

std::optional<std::string> Nvml::load() {
  void* const library = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  if (library == nullptr) {
    return "libnvidia-ml.so.1 was not found: it comes with the driver, and a container needs "
           "NVIDIA_DRIVER_CAPABILITIES to include `utility`";
  }
  Call<> initialise;
  if (!bind(library, "nvmlInit_v2", initialise) ||
      !bind(library, "nvmlErrorString", error_string) ||
      !bind(library, "nvmlDeviceGetHandleByUUID", find)) {
    return "libnvidia-ml.so.1 is too old";
  }
  bind(library, "nvmlDeviceGetCount_v2", count);
  bind(library, "nvmlDeviceGetHandleByIndex_v2", at);
  bind(library, "nvmlDeviceGetUUID", uuid);
  bind(library, "nvmlDeviceGetName", name);
  bind(library, "nvmlDeviceGetUtilizationRates", utilisation);
  bind(library, "nvmlDeviceGetMemoryInfo", memory);
  bind(library, "nvmlDeviceGetPowerUsage", power);
  bind(library, "nvmlDeviceGetEnforcedPowerLimit", power_limit);
  bind(library, "nvmlDeviceGetTemperature", temperature);
  bind(library, "nvmlDeviceGetClockInfo", clock);
  if (!bind(library, "nvmlDeviceGetCurrentClocksEventReasons", throttle)) {
    bind(library, "nvmlDeviceGetCurrentClocksThrottleReasons", throttle);
  }
  if (const nvmlReturn_t result = initialise()) return explain("nvmlInit", result);
  return std::nullopt;
}

template <class Function, class... Args>
bool succeeds(Function function, Args... args) {
  return function != nullptr && function(args...) == NVML_SUCCESS;
}

struct Device {
  nvmlDevice_t handle = nullptr;
  std::string uuid, name;
};

template <class Function>
std::string text_of(Function function, nvmlDevice_t handle) {
  char text[128] = {};
  return succeeds(function, handle, text, unsigned{sizeof text - 1}) ? otlp::repair_utf8(text) : "";
}

// Lists the machine's GPUs, except those that the process may not reach, as in a container.
std::vector<Device> list_machine(const Nvml& nvml) {
  std::vector<Device> devices;
  unsigned count = 0;
  if (!succeeds(nvml.count, &count)) return devices;
  for (unsigned index = 0; index < count; ++index) {
    nvmlDevice_t handle;
    if (!succeeds(nvml.at, index, &handle)) continue;
    Device device{handle, text_of(nvml.uuid, handle), text_of(nvml.name, handle)};
    if (!device.uuid.empty()) devices.push_back(std::move(device));
  }
  return devices;
}

// NVML and CUDA number devices differently, and agree on UUIDs.
std::optional<std::string> identify(const Nvml& nvml, const Driver& driver, int number,
                                    Device& device) {
  CUuuid uuid;
  if (driver.device_uuid(&uuid, number) != CUDA_SUCCESS) return "the driver gave no UUID";
  device.uuid = "GPU-" + otlp::hex({uuid.bytes, sizeof uuid.bytes});
  for (const size_t dash : {12, 17, 22, 27}) device.uuid.insert(dash, "-");
  if (const nvmlReturn_t result = nvml.find(device.uuid.c_str(), &device.handle)) {
    device.handle = nullptr;
    return nvml.explain("nvmlDeviceGetHandleByUUID", result);
  }
  device.name = text_of(nvml.name, device.handle);
  return std::nullopt;
}

// What a device does not answer is left out. sinks/query/views/gpu/device_readings.sql reads these
// names.
void record(const Nvml& nvml, int number, const Device& device) {
  otlp::Writer out;
  const auto put = [&](std::string_view key, int64_t value) {
    otlp::put_int(out, otlp::span::kAttribute, key, value);
  };
  const nvmlDevice_t handle = device.handle;
  otlp::put_string(out, otlp::span::kAttribute, "hw.id", device.uuid);
  if (!device.name.empty()) otlp::put_string(out, otlp::span::kAttribute, "hw.name", device.name);
  if (nvmlUtilization_t rates; succeeds(nvml.utilisation, handle, &rates)) {
    put("gpu_percent", rates.gpu);
    put("memory_percent", rates.memory);
  }
  if (nvmlMemory_t memory; succeeds(nvml.memory, handle, &memory)) {
    put("memory_used_bytes", memory.used);
    put("memory_total_bytes", memory.total);
  }
  unsigned value;
  if (succeeds(nvml.power, handle, &value)) put("power_mw", value);
  if (succeeds(nvml.power_limit, handle, &value)) put("power_limit_mw", value);
  if (succeeds(nvml.temperature, handle, NVML_TEMPERATURE_GPU, &value)) put("temperature_c", value);
  if (succeeds(nvml.clock, handle, NVML_CLOCK_SM, &value)) put("sm_clock_mhz", value);
  if (succeeds(nvml.clock, handle, NVML_CLOCK_MEM, &value)) put("memory_clock_mhz", value);
  if (unsigned long long mask; succeeds(nvml.throttle, handle, &mask)) {
    std::string reasons;
    for (size_t bit = 0; bit < 64; ++bit) {
      if ((mask >> bit & 1) == 0) continue;
      if (!reasons.empty()) reasons += ',';
      reasons += bit < std::size(kThrottleReasons) ? std::string(kThrottleReasons[bit])
                                                   : "bit_" + std::to_string(bit);
    }
    otlp::put_string(out, otlp::span::kAttribute, "throttle_reasons", reasons);
  }
  // The memory of a GPU that the process does not use must not count as its own.
  const char* const name = number != kNoDevice ? "gputrail.device" : "gputrail.other_device";
  Ring::current().append(RecordType::kSample, 0,
                         {Detail(ParentDetail{}, number), name, out.view()});
}

constexpr double kUsualSeconds = 1, kCaptureSeconds = 0.1, kFirstReadingSeconds = 5;

struct Reader {
  std::mutex mutex;
  std::condition_variable changed;
  bool started = false, wanted = false, reading = false;
  bool reads_all = false, has_read_all = false;
  std::optional<std::string> failure;  // why NVML cannot be loaded; it is not retried
  size_t machine_devices = 0;
};

Reader* reader = new Reader;  // never destroyed: its thread outlives main()
std::atomic<uint64_t> noted_devices{0};

[[maybe_unused]] const int registered =
    pthread_atfork(nullptr, nullptr, [] { reader = new Reader; });

// Records a reading of each GPU that the process uses, and returns their UUIDs.
std::set<std::string> read_used(const Nvml& nvml, std::map<int, Device>& devices) {
  std::set<std::string> read;
  const Driver* const driver = Driver::loaded();
  int count = 0;
  if (driver == nullptr || driver->device_count(&count) != CUDA_SUCCESS) return read;
  const RelaxedCapture relaxed(*driver);
  for (int number = 0; number < count; ++number) {
    if (!(number < 64 && noted_devices >> number & 1) && !driver->is_in_use(number)) continue;
    const auto [device, is_new] = devices.try_emplace(number);
    if (is_new) set_source("nvml", identify(nvml, *driver, number, device->second));
    if (device->second.handle == nullptr) continue;
    record(nvml, number, device->second);
    read.insert(device->second.uuid);
  }
  return read;
}

void run() {
  std::optional<Nvml> nvml;
  std::map<int, Device> used;
  std::vector<Device> machine;
  std::optional<std::string> failure;
  std::unique_lock<std::mutex> lock(reader->mutex);
  while (!failure) {
    reader->changed.wait(lock, [] { return reader->wanted || reader->reads_all; });
    reader->reading = true;
    const bool wanted = reader->wanted, reads_all = reader->reads_all;
    const bool must_list = reads_all && !reader->has_read_all;
    lock.unlock();
    try {
      if (!nvml && (failure = nvml.emplace().load())) set_source("nvml", *failure);
      if (!failure) {
        const std::set<std::string> read =
            wanted ? read_used(*nvml, used) : std::set<std::string>();
        if (must_list) machine = list_machine(*nvml);
        for (const Device& device : machine) {
          if (reads_all && read.count(device.uuid) == 0) record(*nvml, kNoDevice, device);
        }
      }
    } catch (const std::bad_alloc&) {
    }
    lock.lock();
    reader->reading = false;
    reader->has_read_all |= must_list;
    reader->machine_devices = machine.size();
    reader->failure = failure;
    reader->changed.notify_all();
    reader->changed.wait_for(lock, seconds(reads_all ? kCaptureSeconds : kUsualSeconds), [&] {
      return reader->reads_all ? !reader->has_read_all : !reader->wanted;
    });
  }
}

// The caller holds the reader's lock. It may throw.
void wake_reader() {
  reader->changed.notify_all();
  if (reader->started) return;
  spawn_without_signals("gputrail-nvml", run);
  reader->started = true;
}

}  // namespace

void note_device_in_use(int device) {
  const uint64_t bit = device >= 0 && device < 64 ? uint64_t{1} << device : 0;
  if ((noted_devices.load(std::memory_order_relaxed) & bit) != bit) noted_devices |= bit;
}

void start_device_readings() {
  const std::lock_guard<std::mutex> lock(reader->mutex);
  reader->wanted = true;
  if (!reader->started) set_source("nvml", kNoReadingYet);
  wake_reader();
}

void stop_device_readings() {
  std::unique_lock<std::mutex> lock(reader->mutex);
  reader->wanted = reader->reads_all = false;
  reader->changed.notify_all();
  reader->changed.wait_for(lock, seconds(2), [] { return !reader->reading; });
}

std::optional<std::string> read_all_devices_often(bool on) {
  std::unique_lock<std::mutex> lock(reader->mutex);
  reader->reads_all = on;
  reader->has_read_all = false;
  if (!on) return std::nullopt;
  wake_reader();
  const auto has_result = [] {
    return reader->failure || reader->has_read_all || !reader->reads_all;
  };
  if (!reader->changed.wait_for(lock, seconds(kFirstReadingSeconds), has_result)) {
    return "NVML had not answered after 5 s";
  }
  if (reader->failure) return reader->failure;
  if (reader->reads_all && reader->machine_devices == 0) return "NVML lists no GPU";
  return std::nullopt;
}

}  // namespace gputrail::cuda
