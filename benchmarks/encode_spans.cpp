// What the recorder's encoder takes for a span.
//
//   encode_spans SPANS FOLDER
//
// SPANS has a line of tab-separated fields for each span. For each line of its input, this encodes
// them all, and prints the nanoseconds of CPU time for each. At the end the messages go in FOLDER.
#include <ctime>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>

#include "otlp/encoder.h"

namespace {

using namespace gputrail::otlp;

struct Event {
  Span span;
  std::string name, path, grid, block;
  int64_t stream;
  Thread* thread;
};

std::map<std::string, Thread> threads;

Event read_event(const std::string& line) {
  std::istringstream fields(line);
  const auto text = [&] {
    std::string field;
    return std::getline(fields, field, '\t'), field;
  };
  const auto number = [&](int64_t otherwise = kAbsent) -> int64_t {
    const std::string field = text();
    return field.empty() ? otherwise : std::stoll(field);
  };
  Event event;
  Span& span = event.span;
  span.kind = Kind(std::find(std::begin(kKindNames), std::end(kKindNames), text()) - kKindNames);
  event.name = text(), event.path = text(), event.grid = text(), event.block = text();
  const std::string thread = text();
  *(event.thread = &threads[thread]) = {number(), thread};
  span.trace_id_high = number(), span.trace_id_low = number();
  span.span_id = number(), span.parent_span_id = number(0);
  span.start_ns = number(), span.duration_ns = number(), span.self_ns = number();
  span.step = number(), span.device = number(), span.correlation_id = number();
  event.stream = number();
  return event;
}

template <class Send>
void encode(Encoder& encoder, const std::vector<Event>& events, Send send) {
  Writer own;
  for (const Event& event : events) {
    Span span = event.span;
    span.name = event.name, span.path = event.path;
    own.truncate(0);
    if (event.stream != kAbsent) put_int(own, span::kAttribute, key::kStream, event.stream);
    if (!event.grid.empty()) {
      put_string(own, span::kAttribute, key::kGrid, event.grid);
      put_string(own, span::kAttribute, key::kBlock, event.block);
    }
    span.attributes = own.view();
    encoder.add(*event.thread, span);
    if (!encoder.full() && &event != &events.back()) continue;
    const Heartbeat heartbeat;
    send(encoder.finish("", &heartbeat));
    encoder.clear();
  }
}

}  // namespace

int main(int, char** arguments) {
  std::vector<Event> events;
  std::ifstream file(arguments[1]);
  for (std::string line; std::getline(file, line);) events.push_back(read_event(line));

  Encoder encoder;
  for (std::string line; std::getline(std::cin, line);) {
    const std::clock_t began = std::clock();
    encode(encoder, events, [](std::string_view) {});
    std::cout << 1e9 * (std::clock() - began) / CLOCKS_PER_SEC / events.size() << std::endl;
  }
  int number = 0;
  encode(encoder, events, [&](std::string_view message) {
    std::ofstream(arguments[2] + ("/" + std::to_string(++number)) + ".otlp") << message;
  });
}
