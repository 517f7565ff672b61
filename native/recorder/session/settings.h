// A recording process's settings, which come from its environment in any language.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "recorder/capture/triggers.h"

namespace gputrail {

constexpr int64_t kDefaultSpoolBytes = int64_t{2} << 30;
constexpr int64_t kDefaultRingBytes = 32 << 20;
constexpr int64_t kDefaultEventBudget = 100'000;
constexpr int64_t kDefaultTriggerSeconds = 30;
constexpr int64_t kDefaultStallSeconds = 5;

// What GPUTRAIL_DISABLE may name.
constexpr std::string_view kOptionalSources[] = {
    "nvtx",    "cupti",       "cuda_events",  "nvml",      "torch",     "cupy",
    "nsight",  "renderdoc",   "jit",          "jit_torch", "jit_numba", "jit_triton",
    "jit_jax", "jit_cupy",    "transformers", "vllm",      "sglang",    "phases",
    "gc",      "step_stacks", "collectives",  "stalls"};

struct Settings {
  std::string spool;                       // an absolute path
  std::string destination;                 // as pipeline/spool/destinations.py reads it
  std::optional<std::string> ring_folder;  // empty: in the spool. None: tmpfs if it has room
  int64_t ring_bytes = kDefaultRingBytes;
  int64_t spool_bytes = kDefaultSpoolBytes;
  bool cache_misses = false;
  int64_t event_budget = kDefaultEventBudget;
  double trigger_seconds = kDefaultTriggerSeconds;
  double stall_seconds = kDefaultStallSeconds;  // 0 if stalls are not watched
  std::vector<SlowRule> slow_rules;

  // A value that cannot be used gives a warning, and the default. `spool` overrides its variable.
  static Settings from_environment(std::string_view spool);
};

// Returns an environment variable without the space around it, or "" if it is not set.
std::string variable(const char* name);

// Whether a variable says 1, true or the like.
bool is_switched_on(const char* name);
constexpr const char* kGraphKernelsVariable = "GPUTRAIL_GRAPH_KERNELS";
constexpr const char* kForceKernelsVariable = "GPUTRAIL_FORCE_KERNELS";

std::string_view trim(std::string_view text);

// Calls visit(item) for each item of a list with commas.
template <class Visit>
void for_each_item(std::string_view list, Visit&& visit) {
  while (!list.empty()) {
    const size_t end = std::min(list.find(','), list.size());
    if (const auto item = trim(list.substr(0, end)); !item.empty()) visit(item);
    list.remove_prefix(std::min(end + 1, list.size()));
  }
}

bool is_disabled(std::string_view source);
constexpr std::string_view kDisabledReason = "--disable or GPUTRAIL_DISABLE names it";

std::optional<double> parse_number(std::string_view text);

// Reads a size such as 1048576, "512MB" or "1.5 GiB". Units are powers of 1024.
std::optional<int64_t> parse_bytes(std::string_view size);

std::string host_name();
std::string default_spool();

}  // namespace gputrail
