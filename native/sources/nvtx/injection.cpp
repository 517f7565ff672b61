#include "sources/nvtx/injection.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "recorder/ring/pushed_ranges.h"
#include "recorder/session/recorder.h"
#include "sources/nvtx/event.h"

namespace gputrail::nvtx {
namespace {

using Domain = nvtxDomainHandle_t;
using Attributes = const nvtxEventAttributes_t*;

thread_local int mutes = 0;
thread_local PushedRanges pushed;

Token record(RecordType type, Domain domain, Attributes attributes) noexcept try {
  if (!recording_or_resumed()) return 0;
  const Event event(domain, attributes);
  const Token parent = task_range();
  if (type == RecordType::kBegin && parent == 0 && event.attributes.size() == 0) {
    return Ring::current().begin(event.name);
  }
  return Ring::current().append(type, event.name,
                                {ParentDetail{parent}, {}, event.attributes.view()});
} catch (const std::bad_alloc&) {
  return 0;
}

void mark(Domain domain, Attributes attributes) {
  if (mutes == 0) record(RecordType::kMarker, domain, attributes);
}

nvtxRangeId_t start_range(Domain domain, Attributes attributes) {
  return mutes == 0 ? record(RecordType::kBeginDetached, domain, attributes) : 0;
}

// An id that is none of ours names no range, and does no harm.
void end_range(Domain, nvtxRangeId_t id) { Ring::current().end(id >> 50 == 0 ? id : 0); }

int push(Domain domain, Attributes attributes) {
  if (mutes != 0) return 0;
  return pushed.push(record(RecordType::kBegin, domain, attributes), domain);
}

int pop(Domain domain) { return mutes == 0 ? pushed.pop(domain) : 0; }

// Only the calling thread can be named. Programs pass either of its two ids.
template <class Char>
void name_thread(uint32_t id, const Char* name) noexcept try {
  if (id == static_cast<uint32_t>(syscall(SYS_gettid)) ||
      id == static_cast<uint32_t>(pthread_self())) {
    Ring::current().set_name(to_utf8(name));
  }
} catch (const std::bad_alloc&) {
}

// A domain's or a registered string's handle is its name's id, made non-null.
template <class Handle, class Char>
Handle intern(const Char* text) noexcept try {
  return to_handle<Handle>(NameTable::intern_text(to_utf8(text), /*low_priority=*/true));
} catch (const std::bad_alloc&) {
  return to_handle<Handle>(NameTable::kOverflow);
}

template <class Char>
nvtxStringHandle_t register_string(Domain, const Char* text) {
  return intern<nvtxStringHandle_t>(text);
}

template <class Char>
void name_category(Domain domain, uint32_t category, const Char* name) {
  set_category_name(domain, category, to_name(intern<nvtxStringHandle_t>(name)));
}

// The calls of the module CORE are those of CORE2, in the default domain.
template <auto Function>
struct InDefaultDomain;
template <class Result, class... Args, Result (*Function)(Domain, Args...)>
struct InDefaultDomain<Function> {
  static Result call(Args... args) { return Function(nullptr, args...); }
};

template <auto Function, class Char>
auto with_text(const Char* text) {
  nvtxEventAttributes_t attributes = {};
  attributes.size = sizeof attributes;
  if constexpr (std::is_same_v<Char, char>) {
    attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
    attributes.message.ascii = text;
  } else {
    attributes.messageType = NVTX_MESSAGE_TYPE_UNICODE;
    attributes.message.unicode = text;
  }
  return Function(nullptr, &attributes);
}

struct Table {
  template <class Function>
  void set(unsigned id, Function* function) {
    if (id <= size && slots[id] != nullptr) {  // `size` is the last id, and not the count
      *slots[id] = reinterpret_cast<NvtxFunctionPointer>(function);
    }
  }

  NvtxFunctionTable slots = nullptr;
  unsigned size = 0;
};

void fill_core(Table& table) {
  table.set(NVTX_CBID_CORE_MarkEx, InDefaultDomain<mark>::call);
  table.set(NVTX_CBID_CORE_MarkA, with_text<mark, char>);
  table.set(NVTX_CBID_CORE_MarkW, with_text<mark, wchar_t>);
  table.set(NVTX_CBID_CORE_RangeStartEx, InDefaultDomain<start_range>::call);
  table.set(NVTX_CBID_CORE_RangeStartA, with_text<start_range, char>);
  table.set(NVTX_CBID_CORE_RangeStartW, with_text<start_range, wchar_t>);
  table.set(NVTX_CBID_CORE_RangeEnd, InDefaultDomain<end_range>::call);
  table.set(NVTX_CBID_CORE_RangePushEx, InDefaultDomain<push>::call);
  table.set(NVTX_CBID_CORE_RangePushA, with_text<push, char>);
  table.set(NVTX_CBID_CORE_RangePushW, with_text<push, wchar_t>);
  table.set(NVTX_CBID_CORE_RangePop, InDefaultDomain<pop>::call);
  table.set(NVTX_CBID_CORE_NameCategoryA, InDefaultDomain<name_category<char>>::call);
  table.set(NVTX_CBID_CORE_NameCategoryW, InDefaultDomain<name_category<wchar_t>>::call);
  table.set(NVTX_CBID_CORE_NameOsThreadA, name_thread<char>);
  table.set(NVTX_CBID_CORE_NameOsThreadW, name_thread<wchar_t>);
}

void fill_core2(Table& table) {
  table.set(NVTX_CBID_CORE2_DomainMarkEx, mark);
  table.set(NVTX_CBID_CORE2_DomainRangeStartEx, start_range);
  table.set(NVTX_CBID_CORE2_DomainRangeEnd, end_range);
  table.set(NVTX_CBID_CORE2_DomainRangePushEx, push);
  table.set(NVTX_CBID_CORE2_DomainRangePop, pop);
  table.set(NVTX_CBID_CORE2_DomainNameCategoryA, name_category<char>);
  table.set(NVTX_CBID_CORE2_DomainNameCategoryW, name_category<wchar_t>);
  table.set(NVTX_CBID_CORE2_DomainRegisterStringA, register_string<char>);
  table.set(NVTX_CBID_CORE2_DomainRegisterStringW, register_string<wchar_t>);
  table.set(NVTX_CBID_CORE2_DomainCreateA, intern<Domain, char>);
  table.set(NVTX_CBID_CORE2_DomainCreateW, intern<Domain, wchar_t>);
}

}  // namespace

bool inject(const void* (*get_export_table)(unsigned id)) {
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(get_export_table(NVTX_ETID_CALLBACKS));
  if (callbacks == nullptr || callbacks->struct_size < sizeof *callbacks) return false;
  Table core, core2;
  if (callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &core.slots, &core.size))
    fill_core(core);
  if (callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &core2.slots, &core2.size))
    fill_core2(core2);
  return true;
}

Muted::Muted() { ++mutes; }
Muted::~Muted() { --mutes; }

}  // namespace gputrail::nvtx
