// Adds executions up by resource, node, path, device and window, over many batches of spans.
#pragma once

#include <deque>
#include <map>

#include "otlp/arrow_columns.h"
#include "otlp/summary.h"

namespace gputrail {

class Rollup {
 public:
  // A text has the same code in every batch. Rows with no duration are passed over.
  struct Spans {
    size_t size = 0;
    arrow::Codes resource, kind, name, short_name, path, failed;
    arrow::Fixed<int64_t> start_ns, duration_ns, self_ns, device, step, bytes, cache_misses;
    arrow::Fixed<double> flops;

    template <class Visit>
    void for_each(Visit visit) {
      visit("resource", resource);
      visit("kind", kind);
      visit("name", name);
      visit("short_name", short_name);
      visit("path", path);
      visit("failed", failed);
      visit("start_ns", start_ns);
      visit("duration_ns", duration_ns);
      visit("self_ns", self_ns);
      visit("device", device);
      visit("step", step);
      visit("bytes", bytes);
      visit("cache_misses", cache_misses);
      visit("flops", flops);
    }
  };

  explicit Rollup(int64_t window_ns) : window_ns_(window_ns) {}

  void add(const Spans& spans);
  size_t memory_bytes() const { return memory_bytes_; }

  // A row's `batch` is its resource, and its `start_ns` its window. The first row of a resource and
  // window has the steps of all of them.
  otlp::SummaryRows rows();

 private:
  // Executions with a step and those without are kept apart.
  struct Key {
    int64_t window_ns, device;
    int32_t resource, name, path;
    int16_t kind, has_step;
  };

  struct Node {
    Key key;
    otlp::StepRuns* steps;  // of its resource and window
    int32_t short_name;
    bool keeps_steps, has_self = false;
    Node* next = nullptr;  // the node that followed it last time, as a guess
    otlp::Summary summary{};
  };

  Node*& slot_of(const Key& key);
  [[gnu::noinline]] Node& add_node(const Key& key, int32_t short_name);
  void add_step(otlp::StepRuns& runs, int64_t step);

  int64_t window_ns_;
  size_t memory_bytes_ = 0;
  std::deque<Node> nodes_;
  std::vector<Node*> slots_ = std::vector<Node*>(1024);  // open addressing
  std::map<std::pair<int32_t, int64_t>, otlp::StepRuns> steps_;
};

}  // namespace gputrail
