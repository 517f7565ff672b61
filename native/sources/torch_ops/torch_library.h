// The part of PyTorch's C++ interface that the operator profiler calls in the loaded library.
//
// A symbol's name holds its parameters' types, so a function that has changed is not found. The
// layouts below are not in any name: producers/captures/agent/operators.py lists the versions that
// have them.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace gputrail::profilers::torch {

struct TensorImpl {
  char before[32];
  const void* extra_meta;  // not null if its sizes are symbolic, as while a compiler traces
};

struct IValue {
  static constexpr uint32_t kTensor = 1;

  const TensorImpl* tensor;
  uint32_t tag;
};

struct RecordFunction {
  char before[208];
  const IValue* inputs;
  size_t input_count;
};

struct ObserverContext {
  virtual ~ObserverContext() = default;
};

// at::RecordFunctionCallback, for operators and autograd's nodes, with their inputs.
struct Callback {
  std::unique_ptr<ObserverContext> (*start)(const RecordFunction&);
  void (*end)(const RecordFunction&, ObserverContext*);
  double sampling_probability = 1;
  bool scopes[10] = {true, true};
  bool needs_inputs = true, needs_outputs = false, needs_ids = false;
};

struct Device {
  int8_t type, index;
};
constexpr int8_t kCpu = 0;

// c10::MemoryReportingInfoBase, which the allocators call. PyTorch takes whatever it finds in that
// place for a profiler's state, so this also reads as one that is of no type and disabled.
struct MemoryReporter {
  virtual ~MemoryReporter() = default;
  virtual void on_change(void* address, int64_t bytes, size_t, size_t, Device device) = 0;
  virtual void on_out_of_memory(int64_t, size_t, size_t, Device) {}
  virtual bool wants_reports() const { return true; }
  virtual int profiler_type() { return 0; }

  char configuration[4096] = {};
};

struct Library {
  // Returns null and sets `why_not` if the program has not loaded a PyTorch that has all of this.
  static const Library* loaded(std::string& why_not);

  uint64_t (*add_callback)(Callback);
  void (*remove_callback)(uint64_t);
  const char* (*name)(const RecordFunction*);
  std::vector<std::vector<int64_t>> (*input_sizes)(const RecordFunction&, bool flatten_lists);
  std::vector<std::string> (*input_types)(const RecordFunction&);
  std::string (*to_text)(const IValue&, bool quoted);

  // Each thread has a stack of such things. `profiler_state` is the kind that allocators look for.
  uintptr_t profiler_state;
  MemoryReporter* (*find_state)(uintptr_t kind);
  void (*push_state)(uintptr_t kind, std::shared_ptr<MemoryReporter>);
  std::shared_ptr<MemoryReporter> (*pop_state)(uintptr_t kind);

  // Later versions look for a reporter only while one of their own making exists. Null in others.
  void (*make_reporter)(void* at);
  void (*destroy_reporter)(void* at);

  // The sizes of the CPU's blocks, which PyTorch notes while it has a reporter.
  void* (*cpu_blocks)();
  void (*forget_cpu_block)(void* blocks, void* address);
};

}  // namespace gputrail::profilers::torch
