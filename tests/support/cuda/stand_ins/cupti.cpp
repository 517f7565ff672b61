// libcupti. It writes the newest records that its headers have, which the build names in KERNEL,
// MEMCPY, MEMCPYPTOP, MEMSET and MEMORY.
#include <cupti.h>
#include <time.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "stand_in.h"

struct CUpti_Subscriber_st {
  CUpti_CallbackFunc callback;
  std::atomic<bool> enabled[3][2048];
};

namespace {

const struct {
  CUpti_CallbackDomain domain;
  uint32_t id;
  const char* name;
} kCallbacks[] = {
#include "callbacks.inc"
};

struct Buffer {
  uint8_t* data = nullptr;
  size_t size = 0, used = 0;
  bool incomplete = false;
};

std::recursive_mutex mutex;
using Lock = std::lock_guard<std::recursive_mutex>;
std::atomic<CUpti_SubscriberHandle> subscriber{nullptr};
CUpti_BuffersCallbackRequestFunc request;
CUpti_BuffersCallbackCompleteFunc complete;
auto& kinds = *new std::set<CUpti_ActivityKind>;
auto& names = *new std::set<std::string>;
auto& held_back = *new std::vector<Buffer>;
Buffer filling;
size_t dropped = 0, device_buffers = 250;
std::atomic<bool> other_clock{false};
thread_local bool in_callback = false;

std::atomic<bool> destroyed{false};
const int at_exit = std::atexit([] { destroyed = true; });

int number(const char* variable, int otherwise) {
  const char* const value = std::getenv(variable);
  return value != nullptr ? std::atoi(value) : otherwise;
}

void hand_over(const Buffer& buffer) {
  in_callback = true;
  complete(nullptr, 0, buffer.data, buffer.size, buffer.used);
  in_callback = false;
}

void close_buffer() {
  if (filling.data == nullptr) return;
  filling.incomplete ? held_back.push_back(filling) : hand_over(filling);
  filling = {};
}

template <class Record>
void append(CUpti_ActivityKind kind, Record& record, bool incomplete) {
  if (kinds.count(record.kind = kind) == 0) return;
  if (filling.used + sizeof record > filling.size) {
    close_buffer();
    size_t max_records;
    in_callback = true;
    request(&filling.data, &filling.size, &max_records);
    in_callback = false;
    if (filling.data == nullptr) return filling = {}, void(++dropped);
    require(reinterpret_cast<uintptr_t>(filling.data) % 8 == 0, "a buffer is not aligned");
  }
  std::memcpy(filling.data + filling.used, &record, sizeof record);
  filling.used += sizeof record;
  filling.incomplete |= incomplete;
}

// Filled with a pattern first, so that reading the wrong field cannot pass for a zero.
template <class Record>
Record timed(const StandInWork& work) {
  Record record;
  std::memset(&record, 0x5a, sizeof record);
  record.start = work.start_ns, record.end = work.end_ns;
  record.deviceId = work.device, record.streamId = work.stream;
  record.correlationId = work.correlation_id;
  record.graphId = work.graph, record.graphNodeId = work.graph_node;
  return record;
}

template <class Record>
Record copy(const StandInWork& work) {
  auto record = timed<Record>(work);
  record.bytes = work.bytes, record.copyKind = work.direction;
  record.srcKind = work.from, record.dstKind = work.to;
  return record;
}

size_t size_of(CUpti_ActivityKind kind) {
  return kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL ? sizeof(KERNEL)
         : kind == CUPTI_ACTIVITY_KIND_MEMCPY          ? sizeof(MEMCPY)
         : kind == CUPTI_ACTIVITY_KIND_MEMCPY2         ? sizeof(MEMCPYPTOP)
         : kind == CUPTI_ACTIVITY_KIND_MEMSET          ? sizeof(MEMSET)
                                                       : sizeof(MEMORY);
}

void call_back(CUpti_CallbackDomain domain, uint32_t id, CUpti_CallbackData& data) {
  const CUpti_SubscriberHandle listener = subscriber;
  if (listener == nullptr || id == 0 || !listener->enabled[domain][id]) return;
  in_callback = true;
  listener->callback(nullptr, domain, id, &data);
  in_callback = false;
}

}  // namespace

