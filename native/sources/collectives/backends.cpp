#include "sources/collectives/backends.h"

#include <array>
#include <map>

#include "otlp/attributes.h"
#include "otlp/text.h"
#include "recorder/ring/name_table.h"
#include "sources/collectives/numbering.h"
#include "sources/collectives/overrides.h"
#include "sources/collectives/waits.h"

namespace gputrail::collectives {
namespace {

constexpr uint32_t kTag = otlp::span::kAttribute;
constexpr size_t kMaxBackendMethods = 256;
// A group whose ranks take more than this to write is recorded without them.
constexpr size_t kMaxRanksBytes = 1024;
constexpr std::string_view kUnknownBackend =
    "its backend is not PyTorch's own gloo or NCCL, or TORCH_DISTRIBUTED_DEBUG wraps it";

enum Operation {
  kAllReduce,
  kBroadcast,
  kReduce,
  kAllGather,
  kGather,
  kScatter,
  kReduceScatter,
  kAllToAll,
  kBarrier,
  kMonitoredBarrier,
  kSend,
  kRecv,
};
constexpr std::string_view kOperationNames[] = {
    "all_reduce",     "broadcast",  "reduce",  "all_gather",        "gather", "scatter",
    "reduce_scatter", "all_to_all", "barrier", "monitored_barrier", "send",   "recv"};
static_assert(std::size(kOperationNames) == kRecv + 1);

struct Group {
  Group(const Library& of, CallCount calls) : library(of), numbering(std::move(calls)) {}

  const Library& library;
  Numbering numbering;
  bool runs_on_host = false;
  bool has_sequence = false;
  std::vector<int64_t> ranks;
  std::string attributes;  // those that all its collectives have
  std::array<NameId, std::size(kOperationNames)> names = {};
};

using Backend = Overrides<Group, kMaxBackendMethods>;

int64_t counter_of(const Backend& backend) {
  return backend.call_original<uint64_t>(backend.state.library.backend_slots.sequence_number);
}

// The parameters of a backend's methods.
struct Options;
using Sizes = std::vector<int64_t>;
using Tensors = std::vector<Tensor>;
using TensorLists = std::vector<Tensors>;

// Finds the bytes of a call's largest argument, and its peer, which is the first number.
class Arguments {
 public:
  template <class... Args>
  explicit Arguments(const Library& library, Args&... args) : library_(library) {
    (add(args), ...);
  }

  std::optional<int64_t> bytes() const {
    return has_sparse_tensor_ ? std::nullopt : std::optional(bytes_);
  }
  std::optional<int> first_number() const { return first_number_; }

 private:
  void add(const Options&) {}
  void add(const Sizes&) {}
  void add(int number) { first_number_ = first_number_.value_or(number); }
  template <class TensorOrList>
  void add(const TensorOrList& tensors) {
    bytes_ = std::max(bytes_, bytes_in(tensors));
  }

  int64_t bytes_in(const Tensor& tensor) {
    const std::optional<int64_t> bytes = library_.bytes_of(tensor);
    has_sparse_tensor_ |= !bytes;
    return bytes.value_or(0);
  }
  template <class Item>
  int64_t bytes_in(const std::vector<Item>& items) {
    int64_t total = 0;
    for (const Item& item : items) total += bytes_in(item);
    return total;
  }

  const Library& library_;
  int64_t bytes_ = 0;
  bool has_sparse_tensor_ = false;
  std::optional<int> first_number_;
};

// A backend may make one collective out of others, and only the outer call is recorded.
thread_local int open_calls = 0;

// One call of a backend's method. Its range has its identity from the start, as it may never end.
class Call {
 public:
  Call(Backend& backend, Operation operation)
      : backend_(backend),
        group_(backend.state),
        operation_(operation),
        counter_before_(counter()),
        is_outermost_(open_calls++ == 0) {
    if (is_outermost_ && group_.has_sequence && operation < kMonitoredBarrier) {
      sequence_ = group_.numbering.next(counter_before_);
    }
  }

  ~Call() {
    --open_calls;
    if (operation_ >= kSend && counter() != counter_before_) group_.numbering.skip_transfer();
    end_range(range_, /*has_failed=*/!has_returned_);
  }

  bool is_recorded() const { return is_outermost_ && recording(); }

