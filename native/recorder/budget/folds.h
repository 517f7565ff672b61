// Adds executions past the budget to a summary for each node, path, device and window.
//
// Each node's slowest execution is held aside, to be sent raw with the summary of the others.
// Summaries outlast batches, so a checkpoint holds them, as the spans that they would be now.
#pragma once

#include <functional>
#include <map>
#include <unordered_map>

#include "otlp/columns.h"
#include "otlp/summary.h"
#include "recorder/budget/history.h"

namespace gputrail {

class Folds {
 public:
  // Takes a span, and the number of events that it stands for.
  using Send = std::function<void(otlp::Span&, const Origin&, size_t events)>;

  // Returns false for a span that no summary can stand for. Text that `origin` has an id for may be
  // missing from the span.
  bool add(const otlp::Span& span, const Origin& origin);

  // Does the same for a span whose raw copy is sent, so that only its summary is kept here.
  bool add_copied(const otlp::Span& span, const Origin& origin);

  // Makes the windows of later executions an hour long.
  void set_hourly(bool is_hourly) { is_hourly_ = is_hourly; }

  bool empty() const { return nodes_.empty(); }
  bool full() const {
    return bytes_ >= kMaxBytes || step_runs_ >= kMaxStepRuns || executions_ >= kMaxExecutions;
  }

  // Sends one node's spans, and forgets it. Nothing may be added until all have gone.
  void release_one(const Send& send);
  void visit_all(const Send& send);

  History& history() { return history_; }

 private:
  static constexpr size_t kMaxBytes = 16 << 20;
  static constexpr size_t kMaxStepRuns = 512;
  static constexpr int64_t kWindowNs = 10'000'000'000;  // the rollups'
  static constexpr int64_t kHourNs = 360 * kWindowNs;
  static constexpr size_t kMaxExecutions = INT32_MAX;

  static constexpr uint32_t kCoded = 1u << 31;

  struct Key {
    uint32_t name, path;  // the name is a NameId, or kCoded and a code in `texts_`
    int64_t device, window;
    otlp::Kind kind;
    bool is_hourly;
    int32_t period;  // the budget's, for executions with no step; -1 for those with one

    bool has_step() const { return period < 0; }
    bool operator==(const Key& other) const {
      return name == other.name && path == other.path && device == other.device &&
             window == other.window && kind == other.kind && period == other.period &&
             is_hourly == other.is_hourly;
    }
    uint64_t operator()(const Key& key) const {
      return (uint64_t{key.path} << 32 | key.name) * 0x9e3779b97f4a7c15 +
             static_cast<uint64_t>(key.kind) + static_cast<uint64_t>(key.device) * 16;
    }
  };

  struct Node {
    Key key;
    otlp::Summary summary;
    int64_t start_ns = INT64_MAX, end_ns = 0;
    otlp::Summary::Execution slowest;
    int64_t slowest_start_ns = 0;
    std::string slowest_packed;  // empty if all were copied
    std::string name;            // if the key has a code for it
  };

  using Steps = std::map<int64_t, otlp::StepRuns>;  // by window

  [[gnu::always_inline]] inline Node* node_for(const otlp::Span& span, const Origin& origin,
                                               otlp::Summary::Execution& execution);
  [[gnu::always_inline]] inline Node* find(Key key);
  uint32_t find_or_add(Key key);
  void fold(Node& node, const otlp::Summary::Execution& execution, int64_t start_ns);
  void note_step(int64_t window, int64_t step);
  static void send_node(Node& node, Steps& steps, const Send& send);

  std::vector<Node> nodes_;
  std::unordered_map<Key, uint32_t, Key> index_;
  std::vector<uint32_t> recent_ = std::vector<uint32_t>(4096);  // guesses, by hash
  std::vector<uint32_t> range_of_path_;                         // guesses, by path
  otlp::Dictionary texts_;
  Steps steps_;
  std::pair<int64_t, int64_t> noted_step_{-1, -1};  // the last, with its window
  size_t bytes_ = 0, step_runs_ = 0, executions_ = 0;
  bool is_hourly_ = false;
  otlp::Writer packed_;
  History history_;
};

}  // namespace gputrail