void stand_in_call(uint32_t runtime_id, uint32_t driver_id, uint32_t correlation_id, int result) {
  CUpti_CallbackData data = {};
  data.correlationId = correlation_id;
  data.callbackSite = CUPTI_API_ENTER;
  call_back(CUPTI_CB_DOMAIN_RUNTIME_API, runtime_id, data);
  call_back(CUPTI_CB_DOMAIN_DRIVER_API, driver_id, data);
  data.callbackSite = CUPTI_API_EXIT;
  data.functionReturnValue = &result;
  call_back(CUPTI_CB_DOMAIN_DRIVER_API, driver_id, data);
  call_back(CUPTI_CB_DOMAIN_RUNTIME_API, runtime_id, data);
}

void stand_in_report(const StandInWork* given) {
  const Lock lock(mutex);
  const StandInWork& work = *given;
  const bool incomplete = work.start_ns != 0 && work.end_ns == 0;
  if (work.kind == StandInWork::kKernel) {
    auto kernel = timed<KERNEL>(work);
    kernel.name = work.name != nullptr ? names.emplace(work.name).first->c_str() : nullptr;
    kernel.gridX = work.grid[0], kernel.gridY = work.grid[1], kernel.gridZ = work.grid[2];
    kernel.blockX = work.block[0], kernel.blockY = work.block[1], kernel.blockZ = work.block[2];
    append(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, kernel, incomplete);
  } else if (work.kind == StandInWork::kCopy) {
    auto record = copy<MEMCPY>(work);
    record.runtimeCorrelationId = 0;
    append(CUPTI_ACTIVITY_KIND_MEMCPY, record, incomplete);
  } else if (work.kind == StandInWork::kPeerCopy) {
    auto record = copy<MEMCPYPTOP>(work);
    append(CUPTI_ACTIVITY_KIND_MEMCPY2, record, incomplete);
  } else if (work.kind == StandInWork::kMemset) {
    auto record = timed<MEMSET>(work);
    record.bytes = work.bytes, record.memoryKind = work.to;
    append(CUPTI_ACTIVITY_KIND_MEMSET, record, incomplete);
  } else {
    MEMORY record = {};
    record.memoryOperationType = work.kind == StandInWork::kAlloc
                                     ? CUPTI_ACTIVITY_MEMORY_OPERATION_TYPE_ALLOCATION
                                     : CUPTI_ACTIVITY_MEMORY_OPERATION_TYPE_RELEASE;
    record.memoryKind = static_cast<CUpti_ActivityMemoryKind>(work.to);
    record.correlationId = work.correlation_id, record.deviceId = work.device;
    record.address = work.address, record.bytes = work.bytes, record.timestamp = work.start_ns;
    append(CUPTI_ACTIVITY_KIND_MEMORY2, record, false);
  }
}

void stand_in_deliver() {
  const Lock lock(mutex);
  close_buffer();
}

void stand_in_finish_running() {
  const Lock lock(mutex);
  filling.incomplete = false;
}

void stand_in_other_finalises() {
  const Lock lock(mutex);
  subscriber = nullptr, complete = nullptr, filling = {}, kinds.clear();
}

void stand_in_drop(size_t records) {
  const Lock lock(mutex);
  dropped += records;
}

int stand_in_other_subscribes() {
  CUpti_SubscriberHandle theirs;
  return cuptiSubscribe(&theirs, nullptr, nullptr) == CUPTI_SUCCESS;
}

void stand_in_other_unsubscribes() { subscriber = nullptr; }

void stand_in_other_takes_buffers() {
  cuptiActivityRegisterCallbacks(
      [](uint8_t** buffer, size_t* size, size_t* max_records) {
        *buffer = static_cast<uint8_t*>(std::malloc(*size = 1 << 20)), *max_records = 0;
      },
      [](CUcontext, uint32_t, uint8_t* buffer, size_t, size_t) { std::free(buffer); });
}

