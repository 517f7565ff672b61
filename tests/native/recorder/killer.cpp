// Preloaded into a process, this kills it at the KILL_AT-th moment, counting one moment before and
// one after each pwrite() and rename(). Those are the calls with which a batch is sealed.
#include <dlfcn.h>
#include <signal.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

namespace {

void moment() {
  static std::atomic<int> passed{0};
  static const int fatal = std::atoi(std::getenv("KILL_AT"));
  if (passed++ != fatal) return;
  kill(getpid(), SIGKILL);
  pause();
}

template <class Result, class... Args>
Result between_moments(const char* name, Args... args) {
  moment();
  const Result result = reinterpret_cast<Result (*)(Args...)>(dlsym(RTLD_NEXT, name))(args...);
  moment();
  return result;
}

}  // namespace

extern "C" ssize_t pwrite(int file, const void* bytes, size_t size, off_t offset) {
  return between_moments<ssize_t>("pwrite", file, bytes, size, offset);
}

extern "C" int rename(const char* from, const char* to) {
  return between_moments<int>("rename", from, to);
}
