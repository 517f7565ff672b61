// What a range costs the C++ thread that runs it, beside a Tracy zone and two reads of the clock.
//
//   native_range [viewer]    prints the three medians in nanoseconds, and the ranges it recorded
//
// With no viewer Tracy's queue grows for ever; with one, its memory is used again.
#include <arpa/inet.h>
#include <gputrail.h>
#include <sys/socket.h>
#include <unistd.h>
#include <x86intrin.h>

#include <algorithm>
#include <chrono>
#include <common/TracyProtocol.hpp>
#include <cstdio>
#include <thread>
#include <tracy/Tracy.hpp>
#include <vector>

namespace {

constexpr int kRounds = 101, kRanges = 20'000;
volatile uint64_t sink;

[[gnu::noinline]] void ours() { GPUTRAIL_RANGE("n"); }
[[gnu::noinline]] void tracys() { ZoneScopedN("n"); }
[[gnu::noinline]] void two_reads() { sink = __rdtsc(), sink = __rdtsc(); }

template <void (*Work)()>
double ns_each() {
  const auto began = std::chrono::steady_clock::now();
  for (int i = 0; i < kRanges; ++i) Work();
  const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - began;
  // Each one's background thread gets its work done before the next is timed.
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

int main(int argc, char**) {
  if (!gputrail_start("bench", nullptr)) return 1;
  if (argc > 1) std::thread(be_its_viewer).detach();
  for (int waited = 0; argc > 1 && !TracyIsConnected; usleep(10'000)) {
    if (++waited == 1000) _exit(2);
  }
  std::vector<double> range, zone, reads;
  for (int round = 0; round < kRounds; ++round) {
    range.push_back(ns_each<ours>());
    zone.push_back(ns_each<tracys>());
    reads.push_back(ns_each<two_reads>());
  }
  gputrail_stop();
  std::printf("%f %f %f %d\n", median(range), median(zone), median(reads), kRounds * kRanges);
  std::fflush(stdout);
  _exit(0);  // Tracy would wait for its viewer to say goodbye
}
