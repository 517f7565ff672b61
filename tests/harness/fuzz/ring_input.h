// An input of the recovery target is the used parts of a ring file, with kDivider between them:
//
//   the header, the names, the checkpoint, and then each block
//
// So no mutation is wasted on the megabytes of zeros, and one that adds bytes to a part moves no
// other. Nothing is repaired, except that a checkpoint's size of 0 stands for its real size.
#pragma once

#include <algorithm>
#include <string_view>

namespace gputrail::fuzz {

// seeds.py has these two as well.
constexpr std::string_view kDivider = "\n--part--\n";
constexpr char kProcess[] = "0123456789abcdef0123456789abcdef";

inline std::string_view next_part(std::string_view& input, size_t max_bytes = SIZE_MAX) {
  const std::string_view part = input.substr(0, input.find(kDivider));
  input.remove_prefix(std::min(input.size(), part.size() + kDivider.size()));
  return part.substr(0, max_bytes);
}

}  // namespace gputrail::fuzz