void stand_in_other_sets_clock() { other_clock = true; }

int stand_in_is_clean() {
  const Lock lock(mutex);
  return subscriber == nullptr && kinds.empty() && filling.data == nullptr && held_back.empty() &&
         device_buffers == 250;
}

CUptiResult cuptiGetVersion(uint32_t* version) {
  return *version = number("STAND_IN_VERSION", CUPTI_API_VERSION), CUPTI_SUCCESS;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char** text) {
  *text =
      result == CUPTI_ERROR_INSUFFICIENT_PRIVILEGES ? "CUPTI_ERROR_INSUFFICIENT_PRIVILEGES" : "?";
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t* timestamp) {
  timespec now;
  clock_gettime(number("STAND_IN_WSL", 0) ? CLOCK_MONOTONIC_RAW : CLOCK_REALTIME, &now);
  *timestamp = (now.tv_sec * 1'000'000'000ULL + now.tv_nsec) / (other_clock ? 1000 : 1);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc callback, void*) {
  const Lock lock(mutex);
  if (subscriber != nullptr) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  return subscriber = *handle = new CUpti_Subscriber_st{callback, {}}, CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
  require(subscriber.exchange(nullptr) == handle, "another profiler was unsubscribed");
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
  for (const auto& callback : kCallbacks) {
    if (callback.domain == domain && callback.id == id) return *name = callback.name, CUPTI_SUCCESS;
  }
  return CUPTI_ERROR_INVALID_PARAMETER;
}

CUptiResult cuptiEnableCallback(uint32_t enable, CUpti_SubscriberHandle handle,
                                CUpti_CallbackDomain domain, CUpti_CallbackId id) {
  return handle->enabled[domain][id] = enable, CUPTI_SUCCESS;
}

CUptiResult cuptiActivitySetAttribute(CUpti_ActivityAttribute attribute, size_t* size,
                                      void* value) {
  if (attribute == CUPTI_ACTIVITY_ATTR_DEVICE_BUFFER_POOL_LIMIT && *size == sizeof(size_t)) {
    device_buffers = *static_cast<size_t*>(value);
  }
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc requested,
                                           CUpti_BuffersCallbackCompleteFunc completed) {
  const Lock lock(mutex);
  return request = requested, complete = completed, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  const Lock lock(mutex);
  require(kind != CUPTI_ACTIVITY_KIND_KERNEL, "kernels were made to run one at a time");
  require(device_buffers <= 64, "CUPTI may take a gigabyte of the GPU's memory");
  if (kind == CUPTI_ACTIVITY_KIND_MEMSET && number("STAND_IN_REFUSES", 0)) {
    return CUPTI_ERROR_INSUFFICIENT_PRIVILEGES;
  }
  return kinds.insert(kind), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  const Lock lock(mutex);
  return kinds.erase(kind), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityFlushAll(uint32_t flag) {
  require(!in_callback, "a flush inside a callback would deadlock");
  const Lock lock(mutex);
  require(!destroyed, "CUPTI was called after its destructors");
  if (complete == nullptr) return CUPTI_ERROR_INVALID_OPERATION;
  const bool forced = flag == CUPTI_ACTIVITY_FLAG_FLUSH_FORCED;
  if (forced || !filling.incomplete) close_buffer();
  if (forced) {
    for (const Buffer& buffer : std::exchange(held_back, {})) hand_over(buffer);
  }
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t bytes, CUpti_Activity** record) {
  uint8_t* const next =
      *record ? reinterpret_cast<uint8_t*>(*record) + size_of((*record)->kind) : buffer;
  if (next >= buffer + bytes) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  return *record = reinterpret_cast<CUpti_Activity*>(next), CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* count) {
  const Lock lock(mutex);
  return *count = std::exchange(dropped, 0), CUPTI_SUCCESS;
}
