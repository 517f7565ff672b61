// The recorder's only voice: one line on stderr for each kind of trouble, however often it recurs.
#pragma once

#include <string_view>

namespace gputrail {

enum class Trouble {
  kSpool,
  kSpoolFull,
  kRingFull,
  kTooManyOpen,
  kNames,
  kShipper,
  kArgument,
  kSlow
};

void warn_once(Trouble trouble, std::string_view message);

}  // namespace gputrail
