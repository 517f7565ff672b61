// Drives the recorder from many threads at once, with no GIL between them.
//
//   ring_stress SPOOL count    one run in rings small enough to overflow; prints the events offered
//   ring_stress SPOOL restart  stops and starts the recorder under the threads' feet
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "recorder/ring/name_table.h"
#include "recorder/session/recorder.h"

namespace {

using namespace gputrail;

std::atomic<uint64_t> offered{0};
std::atomic<Token> handed_over{0};

void start_run(const char* spool) {
  if (!start({spool, "ring_stress", {}}, 60)) std::exit(1);
}

void work(int seed, int rounds) {
  Ring& ring = Ring::current();
  ring.set_name("thread " + std::to_string(seed));
  const std::string text(seed * 37 % 3000, 'x');
  for (int i = 0; i < rounds; ++i) {
    const NameId name = NameTable::instance().intern("name " + std::to_string((seed + i) % 300));
    const Token outer = ring.begin(name);
    ring.end(ring.begin(name));

    Payload payload{MemoryDetail{0, static_cast<uint64_t>(i % 64), i}};
    ring.append(i % 2 == 0 ? RecordType::kAlloc : RecordType::kFree, name, &payload);
    payload.text = text;
    ring.append(i % 16 == 0 ? RecordType::kMessage : RecordType::kMarker, name, &payload);

    // Each thread ends the range that another began.
    ring.end(handed_over.exchange(ring.append(RecordType::kBeginDetached, name)));
    ring.end(outer);
    if (i % 500 == 0) step();
    offered.fetch_add(5, std::memory_order_relaxed);
  }
}

template <class Meanwhile>
void with_busy_threads(int rounds, Meanwhile meanwhile) {
  std::atomic<int> running{4};
  std::vector<std::thread> threads;
  for (int seed = 0; seed < 3; ++seed)
    threads.emplace_back([&, seed] {
      work(seed, rounds);
      --running;
    });
  threads.emplace_back([&] {
    for (int seed = 3; seed < 300; ++seed) std::thread(work, seed, 3).join();
    --running;
  });
  while (running > 0) meanwhile();
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  setenv("GPUTRAIL_RING_BYTES", "1MB", 1);
  setenv("GPUTRAIL_RING_DIR", "spool", 1);
  start_run(argv[1]);
  const bool restarting = std::string(argv[2]) == "restart";
  int restarts = 0;
  do {
    with_busy_threads(40'000, [&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      flush(60);
      if (restarting) {
        stop(60);
        start_run(argv[1]);
        ++restarts;
      }
    });
  } while (restarting && restarts < 4);
  stop(60);
  std::printf("%llu\n", static_cast<unsigned long long>(offered.load()));
}
