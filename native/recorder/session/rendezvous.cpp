#include "recorder/session/rendezvous.h"

#include <unistd.h>

#include "otlp/text.h"
#include "recorder/session/settings.h"
#include "recorder/system/files.h"

namespace gputrail {
namespace {

// The innermost launcher comes first: torchrun and mpirun are often started by Slurm.
constexpr const char* kRankVariables[] = {"RANK",      "OMPI_COMM_WORLD_RANK", "PMI_RANK",
                                          "PMIX_RANK", "MV2_COMM_WORLD_RANK",  "SLURM_PROCID"};

constexpr int kMaxAncestors = 8;

std::string start_of_file(const std::string& path) { return read_small_file(path).value_or(""); }

// Returns the text that follows `mark`, up to the next `end`, or "" if there is no such mark.
std::string text_after(const std::string& text, std::string_view mark, char end) {
  const size_t found = text.find(mark);
  if (found == text.npos) return "";
  const size_t first = found + mark.size();
  return text.substr(first, text.find(end, first) - first);
}

// A short name means another pod in each of Kubernetes' namespaces. This is the pod's own domain.
std::string kubernetes_domain() {
  if (variable("KUBERNETES_SERVICE_HOST").empty()) return "";
  return text_after(start_of_file("/etc/resolv.conf"), "search ", ' ');
}

// This covers torchrun, Kubeflow, DeepSpeed, Lightning and whatever else uses PyTorch's `env://`.
std::string pytorch_store() {
  const std::string address = variable("MASTER_ADDR");
  const bool has_rank = !variable("RANK").empty() || !variable("NODE_RANK").empty();
  if (address.empty() || !has_rank || variable("WORLD_SIZE") == "1") return "";
  const bool is_local = address == "localhost" || address == "::1" || address == "0.0.0.0" ||
                        address.rfind("127.", 0) == 0;
  return "pytorch " + (is_local ? host_name() : address) + ' ' + variable("MASTER_PORT") + ' ' +
         variable("TORCHELASTIC_RUN_ID") + ' ' + kubernetes_domain();
}

// This covers Open MPI, and Slurm with --mpi=pmix.
std::string pmix_job() {
  const std::string name = variable("PMIX_NAMESPACE");
  const bool is_alone = variable("OMPI_COMM_WORLD_SIZE").empty()
                            ? variable("SLURM_STEP_NUM_TASKS") == "1"
                            : variable("OMPI_COMM_WORLD_SIZE") == "1";
  return name.empty() || is_alone ? "" : "pmix " + name;
}

// MPICH's mpirun puts no id in the environment. Its proxy on each host is told where to call back.
std::string hydra_job() {
  if (variable("PMI_RANK").empty() || variable("PMI_SIZE") == "1") return "";
  using namespace std::string_view_literals;
  std::string pid = std::to_string(getppid());
  for (int level = 0; level < kMaxAncestors && !pid.empty(); ++level) {
    const std::string arguments = start_of_file("/proc/" + pid + "/cmdline");
    const std::string address = text_after(arguments, "\0--control-port\0"sv, '\0');
    if (!address.empty()) return "hydra " + address;
    pid = text_after(start_of_file("/proc/" + pid + "/status"), "\nPPid:\t", '\n');
  }
  return "";
}

// A batch script has the job's id and no step's, and may launch any number of programs.
std::string slurm_step() {
  const std::string step = variable("SLURM_STEP_ID");
  if (step.empty() || variable("SLURM_STEP_NUM_TASKS") == "1") return "";
  return "slurm " + variable("SLURM_CLUSTER_NAME") + ' ' + variable("SLURM_JOB_ID") + ' ' + step;
}

// The pods of an indexed Job have the host names <job>-<index>.
std::string kubernetes_job() {
  const std::string ending = '-' + variable("JOB_COMPLETION_INDEX"), host = host_name();
  if (ending.size() == 1 || host.size() <= ending.size()) return "";
  const size_t length = host.size() - ending.size();
  if (host.compare(length, host.npos, ending) != 0) return "";
  return "kubernetes " + host.substr(0, length) + ' ' + kubernetes_domain();
}

std::optional<uint32_t> number_in(const char* name) {
  return otlp::number_from<uint32_t>(variable(name));
}

std::string position_in_job() {
  for (const auto number :
       {launcher_rank(), number_in("NODE_RANK"), number_in("JOB_COMPLETION_INDEX")}) {
    if (number) return std::to_string(*number);
  }
  return "";
}

}  // namespace

std::optional<uint32_t> launcher_rank() {
  for (const char* name : kRankVariables) {
    if (const auto rank = number_in(name)) return rank;
  }
  return std::nullopt;
}

// It is hashed so that the store's readers see no addresses.
std::string rendezvous() {
  for (const auto find : {pytorch_store, pmix_job, hydra_job, slurm_step, kubernetes_job}) {
    const std::string meeting_point = find();
    if (!meeting_point.empty())
      return otlp::hex(otlp::stable_hash(meeting_point)) + '/' + position_in_job();
  }
  return "";
}

}  // namespace gputrail
