// Adds mutations that know a ring file to libFuzzer's own, most of which shift its records.
#include <cstdint>
#include <cstring>
#include <random>
#include <vector>

#include "ring_input.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::minstd_rand chance(seed);
  const std::string_view whole(reinterpret_cast<const char*>(data), size);
  std::vector<std::string_view> parts;
  for (std::string_view rest = whole; !rest.empty();) {
    parts.push_back(gputrail::fuzz::next_part(rest));
  }
  if (parts.size() < 3 || chance() % 3 == 0) return LLVMFuzzerMutate(data, size, max_size);

  const size_t index = 2 + chance() % (parts.size() - 2);
  const size_t words = parts[index].size() / 8;
  if (words < 2) return LLVMFuzzerMutate(data, size, max_size);
  uint8_t* const part = data + (parts[index].data() - whole.data());
  const bool is_aligned = index != 2;  // a checkpoint's numbers lie among varints and text
  uint8_t* const at = part + (is_aligned ? chance() % words * 8 : chance() % (words * 8 - 7));

  constexpr uint64_t kEdges[] = {0, UINT32_MAX, INT64_MAX, uint64_t{1} << 63, UINT64_MAX};
  uint64_t word;
  std::memcpy(&word, at, sizeof word);
  switch (chance() % 4) {
    case 0:  // a record's type
      word = (word & ~uint64_t{31}) | chance() % 32;
      break;
    case 1:
      word = kEdges[chance() % std::size(kEdges)] + chance() % 3 - 1;
      break;
    case 2:  // such as another's token
      std::memcpy(&word, part + chance() % words * 8, sizeof word);
      break;
    default:
      word ^= uint64_t{1} << chance() % 64;
  }
  std::memcpy(at, &word, sizeof word);
  return size;
}
