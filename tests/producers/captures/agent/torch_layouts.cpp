// Compiles only if native/sources/torch_ops/torch_library.h agrees with PyTorch's own headers.
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <torch/csrc/profiler/orchestration/observer.h>
#include <torch/csrc/profiler/util.h>

#include "sources/torch_ops/torch_library.h"

namespace ours = gputrail::profilers::torch;
namespace profiler = torch::profiler::impl;

#define SAME(Ours, our_member, Theirs, their_member) \
  static_assert(offsetof(ours::Ours, our_member) == offsetof(Theirs, their_member))

SAME(TensorImpl, extra_meta, c10::TensorImpl, extra_meta_);
SAME(RecordFunction, inputs, at::RecordFunction, inputs_);
SAME(IValue, tag, c10::IValue, tag);
static_assert(sizeof(ours::IValue) == sizeof(c10::IValue));
static_assert(ours::IValue::kTensor == static_cast<uint32_t>(c10::IValue::Tag::Tensor));

SAME(Callback, end, at::RecordFunctionCallback, end_);
SAME(Callback, sampling_probability, at::RecordFunctionCallback, sampling_prob_);
SAME(Callback, scopes, at::RecordFunctionCallback, scopes_);
SAME(Callback, needs_inputs, at::RecordFunctionCallback, needs_inputs_);
static_assert(sizeof(ours::Callback) == sizeof(at::RecordFunctionCallback));
static_assert(std::is_trivially_copyable_v<at::RecordFunctionCallback>);
static_assert(static_cast<int>(at::RecordScope::FUNCTION) == 0);
static_assert(static_cast<int>(at::RecordScope::BACKWARD_FUNCTION) == 1);
static_assert(sizeof(ours::ObserverContext) == sizeof(at::ObserverContext));

static_assert(sizeof(ours::Device) == sizeof(c10::Device));
static_assert(ours::kCpu == static_cast<int8_t>(c10::DeviceType::CPU));
static_assert(sizeof(ours::MemoryReporter) >= sizeof(profiler::ProfilerStateBase));
static_assert(static_cast<int>(profiler::ProfilerState::Disabled) == 0);
static_assert(static_cast<int>(profiler::ActiveProfilerType::NONE) == 0);
static_assert(sizeof(c10::DebugInfoKind) <= sizeof(uintptr_t));
static_assert(std::is_trivially_copyable_v<c10::DebugInfoKind>);

using Call = const at::RecordFunction&;
static_assert(std::is_same_v<decltype(std::declval<Call>().name()), const char*>);
static_assert(std::is_same_v<decltype(profiler::inputSizes(std::declval<Call>(), false)),
                             std::vector<std::vector<int64_t>>>);
static_assert(
    std::is_same_v<decltype(profiler::inputTypes(std::declval<Call>())), std::vector<std::string>>);
