// The fuzz target for the OTLP decoder. An input is one message.
#include "checks.h"

using namespace gputrail;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view message(reinterpret_cast<const char*>(data), size);
  otlp::Decoder decoder;
  const bool rejected = decoder.decode(message).has_value();
  const size_t rows = decoder.rows(), summaries = decoder.summaries().rows.size();
  REQUIRE(!rejected || rows + summaries + decoder.batches().size() == 0);

  // A worker's decoder takes many messages, and none may change how the next one reads.
  REQUIRE(decoder.decode(message).has_value() == rejected);
  REQUIRE(decoder.rows() == 2 * rows && decoder.summaries().rows.size() == 2 * summaries);
  fuzz::check_decoded(decoder);
  return 0;
}
