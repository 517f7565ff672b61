#include "sources/cuda/calls.h"

#include <charconv>

#include "otlp/text.h"
#include "recorder/ring/name_table.h"
#include "recorder/ring/ring.h"

namespace gputrail::cuda {
namespace {

enum class Role : uint8_t { kNone, kKernel, kGraph, kOther, kWait, kBeginCapture, kEndCapture };

// Calls are chosen by name, and not by the headers' ids, so that those of a newer CUDA are found
// too. The prefix follows "cuda" or "cu", and the first that fits counts.
constexpr std::pair<std::string_view, Role> kRoles[] = {
    {"LaunchHostFunc", Role::kNone},
    {"Launch", Role::kKernel},
    {"GraphLaunch", Role::kGraph},
    {"Memcpy", Role::kOther},
    {"Memset", Role::kOther},
    {"Malloc", Role::kOther},
    {"Free", Role::kOther},
    {"HostAlloc", Role::kOther},
    {"MemAlloc", Role::kOther},
    {"MemHostAlloc", Role::kOther},
    {"MemFree", Role::kOther},
    {"MemCreate", Role::kOther},
    {"MemRelease", Role::kOther},
    {"MemMap", Role::kOther},
    {"MemUnmap", Role::kOther},
    {"DeviceSynchronize", Role::kWait},
    {"CtxSynchronize", Role::kWait},
    {"StreamSynchronize", Role::kWait},
    {"EventSynchronize", Role::kWait},
    {"StreamBegin", Role::kBeginCapture},
    {"StreamEndCapture", Role::kEndCapture},
};

struct Api {
  NameId name;
  Role role;
};
constexpr CUpti_CallbackId kMaxCallbackId = 2048;
Api apis[2][kMaxCallbackId];  // the driver's, then the runtime's

// The outermost call that the thread is in. A runtime call makes a driver call of its own.
struct OpenCall {
  uint64_t subscription, ticks, id;
  Token parent;
  CUpti_CallbackDomain domain;
};
thread_local OpenCall open_call;

std::atomic<uint64_t> subscription{0};
std::atomic<uint64_t> recent_id{0};  // within kIdStride of the newest
std::atomic<int> captures{0};
alignas(64) std::atomic<uint64_t> launches{0};

constexpr uint32_t kIdStride = 1 << 16, kIdSlack = 1 << 24;

// Returns the first id with these low bits at or after `from`, which may be negative.
uint64_t first_id_from(int64_t from, uint32_t low_bits) {
  const auto start = static_cast<uint64_t>(std::max<int64_t>(from, 0));
  return start + static_cast<uint32_t>(low_bits - start);
}

uint64_t unwrap_new(uint32_t correlation_id) {
  const uint64_t recent = recent_id.load(std::memory_order_relaxed);
  const uint64_t id = first_id_from(recent - kIdSlack, correlation_id);
  if (id > recent + kIdStride) recent_id.store(id, std::memory_order_relaxed);
  return id;
}

// "__cudaLaunchKernel_ptsz_v13000" is cudaLaunchKernel to whoever wrote the program.
std::string_view plain_name(std::string_view name) {
  name.remove_prefix(std::min(name.find_first_not_of('_'), name.size()));
  return name.substr(0, name.find('_'));
}

Role role_of(std::string_view name, bool is_runtime) {
  name.remove_prefix(std::min<size_t>(is_runtime ? 4 : 2, name.size()));
  for (const auto& [prefix, role] : kRoles) {
    // A capture is counted at the driver, which sees every one.
    if (otlp::starts_with(name, prefix))
      return is_runtime && role >= Role::kBeginCapture ? Role::kNone : role;
  }
  return Role::kNone;
}

void enter(Api api, CUpti_CallbackDomain domain, uint32_t correlation_id) {
  OpenCall& call = open_call;
  const uint64_t present = subscription.load(std::memory_order_relaxed);
  const bool nested = call.subscription == present && call.domain == CUPTI_CB_DOMAIN_RUNTIME_API &&
                      domain == CUPTI_CB_DOMAIN_DRIVER_API;
  const uint64_t id = unwrap_new(correlation_id);
  if (nested && id == call.id) return;
  if (!nested) call = {present, ticks(), id, task_range(), domain};
  if (api.role == Role::kWait) return;

  const Payload payload{ParentDetail{call.parent}};
  const RecordType type = api.role == Role::kKernel  ? RecordType::kLaunch
                          : api.role == Role::kGraph ? RecordType::kGraphLaunch
                                                     : RecordType::kTransfer;
  Ring::current().append(type, id, call.parent != 0 ? &payload : nullptr);
}

void leave(Api api, CUpti_CallbackDomain domain, int result) {
  OpenCall& call = open_call;
  if (call.subscription != subscription.load(std::memory_order_relaxed) || call.domain != domain) {
    return;
  }
  call.subscription = 0;
  if (result == 0 && api.role <= Role::kGraph && captures.load(std::memory_order_relaxed) == 0) {
    launches.fetch_add(1, std::memory_order_relaxed);
  }
  Payload payload{CallDetail{call.parent, call.id, call.ticks}};
  char error[24] = "CUDA error ";
  if (result != 0) {
    payload.text = {
        error, static_cast<size_t>(std::to_chars(error + 11, std::end(error), result).ptr - error)};
  }
  Ring::current().append(RecordType::kCall, api.name, payload);
}

void CUPTIAPI on_call(void*, CUpti_CallbackDomain domain, CUpti_CallbackId id,
                      const void* data) noexcept {
  const bool is_runtime = domain == CUPTI_CB_DOMAIN_RUNTIME_API;
  if ((!is_runtime && domain != CUPTI_CB_DOMAIN_DRIVER_API) || id >= kMaxCallbackId) return;
  const Api api = apis[is_runtime][id];
  const auto& call = *static_cast<const CUpti_CallbackData*>(data);
  if (call.callbackSite == CUPTI_API_ENTER) {
    if (api.role < Role::kBeginCapture) enter(api, domain, call.correlationId);
    return;
  }
  const int result = call.functionReturnValue ? *static_cast<int*>(call.functionReturnValue) : 0;
  if (api.role == Role::kBeginCapture) {
    captures += result == 0;
  } else if (api.role == Role::kEndCapture) {
    for (int open = captures; open > 0 && !captures.compare_exchange_weak(open, open - 1);) {
    }
  } else {
    leave(api, domain, result);
  }
}

}  // namespace

CUptiResult subscribe_to_calls(const Cupti& cupti, CUpti_SubscriberHandle& subscriber) {
  ++subscription;
  captures = 0;
  if (const CUptiResult refusal = cupti.subscribe(&subscriber, on_call, nullptr)) return refusal;
  for (const bool is_runtime : {false, true}) {
    const auto domain = is_runtime ? CUPTI_CB_DOMAIN_RUNTIME_API : CUPTI_CB_DOMAIN_DRIVER_API;
    for (CUpti_CallbackId id = 1; id < kMaxCallbackId; ++id) {
      Api& api = apis[is_runtime][id];
      if (api.role == Role::kNone) {
        const char* name = nullptr;
        if (cupti.callback_name(domain, id, &name) != CUPTI_SUCCESS || name == nullptr) continue;
        const Role role = role_of(plain_name(name), is_runtime);
        if (role == Role::kNone) continue;
        api = {NameTable::intern_text(plain_name(name)), role};
      }
      cupti.enable_callback(1, subscriber, domain, id);
    }
  }
  return CUPTI_SUCCESS;
}

uint64_t launches_so_far() { return launches.load(std::memory_order_relaxed); }

uint64_t unwrap_reported(uint32_t correlation_id) {
  const uint64_t recent = recent_id.load(std::memory_order_relaxed);
  const uint64_t id = first_id_from(recent + kIdSlack - (int64_t{1} << 32), correlation_id);
  // 0 means "no call", except just where the ids wrap.
  return correlation_id == 0 && id + kIdSlack < recent ? 0 : id;
}

}  // namespace gputrail::cuda
