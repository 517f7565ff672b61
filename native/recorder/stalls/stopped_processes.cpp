#include "recorder/stalls/stopped_processes.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <sstream>

#include "otlp/text.h"
#include "recorder/drain/spool.h"
#include "recorder/ring/clock.h"
#include "recorder/stalls/stall_report.h"

namespace gputrail {
namespace {

// A profiler or a debugger may stop a process for a moment, and that is no stall.
constexpr int64_t kWaitBeforeReportNs = 3 * kSecondNs;

struct Status {
  std::string identity;  // its pid and its start, which no other process has together
  char state;
};

// The file reads "4711 (name) S ...", where the name may hold brackets itself.
std::optional<Status> status_of(const std::string& pid) {
  constexpr int kFieldsFromStateToStart = 19;
  const std::string text = read_small_file("/proc/" + pid + "/stat").value_or("");
  std::istringstream fields(text.substr(text.rfind(')') + 1));
  char state = 0;
  std::string start;
  fields >> state;
  for (int field = 0; field < kFieldsFromStateToStart; ++field) fields >> start;
  if (!fields) return std::nullopt;
  return Status{text.substr(0, text.find(' ')) + ' ' + start, state};
}

// Each line reads "0::/path" for cgroups 2, or "7:freezer:/path" for that controller of cgroups 1.
bool is_frozen(const std::string& pid) {
  const auto has = [](const std::string& file, const char* text) {
    return read_small_file("/sys/fs/cgroup" + file).value_or("").find(text) != std::string::npos;
  };
  std::istringstream lines(read_small_file("/proc/" + pid + "/cgroup").value_or(""));
  for (std::string line; std::getline(lines, line);) {
    const std::string path = line.substr(std::min(line.find('/'), line.size()));
    if (otlp::starts_with(line, "0::") && has(path + "/cgroup.events", "frozen 1")) return true;
    if (line.find(":freezer:") != line.npos &&
        has("/freezer" + path + "/freezer.state", "FROZEN")) {
      return true;
    }
  }
  return false;
}

std::optional<std::string> what_stopped(const std::string& identity) {
  const std::string pid = identity.substr(0, identity.find(' '));
  const auto status = otlp::number_from<pid_t>(pid) ? status_of(pid) : std::nullopt;
  if (!status || status->identity != identity) return std::nullopt;
  if (status->state == 'T') return "signal";
  if (status->state == 't') return "debugger";
  if (is_frozen(pid)) return "cgroup";
  return std::nullopt;
}

std::optional<int64_t> written_ns(const std::string& path) {
  struct stat status;
  if (stat(path.c_str(), &status) != 0) return std::nullopt;
  return status.st_mtim.tv_sec * kSecondNs + status.st_mtim.tv_nsec;
}

void report_if_stopped(const std::string& spool, const std::string& folder) {
  const std::string watched = read_small_file(folder + "/watched").value_or("");
  const size_t line_end = watched.find('\n');
  if (line_end == watched.npos) return;
  const auto cause = what_stopped(watched.substr(0, line_end));
  if (!cause || exists(folder + "/stopped")) return;
  const std::string paused = folder + "/paused";
  const auto since_ns = written_ns(paused);
  if (!since_ns) return write_file(paused, "");

  const int64_t now_ns = wall_ns();  // first, so that the process's own next report is later
  if (now_ns - *since_ns < kWaitBeforeReportNs) return;
  const StallReport report("{\"state\":\"stopped\",\"stopped_by\":\"" + *cause + "\"}", *since_ns,
                           now_ns);
  otlp::Encoder encoder;
  otlp::Thread no_thread;
  encoder.add(no_thread, report.span(), /*events=*/0);
  const std::string batch = folder + "/stopped-" + std::to_string(now_ns);
  write_file(batch + ".tmp", encoder.finish(std::string_view(watched).substr(line_end + 1)));
  if (std::rename(paused.c_str(), (folder + "/stopped").c_str()) != 0) {
    unlink((batch + ".tmp").c_str());
    return;
  }
  rename_file(batch + ".tmp", batch + ".otlp");
  note_stall_in_spool(spool);
}

}  // namespace

void ask_to_be_watched(const std::string& folder, std::string_view resource) try {
  if (const auto status = status_of("self")) {
    write_file(folder + "/watched.new", (status->identity + '\n').append(resource));
    rename_file(folder + "/watched.new", folder + "/watched");
  }
} catch (const std::system_error&) {
  // The drain warns of a spool that cannot be written.
}

void stop_being_watched(const std::string& folder) { unlink((folder + "/watched").c_str()); }

std::optional<int64_t> take_note_of_being_stopped(const std::string& folder) {
  unlink((folder + "/paused").c_str());
  const std::string stopped = folder + "/stopped";
  const auto since_ns = written_ns(stopped);
  return since_ns && unlink(stopped.c_str()) == 0 ? since_ns : std::nullopt;
}

void report_stopped_processes(const std::string& spool) {
  for (const std::string& name : list_folder(spool)) {
    try {
      if (SpoolFolder::is_process_id(name)) report_if_stopped(spool, spool + '/' + name);
    } catch (const std::system_error&) {  // it has just ended, or the next look will do it
    }
  }
}

}  // namespace gputrail
