// Preloaded into the fault checker's processes. It springs the traps of traps.py at each step of
// sealing a batch, live or in a recovery, and says when a write has met a full disk.
#include <dlfcn.h>
#include <limits.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace {

template <class Function>
Function* next(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

std::string trap(const std::string& name) {
  const char* folder = std::getenv("FAULT_TRAPS");
  return folder == nullptr ? "" : std::string(folder) + '/' + name;
}

std::string link_target(const std::string& link) {
  char target[PATH_MAX];
  const ssize_t size = readlink(link.c_str(), target, sizeof target);
  return std::string(target, size < 0 ? 0 : size);
}

// The recorder's threads have descriptor tables of their own.
std::string path_of(int file) {
  return link_target("/proc/thread-self/fd/" + std::to_string(file));
}

bool ends_with(const std::string& text, const std::string& end) {
  return text.size() >= end.size() && text.compare(text.size() - end.size(), end.size(), end) == 0;
}

bool spring(const std::string& name) {
  const std::string set = trap(name), sprung = set + '@' + std::to_string(getpid());
  return next<decltype(rename)>("rename")(set.c_str(), sprung.c_str()) == 0;
}

void step(const char* name) {
  const int error = errno;
  char thread[16] = {};
  prctl(PR_GET_NAME, thread);
  const bool is_live = std::string(thread) == "gputrail-drain";
  if (is_live || std::getenv("FAULT_RECOVERS") != nullptr) {
    if (spring(std::string(is_live ? "seal." : "recover.") + name)) raise(SIGSTOP);
  }
  errno = error;
}

// Where disks cannot be mounted, the link `full` names a folder that takes no more bytes.
bool is_made_full(int file) {
  const std::string folder = link_target(trap("full"));
  return !folder.empty() && path_of(file).rfind(folder + '/', 0) == 0;
}

template <class Write>
ssize_t watched(int file, Write write) {
  const int before = errno;
  const bool is_full = is_made_full(file);
  errno = is_full ? ENOSPC : before;
  const ssize_t written = is_full ? -1 : write();
  if (written < 0 && errno == ENOSPC) {
    spring("disk.full");
    errno = ENOSPC;
  }
  return written;
}

}  // namespace

extern "C" ssize_t write(int file, const void* bytes, size_t size) {
  return watched(file, [&] { return syscall(SYS_write, file, bytes, size); });
}

extern "C" ssize_t pwrite(int file, const void* bytes, size_t size, off_t offset) {
  const auto put = [&](size_t count) {
    return watched(file, [&] { return syscall(SYS_pwrite64, file, bytes, count, offset); });
  };
  const std::string path = path_of(file);
  const bool is_batch = ends_with(path, ".tmp");
  if (is_batch && offset == 0 && size > 1) {  // a short write, which the caller goes on from
    step("opened");
    const ssize_t written = put(size / 2);
    if (written > 0) step("half_written");
    return written;
  }
  const ssize_t written = put(size);
  if (written == static_cast<ssize_t>(size)) {
    if (is_batch) step("written");
    if (ends_with(path, "rings")) step("checkpoint_written");  // but not yet in force
  }
  return written;
}

extern "C" int rename(const char* from, const char* to) {
  const bool is_batch = ends_with(to, ".otlp");
  if (is_batch) step("checkpointed");
  const int result = next<decltype(rename)>("rename")(from, to);
  if (is_batch && result == 0) step("published");
  return result;
}
