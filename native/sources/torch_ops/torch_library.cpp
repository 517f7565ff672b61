#include "sources/torch_ops/torch_library.h"

#include "sources/cuda/library.h"

namespace gputrail::profilers::torch {
namespace {

// Returns the first symbol that is missing, or null.
const char* bind_all(void* library, Library& to) {
  const char* missing = nullptr;
  const auto need = [&](const char* symbol, auto& function) {
    if (!cuda::bind(library, symbol, function) && missing == nullptr) missing = symbol;
  };
  need("_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE", to.add_callback);
  need("_ZN2at14removeCallbackEm", to.remove_callback);
  need("_ZNK2at14RecordFunction4nameEv", to.name);
  need("_ZN5torch8profiler4impl10inputSizesERKN2at14RecordFunctionEb", to.input_sizes);
  need("_ZN5torch8profiler4impl10inputTypesB5cxx11ERKN2at14RecordFunctionE", to.input_types);
  need("_ZN5torch8profiler4impl11ivalueToStrB5cxx11ERKN3c106IValueEb", to.to_text);
  need("_ZN3c1020ThreadLocalDebugInfo3getENS_13DebugInfoKindE", to.find_state);
  need("_ZN3c1020ThreadLocalDebugInfo5_pushENS_13DebugInfoKindESt10shared_ptrINS_13DebugInfoBaseEE",
       to.push_state);
  need("_ZN3c1020ThreadLocalDebugInfo4_popENS_13DebugInfoKindE", to.pop_state);
  need("_ZN3c1025profiledCPUMemoryReporterEv", to.cpu_blocks);
  need("_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv", to.forget_cpu_block);

  if (cuda::bind(library, "_ZN3c1023MemoryReportingInfoBaseC2Ev", to.make_reporter)) {
    need("_ZN3c1023MemoryReportingInfoBaseD2Ev", to.destroy_reporter);
  }

  // The kinds were an enum before they became objects.
  const uintptr_t* kind;
  to.profiler_state =
      cuda::bind(library, "_ZN3c1013DebugInfoKind14PROFILER_STATEE", kind) ? *kind : 2;
  return missing;
}

}  // namespace

const Library* Library::loaded(std::string& why_not) {
  static const Library* known = nullptr;
  if (known != nullptr) return known;
  const std::string path = cuda::loaded_path("libtorch_cpu.so");
  void* const library = path.empty() ? nullptr : dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) {
    why_not = "this PyTorch has no libtorch_cpu.so";
    return nullptr;
  }
  Library found;
  if (const char* const missing = bind_all(library, found)) {
    why_not = std::string("this build of PyTorch lacks ") + missing;
    return nullptr;
  }
  return known = new Library(found);
}

}  // namespace gputrail::profilers::torch
