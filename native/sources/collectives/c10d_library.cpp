#include "sources/collectives/c10d_library.h"

#include <link.h>

#include <algorithm>

#include "sources/cuda/library.h"

namespace gputrail::collectives {
namespace {

// A virtual table begins with the object's offset and its type. The methods come after those.
constexpr size_t kWordsBeforeMethods = 2;
constexpr int32_t kDenseLayout = 0;
// By c10::ScalarType, whose numbers are in saved models and so never change.
constexpr int kElementBytes[] = {1, 1, 2, 4, 8, 2, 4, 8, 4, 8, 16, 1, 1, 1, 4, 2,
                                 1, 1, 1, 1, 1, 1, 2, 1, 1, 1, 1,  2, 4, 8, 1, 1,
                                 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1,  1, 1, 1};

VirtualTable table_at(const void* start) {
  Dl_info info;
  void* found = nullptr;
  if (start == nullptr || dladdr1(start, &info, &found, RTLD_DL_SYMENT) == 0 || found == nullptr ||
      info.dli_saddr != start) {
    return {};
  }
  const size_t words = static_cast<const ElfW(Sym)*>(found)->st_size / sizeof(void*);
  if (words <= kWordsBeforeMethods) return {};
  return {static_cast<void* const*>(start) + kWordsBeforeMethods, words - kWordsBeforeMethods,
          info.dli_sname, dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD)};
}

// A linker may give equal methods one address, and then the place cannot be told.
std::optional<size_t> slot_in(const VirtualTable& table, const std::string& symbol) {
  void* const method = table.library != nullptr ? dlsym(table.library, symbol.c_str()) : nullptr;
  const auto end = table.methods + table.size;
  if (method == nullptr || std::count(table.methods, end, method) != 1) return std::nullopt;
  return std::find(table.methods, end, method) - table.methods;
}

}  // namespace

VirtualTable virtual_table_of(const void* object) {
  return table_at(*static_cast<void* const* const*>(object) - kWordsBeforeMethods);
}

VirtualTable Library::table_named(const char* symbol) const {
  return table_at(dlsym(handle_, symbol));
}

std::optional<size_t> Library::backend_slot(const VirtualTable& own,
                                            std::initializer_list<const char*> names,
                                            const std::string& parameters) const {
  for (const VirtualTable* table : {&gloo_, &own}) {
    // From `_ZTVN<class>E` to `_ZN<class>`, with which its methods' symbols begin.
    const std::string owner = "_Z" + table->symbol.substr(4, table->symbol.size() - 5);
    for (const std::string name : names) {
      const std::string method = owner + std::to_string(name.size()) + name;
      if (const auto slot = slot_in(*table, method + 'E' + parameters)) return slot;
    }
  }
  return std::nullopt;
}

std::optional<int64_t> Library::bytes_of(const Tensor& tensor) const {
  int64_t count = 0;
  int32_t type = 0, layout = kDenseLayout;
  if (element_count_(&tensor, &count) != 0) return std::nullopt;
  if (count == 0) return 0;  // it may be undefined, and have no type
  if (layout_ != nullptr && (layout_(&tensor, &layout) != 0 || layout != kDenseLayout)) {
    return std::nullopt;
  }
  if (element_type_(&tensor, &type) != 0) return std::nullopt;
  if (static_cast<size_t>(type) >= std::size(kElementBytes)) return std::nullopt;
  return count * kElementBytes[type];
}

// Returns the first symbol that is missing, or "".
std::string Library::bind_all() {
  std::string missing;
  const auto need = [&](const char* symbol, auto& function) {
    if (!cuda::bind(handle_, symbol, function) && missing.empty()) missing = symbol;
  };
  const auto need_slot = [&](const VirtualTable& table, const char* symbol, size_t& slot) {
    const std::optional<size_t> found = slot_in(table, symbol);
    if (!found && missing.empty()) missing = symbol;
    slot = found.value_or(0);
  };

  gloo_ = table_named("_ZTVN4c10d16ProcessGroupGlooE");
  need_slot(gloo_, "_ZN4c10d16ProcessGroupGlooD0Ev", backend_slots.destroy);
  need_slot(gloo_, "_ZN4c10d16ProcessGroupGloo25getSequenceNumberForGroupEv",
            backend_slots.sequence_number);

  const VirtualTable work = table_named("_ZTVN4c10d4WorkE");
  need_slot(work, "_ZN4c10d4WorkD0Ev", work_slots.destroy);
  need_slot(work, "_ZN4c10d4Work4waitENSt6chrono8durationIlSt5ratioILl1ELl1000EEEE",
            work_slots.wait);
  need_slot(work, "_ZN4c10d4Work11isCompletedEv", work_slots.is_completed);
  need("_ZNK4c10d4Work9isSuccessEv", work_succeeded);
  if (work.size > kMaxWorkMethods / 2) return "a c10d::Work of a known size";

  need("_ZN5torch8autograd25get_current_graph_task_idEv", backward_task);
  need("_ZN5torch8autograd6Engine18get_default_engineEv", autograd_engine);
  need("_ZN5torch8autograd6Engine14queue_callbackESt8functionIFvvEE", queue_callback);

  need("aoti_torch_get_numel", element_count_);
  need("aoti_torch_get_dtype", element_type_);
  cuda::bind(handle_, "aoti_torch_get_layout", layout_);
  return missing;
}

const Library* Library::loaded(std::string& why_not) {
  static const Library* known = nullptr;
  if (known != nullptr) return known;
  const std::string path = cuda::loaded_path("libtorch_cpu.so");
  Library found;
  found.handle_ = path.empty() ? nullptr : dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (found.handle_ == nullptr) {
    why_not = "this PyTorch has no libtorch_cpu.so";
    return nullptr;
  }
  if (const std::string missing = found.bind_all(); !missing.empty()) {
    why_not = "this build of PyTorch lacks " + missing;
    return nullptr;
  }
  return known = new Library(found);
}

}  // namespace gputrail::collectives
