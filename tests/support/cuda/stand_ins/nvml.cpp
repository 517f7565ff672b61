// libnvidia-ml.so.1. It has the driver's two devices, and the second answers little.
#include <nvml.h>

#include <cstring>

#include "stand_in.h"

namespace {

const char* const kUuids[] = {"GPU-a0a1a2a3-a4a5-a6a7-a8a9-aaabacadaeaf",
                              "GPU-b0b1b2b3-b4b5-b6b7-b8b9-babbbcbdbebf"};

template <class Value>
nvmlReturn_t answer(nvmlDevice_t device, Value* out, Value value) {
  if (device != reinterpret_cast<const void*>(kUuids[0])) return NVML_ERROR_NOT_SUPPORTED;
  return *out = value, NVML_SUCCESS;
}

}  // namespace

nvmlReturn_t nvmlInit_v2() {
  return std::getenv("STAND_IN_REFUSES") ? NVML_ERROR_LIB_RM_VERSION_MISMATCH : NVML_SUCCESS;
}

const char* nvmlErrorString(nvmlReturn_t) { return "Driver/library version mismatch"; }

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t* device) {
  for (const char* known : kUuids) {
    *device = reinterpret_cast<nvmlDevice_t>(const_cast<char*>(known));
    if (std::strcmp(uuid, known) == 0) return NVML_SUCCESS;
  }
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) { return *count = 3, NVML_SUCCESS; }

// The third belongs to another container.
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* device) {
  return index < 2 ? nvmlDeviceGetHandleByUUID(kUuids[index], device) : NVML_ERROR_NO_PERMISSION;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char* uuid, unsigned size) {
  return std::snprintf(uuid, size, "%s", reinterpret_cast<const char*>(device)), NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t, char* name, unsigned size) {
  return std::snprintf(name, size, "Stand-in GPU"), NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t* rates) {
  return answer(device, rates, {97, 41});
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t* memory) {
  return answer(device, memory, {80ULL << 30, 20ULL << 30, 60ULL << 30});
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned* milliwatts) {
  return answer(device, milliwatts, 652'500u);
}

nvmlReturn_t nvmlDeviceGetEnforcedPowerLimit(nvmlDevice_t device, unsigned* milliwatts) {
  return answer(device, milliwatts, 700'000u);
}

nvmlReturn_t nvmlDeviceGetTemperature(nvmlDevice_t device, nvmlTemperatureSensors_t,
                                      unsigned* degrees) {
  return answer(device, degrees, 71u);
}

nvmlReturn_t nvmlDeviceGetClockInfo(nvmlDevice_t device, nvmlClockType_t clock, unsigned* mhz) {
  return answer(device, mhz, clock == NVML_CLOCK_SM ? 1755u : clock == NVML_CLOCK_MEM ? 2619u : 0u);
}

// Only by its older name, as in the drivers before 535.
nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device,
                                                       unsigned long long* mask) {
  constexpr unsigned long long kReasons =
      nvmlClocksThrottleReasonSwPowerCap | nvmlClocksThrottleReasonHwThermalSlowdown;
  return answer(device, mask, kReasons);
}