  void begin(std::optional<int64_t> bytes, std::optional<int> peer) noexcept try {
    otlp::Writer out;
    out.raw(group_.attributes);
    if (sequence_) otlp::put_int(out, kTag, kSequence, *sequence_);
    if (bytes) otlp::put_int(out, kTag, "collective.bytes", *bytes);
    if (peer && static_cast<size_t>(*peer) < group_.ranks.size()) {
      otlp::put_int(out, kTag, "collective.peer", group_.ranks[*peer]);
    }
    // Gloo's goes on beside the thread's own ranges. NCCL's is the parent of the kernel's launch.
    const RecordType type = group_.runs_on_host ? RecordType::kBeginDetached : RecordType::kBegin;
    range_ = begin_range(type, group_.names[operation_], out.view());
  } catch (const std::exception&) {
  }

  void returned(void* work) noexcept try {
    has_returned_ = true;
    if (range_ == 0) return;
    if (sequence_ && !group_.numbering.counts_calls() && counter() != counter_before_ + 1) {
      otlp::Writer out;
      otlp::put_int(out, kTag, kSequence, group_.numbering.at(counter()));
      Ring::current().append(RecordType::kSet, range_, {{}, {}, out.view()});
    }
    if (group_.runs_on_host && work != nullptr) {
      follow_work(group_.library, work, std::exchange(range_, 0));
    }
  } catch (const std::exception&) {
  }

 private:
  static constexpr std::string_view kSequence = "collective.sequence";

  int64_t counter() const { return group_.numbering.counts_calls() ? 0 : counter_of(backend_); }

  Backend& backend_;
  Group& group_;
  const Operation operation_;
  const int64_t counter_before_;
  const bool is_outermost_;
  std::optional<int64_t> sequence_;
  bool has_returned_ = false;
  Token range_ = 0;
};

// `Method` only tells apart the methods that have the same parameters.
template <class Method>
size_t slot_of = 0;

struct RecvFromAnyRank;
struct MonitoredBarrier;

template <class Method, Operation kOperation, class... Args>
WorkPointer issue(void* object, Args... args) {
  Backend& backend = Backend::of(object);
  Call call(backend, kOperation);
  if (call.is_recorded()) {
    const Arguments arguments(backend.state.library, args...);
    const bool has_peer = kOperation >= kSend && !std::is_same_v<Method, RecvFromAnyRank>;
    call.begin(arguments.bytes(), has_peer ? arguments.first_number() : std::nullopt);
  }
  WorkPointer result = backend.call_original<WorkPointer, Args...>(slot_of<Method>, args...);
  call.returned(result.work);
  return result;
}

// Only gloo has this one. It blocks, and has no work.
void monitored_barrier(void* object, const Options& options, bool waits_for_all_ranks) {
  Backend& backend = Backend::of(object);
  Call call(backend, kMonitoredBarrier);
  backend.state.numbering.add_monitored_barrier();
  if (call.is_recorded()) call.begin(0, std::nullopt);
  const RankWait waiting;
  backend.call_original<void, const Options&, bool>(slot_of<MonitoredBarrier>, options,
                                                    waits_for_all_ranks);
  call.returned(nullptr);
}

void destroy(void* object) {
  const std::unique_ptr<Backend> backend = Backend::remove(object);
  backend->call_original<void>(backend->state.library.backend_slots.destroy);
}

class Methods {
 public:
  Methods(Backend& backend, const VirtualTable& table) : backend_(backend), table_(table) {}

  // Overrides them all. Returns the name of one that this PyTorch lacks, or null.
  const char* override_all();

 private:
  template <class Method, class Function>
  void replace(std::initializer_list<const char*> names, const std::string& parameters,
               Function* function) {
    if (const auto slot = backend_.state.library.backend_slot(table_, names, parameters)) {
      backend_.set(slot_of<Method> = *slot, function);
    } else {
      missing_ = *names.begin();
    }
  }

  template <class Method, Operation kOperation, class... Args>
  void add(std::initializer_list<const char*> names, const std::string& parameters) {
    replace<Method>(names, parameters, issue<Method, kOperation, Args...>);
  }

  // For a method that only some releases have, or only some backends.
  template <class Method, Operation kOperation, class... Args>
  void add_if_implemented(const char* name, const std::string& parameters) {
    if (backend_.state.library.backend_slot(table_, {name}, parameters)) {
      add<Method, kOperation, Args...>({name}, parameters);
    }
  }

