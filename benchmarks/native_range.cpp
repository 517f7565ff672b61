// What a range costs the C++ thread that runs it, beside a Tracy zone and two reads of the clock.
//
//   native_range THREADS [viewer]
//
// It prints the three medians in nanoseconds, and the ranges that it recorded.
// With no viewer Tracy's queue grows for ever; with one, its memory is used again.
#include <arpa/inet.h>
#include <gputrail.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>
#include <x86intrin.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <common/TracyProtocol.hpp>
#include <cstdio>
#include <thread>
#include <tracy/Tracy.hpp>
#include <vector>

namespace {

constexpr int kRounds = 101, kRanges = 20'000;
int thread_count;
pthread_barrier_t together;

[[gnu::noinline]] void ours() { GPUTRAIL_RANGE("n"); }
[[gnu::noinline]] void tracys() { ZoneScopedN("n"); }
[[gnu::noinline]] void two_reads() {
  [[maybe_unused]] volatile uint64_t first = __rdtsc(), second = __rdtsc();
}

template <void (*Work)()>
double ns_each() {
  static std::atomic<int> arrived;  // they spin, as waking from a barrier would stagger them
  pthread_barrier_wait(&together);
  for (++arrived; arrived % thread_count != 0;) {
  }
  const auto began = std::chrono::steady_clock::now();
  for (int i = 0; i < kRanges; ++i) Work();
  const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - began;
  // Each one's background thread gets its work done before the next is timed.
  pthread_barrier_wait(&together);
  gputrail_flush(60);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  return took.count() / kRanges;
}

// Greets Tracy's client as its viewer does, and throws away what it sends.
void be_its_viewer() {
  sockaddr_in address = {AF_INET, htons(8086), {htonl(INADDR_LOOPBACK)}, {}};
  int peer;
  while (connect(peer = socket(AF_INET, SOCK_STREAM, 0), reinterpret_cast<sockaddr*>(&address),
                 sizeof address)) {
    close(peer), usleep(10'000);
  }
  const uint32_t version = tracy::ProtocolVersion;
  send(peer, tracy::HandshakeShibboleth, sizeof tracy::HandshakeShibboleth, 0);
  send(peer, &version, sizeof version, 0);
  for (static char bytes[1 << 16]; recv(peer, bytes, sizeof bytes, 0) > 0;) {
  }
}

double median(std::vector<double>& values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

}  // namespace

int main(int argc, char** arguments) {
  pthread_barrier_init(&together, nullptr, thread_count = std::atoi(arguments[1]));
  if (!gputrail_start("bench", nullptr)) return 1;
  if (argc > 2) std::thread(be_its_viewer).detach();
  for (int waited = 0; argc > 2 && !TracyIsConnected; usleep(10'000)) {
    if (++waited == 1000) _exit(2);
  }
  const int count = kRounds * thread_count;
  std::vector<double> range(count), zone(count), reads(count);
  std::vector<std::thread> threads;
  for (int first = 0; first < count; first += kRounds) {
    threads.emplace_back([&, first] {
      for (int round = first; round < first + kRounds; ++round) {
        range[round] = ns_each<ours>();
        zone[round] = ns_each<tracys>();
        reads[round] = ns_each<two_reads>();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  gputrail_stop();
  std::printf("%f %f %f %d\n", median(range), median(zone), median(reads), count * kRanges);
  std::fflush(stdout);
  _exit(0);  // Tracy would wait for its viewer to say goodbye
}
