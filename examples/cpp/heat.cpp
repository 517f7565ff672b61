// Heat spreads along a rod. Run it as `gputrail run -- ./heat`, and then `gputrail top`.
#include <gputrail.h>

#include <cstdint>
#include <cstdio>
#include <vector>

void diffuse(const std::vector<double>& before, std::vector<double>& after) {
  GPUTRAIL_RANGE("diffuse");
  for (size_t i = 1; i + 1 < before.size(); ++i) {
    after[i] = (before[i - 1] + 2 * before[i] + before[i + 1]) / 4;
  }
}

int main() {
  gputrail_start("heat", "v1");  // optional under `gputrail run`
  GPUTRAIL_RANGE("simulate");

  std::vector<double> rod(10000), next(10000);
  rod[0] = next[0] = 100;
  const auto address = reinterpret_cast<std::uintptr_t>(rod.data());
  gputrail_register_allocation(address, rod.size() * sizeof(double), "rod", -1);
  for (int step = 0; step < 500; ++step) {
    gputrail_step();
    diffuse(rod, next);
    rod.swap(next);
  }
  gputrail_unregister_allocation(address);
  std::printf("%.1f degrees at the tenth cell\n", rod[10]);
}