  Backend& backend_;
  const VirtualTable& table_;
  const char* missing_ = nullptr;
};

const char* Methods::override_all() {
  const std::string tensor_pair = "RN2at6TensorES3_";
  const std::string list = "RSt6vectorIN2at6TensorESaIS3_EE";
  const std::string list_pair = list + "S6_";
  const std::string lists_and_list = "RSt6vectorIS1_IN2at6TensorESaIS3_EESaIS5_EERS5_";
  const std::string list_and_lists = list + "RS1_IS5_SaIS5_EE";
  const std::string reducing = "RKNS_16AllreduceOptionsE";
  const std::string gathering = "RKNS_16AllgatherOptionsE";
  const std::string scattering = "RKNS_20ReduceScatterOptionsE";
  const std::string exchanging = "RKNS_15AllToAllOptionsE";
  const std::string barrier = "RKNS_14BarrierOptionsE";

  add<struct AllReduce, kAllReduce, Tensors&, Options&>({"allreduce"}, list + reducing);
  add<struct AllReduceMany, kAllReduce, Tensors&, Options&>(
      {"allreduce_coalesced"}, list + "RKNS_25AllreduceCoalescedOptionsE");
  add<struct AllReduceSparse, kAllReduce, Tensors&, Options&>({"allreduce_sparse"},
                                                              list + reducing);
  add<struct Broadcast, kBroadcast, Tensors&, Options&>({"broadcast"},
                                                        list + "RKNS_16BroadcastOptionsE");
  add<struct Reduce, kReduce, Tensors&, Options&>({"reduce"}, list + "RKNS_13ReduceOptionsE");

  add<struct AllGather, kAllGather, TensorLists&, Tensors&, Options&>({"allgather"},
                                                                      lists_and_list + gathering);
  add<struct AllGatherMany, kAllGather, TensorLists&, Tensors&, Options&>(
      {"allgather_coalesced"}, lists_and_list + gathering);
  add<struct AllGatherSingle, kAllGather, Tensor&, Tensor&, Options&>(
      {"all_gather_single", "_allgather_base"}, tensor_pair + gathering);
  add<struct AllGatherSingles, kAllGather, Tensors&, Tensors&, Options&>(
      {"all_gather_single_coalesced", "allgather_into_tensor_coalesced"}, list_pair + gathering);
  add<struct Gather, kGather, TensorLists&, Tensors&, Options&>(
      {"gather"}, lists_and_list + "RKNS_13GatherOptionsE");
  // Only NCCL has this one. The second form is that of a class in a namespace inside c10d.
  for (const std::string& pair : {tensor_pair, std::string("RN2at6TensorES4_")}) {
    add_if_implemented<struct GatherSingle, kGather, Tensor&, Tensor&, Options&>(
        "gather_single", pair + "RKNS_13GatherOptionsE");
  }

  add<struct Scatter, kScatter, Tensors&, TensorLists&, Options&>(
      {"scatter"}, list_and_lists + "RKNS_14ScatterOptionsE");
  add<struct ReduceScatter, kReduceScatter, Tensors&, TensorLists&, Options&>(
      {"reduce_scatter"}, list_and_lists + scattering);
  add<struct ReduceScatterSingle, kReduceScatter, Tensor&, Tensor&, Options&>(
      {"reduce_scatter_single", "_reduce_scatter_base"}, tensor_pair + scattering);
  add<struct ReduceScatterSingles, kReduceScatter, Tensors&, Tensors&, Options&>(
      {"reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"},
      list_pair + scattering);

  add_if_implemented<struct AllToAll, kAllToAll, Tensors&, Tensors&, Options&>(
      "alltoall", list_pair + exchanging);
  add<struct AllToAllSingle, kAllToAll, Tensor&, Tensor&, Sizes&, Sizes&, Options&>(
      {"all_to_all_single", "alltoall_base"}, tensor_pair + "RSt6vectorIlSaIlEES7_" + exchanging);

  add<struct Send, kSend, Tensors&, int, int>({"send"}, list + "ii");
  add<struct Recv, kRecv, Tensors&, int, int>({"recv"}, list + "ii");
  add<RecvFromAnyRank, kRecv, Tensors&, int>({"recvAnysource"}, list + "i");
  add<struct Barrier, kBarrier, Options&>({"barrier"}, barrier);
  if (backend_.state.runs_on_host) {
    replace<MonitoredBarrier>({"monitoredBarrier"}, barrier + "b", monitored_barrier);
  }
  backend_.set(backend_.state.library.backend_slots.destroy, destroy);
  return missing_;
}

// Writes runs of evenly spaced ranks as `first:last:step`, with commas between them.
std::string text_of_ranks(const std::vector<int64_t>& ranks) {
  std::string text;
  for (size_t first = 0, last; first < ranks.size(); first = last + 1) {
    last = std::min(first + 1, ranks.size() - 1);
    const int64_t step = last > first ? ranks[last] - ranks[first] : 1;
    while (last + 1 < ranks.size() && ranks[last + 1] - ranks[last] == step) ++last;
    if (first != 0) text += ',';
    text += std::to_string(ranks[first]) + ':' + std::to_string(ranks[last]) + ':' +
            std::to_string(step);
  }
  return text;
}

// A group that is made again has the same name, and begins its sequence again. All its ranks have
// made it equally often, so that count tells the two apart.
std::string attributes_of(const std::string& backend, const ProcessGroup& group) {
  static auto& times_made = *new std::map<std::string, int64_t>;
  const std::string ranks = text_of_ranks(group.ranks);
  const int64_t earlier = times_made[backend + ' ' + ranks + ' ' + group.name]++;
  otlp::Writer out;
  otlp::put_string(out, kTag, "collective.group", otlp::clip(group.name, otlp::kMaxValueBytes));
  if (ranks.size() <= kMaxRanksBytes) otlp::put_string(out, kTag, "collective.ranks", ranks);
  if (earlier != 0) otlp::put_int(out, kTag, "collective.generation", earlier);
  return std::string(out.view());
}

// Returns "" for any other class, such as the wrapper that TORCH_DISTRIBUTED_DEBUG adds.
std::string backend_of(const VirtualTable& table) {
  if (table.symbol == "_ZTVN4c10d16ProcessGroupGlooE") return "gloo";
  const bool is_pytorchs = otlp::starts_with(table.symbol, "_ZTVN4c10d");
  return is_pytorchs && table.symbol.find("ProcessGroupNCCL") != std::string::npos ? "nccl" : "";
}

std::optional<std::string> track(void* object, const ProcessGroup& group, CallCount calls) {
  std::string why_not;
  const Library* const library = Library::loaded(why_not);
  if (library == nullptr) return why_not;
  if (Backend::has(object, library->backend_slots.destroy, destroy)) return std::nullopt;

  const VirtualTable table = virtual_table_of(object);
  const std::string name = backend_of(table);
  if (name.empty() || table.size > kMaxBackendMethods) return std::string(kUnknownBackend);
  auto backend = std::make_unique<Backend>(object, table.size, *library, std::move(calls));
  Group& state = backend->state;
  state.runs_on_host = name == "gloo";
  if (const char* const missing = Methods(*backend, table).override_all()) {
    return std::string("this build of PyTorch lacks the known form of ") + missing;
  }
  // If the group has been used already, only the counter of an older NCCL tells its numbers.
  state.has_sequence =
      counter_of(*backend) == 0 || !(state.runs_on_host || state.numbering.counts_calls());
  state.ranks = group.ranks;
  state.attributes = attributes_of(name, group);
  for (size_t i = 0; i < state.names.size(); ++i) {
    state.names[i] = NameTable::instance().intern(name + ':' + std::string(kOperationNames[i]));
  }
  Backend::install(std::move(backend));
  return std::nullopt;
}

}  // namespace

std::optional<std::string> track_group(const ProcessGroup& group) try {
  if (group.backends.empty()) return std::string(kUnknownBackend);
  const auto calls = std::make_shared<std::atomic<int64_t>>(0);
  std::optional<std::string> why_not;
  for (const auto& [backend, numbers_its_own] : group.backends) {
    if (auto reason = track(backend, group, numbers_its_own ? nullptr : calls)) why_not = reason;
  }
  return why_not;
} catch (const std::exception& error) {
  return otlp::repair_utf8(otlp::clip(error.what(), otlp::kMaxValueBytes));
}

}  // namespace gputrail::collectives
