// Runs a fuzz target on each of the files named, without libFuzzer, and prints how many they were.
#include <fcntl.h>

#include "checks.h"
#include "recorder/system/files.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

int main(int argc, char** argv) {
  for (int i = 1; i < argc; ++i) {
    std::fprintf(stderr, "%s\n", argv[i]);
    const gputrail::File file(argv[i], O_RDONLY);
    const std::string content = file.read(0, file.size());
    const std::vector<uint8_t> exact(content.begin(), content.end());  // no slack to hide in
    LLVMFuzzerTestOneInput(exact.data(), exact.size());
  }
  std::printf("%d\n", argc - 1);
}
