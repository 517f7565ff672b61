// What must hold for whatever the decoder returns. A failed check aborts, which is a finding.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "otlp/decoder.h"

#define REQUIRE(condition) \
  ((condition) ? void() : (std::fprintf(stderr, "failed: %s\n", #condition), std::abort()))

namespace gputrail::fuzz {

// Reads all of the result, as the pipeline would.
void check_decoded(otlp::Decoder& decoder);

}  // namespace gputrail::fuzz
