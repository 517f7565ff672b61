#include "recorder/budget/folds.h"

namespace gputrail {
namespace {

namespace key = otlp::key;
using otlp::Summary;

// Reads them as the decoder would. Returns false if one would change the span in some other way.
bool read_attributes(std::string_view attributes, Summary::Execution& execution, int64_t& device) {
  bool is_plain = true;
  otlp::for_each_field(attributes, otlp::span::kAttribute, [&](std::string_view encoded) {
    const auto [name, value] = otlp::read_attribute(encoded);
    const bool is_count = value.type == otlp::any_value::kInt && value.bits <= INT64_MAX;
    if (name == key::kBytes && is_count) execution.bytes = value.bits;
    if (name == key::kDevice && is_count) device = value.bits;
    if (name == key::kCacheMisses && is_count) execution.cache_misses = value.bits;
    if (name == key::kFlops) execution.flops = otlp::flops_of(value);
    is_plain &= name != key::kKind && name != key::kPath && name != key::kSelf &&
                name != key::kStep && name != key::kUnfinished;
  });
  return is_plain;
}

}  // namespace

inline Folds::Node* Folds::node_for(const otlp::Span& span, const Origin& origin,
                                    Summary::Execution& execution) {
  if (span.start_ns < 0 || span.duration_ns < 0 || span.duration_ns > INT64_MAX - span.start_ns) {
    return nullptr;
  }
  execution = {span.duration_ns, span.duration_ns};
  if (span.self_ns >= 0) execution.self_ns = span.self_ns;
  if (span.bytes >= 0) execution.bytes = span.bytes;
  if (span.step >= 0) execution.step = span.step;
  execution.failed = span.error.has_value();
  int64_t device = span.device >= 0 ? span.device : otlp::kAbsent;
  if (!span.attributes.empty() && !read_attributes(span.attributes, execution, device))
    return nullptr;
  if (is_transfer(span.kind)) execution.bytes = 0;

  const bool is_coded = origin.name == Origin::kNone;
  const uint32_t name = is_coded ? kCoded | texts_.code(span.name) : origin.name;
  const int32_t period = execution.step != Summary::kUnknown ? -1 : is_hourly_ ? 0 : origin.period;
  const int64_t window = is_hourly_ ? span.start_ns / kHourNs : span.start_ns / kWindowNs;
  Node* const node = find({name, origin.path, device, window, span.kind, is_hourly_, period});
  if (is_coded && node->name.empty()) bytes_ += (node->name = span.name).size();
  ++executions_;
  return node;
}

bool Folds::add_copied(const otlp::Span& span, const Origin& origin) {
  Summary::Execution execution;
  Node* const node = node_for(span, origin, execution);
  if (node != nullptr) fold(*node, execution, span.start_ns);
  return node != nullptr;
}

bool Folds::add(const otlp::Span& span, const Origin& origin) {
  Summary::Execution execution;
  Node* const found = node_for(span, origin, execution);
  if (found == nullptr) return false;
  Node& node = *found;
  const bool is_new = node.slowest_packed.empty();
  if (!is_new && execution.duration_ns <= node.slowest.duration_ns) {
    fold(node, execution, span.start_ns);
    Packed::write(history_.writer_for(span.start_ns + span.duration_ns), span, origin);
    return true;
  }
  if (!is_new) {
    fold(node, node.slowest, node.slowest_start_ns);
    history_.writer_for(node.slowest_start_ns + node.slowest.duration_ns).raw(node.slowest_packed);
  }
  packed_.truncate(0);
  Packed::write(packed_, span, origin);
  bytes_ += packed_.size() - node.slowest_packed.size();
  node.slowest = execution;
  node.slowest_start_ns = span.start_ns;
  node.slowest_packed = packed_.view();
  return true;
}

inline Folds::Node* Folds::find(Key key) {
  const bool by_path = key.kind == otlp::Kind::kRange && key.path != Origin::kNone;
  if (by_path && key.path >= range_of_path_.size()) range_of_path_.resize(key.path + 1);
  uint32_t& guess = by_path ? range_of_path_[key.path] : recent_[key(key) >> 52];
  if (guess >= nodes_.size() || !(nodes_[guess].key == key)) guess = find_or_add(key);
  // A loop comes back to the nodes in the order in which they were made.
  if (guess + 3 < nodes_.size()) {
    const char* const soon = reinterpret_cast<const char*>(&nodes_[guess + 3]);
    for (size_t at = 0; at < sizeof(Node); at += 64) __builtin_prefetch(soon + at, 1);
  }
  return &nodes_[guess];
}

[[gnu::noinline]] uint32_t Folds::find_or_add(Key key) {
  const auto [entry, is_new] = index_.try_emplace(key, nodes_.size());
  if (is_new) {
    nodes_.emplace_back().key = key;
    bytes_ += sizeof(Node);
  }
  return entry->second;
}

void Folds::fold(Node& node, const Summary::Execution& execution, int64_t start_ns) {
  bytes_ += node.summary.add(execution);
  node.start_ns = std::min(node.start_ns, start_ns);
  node.end_ns = std::max(node.end_ns, start_ns + execution.duration_ns);
  const std::pair step{node.key.window, execution.step};
  if (node.key.has_step() && std::exchange(noted_step_, step) != step) {
    note_step(step.first, step.second);
  }
}

void Folds::note_step(int64_t window, int64_t step) {
  otlp::StepRuns& runs = steps_[window];
  const auto run = std::partition_point(runs.begin(), runs.end(),
                                        [&](const auto& run) { return run.second < step - 1; });
  if (run == runs.end() || run->first - 1 > step) {
    runs.insert(run, {step, step});
    ++step_runs_;
    return;
  }
  *run = {std::min(run->first, step), std::max(run->second, step)};
  if (const auto next = run + 1; next != runs.end() && next->first - 1 <= run->second) {
    run->second = next->second;
    runs.erase(next);
    --step_runs_;
  }
}

// A window's steps go with the first of its summaries that has any.
void Folds::send_node(Node& node, Steps& steps, const Send& send) {
  if (!node.slowest_packed.empty()) {
    otlp::Reader in(node.slowest_packed);
    Origin origin;
    otlp::Span slowest = Packed::read(in, origin);
    send(slowest, origin, 1);
  }
  const int64_t count = node.summary.numbers[Summary::kCount];
  if (count == 0) return;

  otlp::Writer value, attribute;
  node.summary.write(
      value, node.key.has_step() ? std::exchange(steps[node.key.window], {}) : otlp::StepRuns(),
      node.key.is_hourly);
  otlp::put_key(attribute, otlp::span::kAttribute, key::kSummary, otlp::field_size(value.size()));
  attribute.bytes(otlp::any_value::kBytes, value.view());
  otlp::Span span;
  span.name = node.name;
  span.kind = node.key.kind;
  span.start_ns = node.start_ns;
  span.duration_ns = node.end_ns - node.start_ns;
  span.device = node.key.device;
  span.attributes = attribute.view();
  send(span, {0, 0, node.key.name & kCoded ? Origin::kNone : node.key.name, node.key.path}, count);
}

void Folds::release_one(const Send& send) {
  send_node(nodes_.back(), steps_, send);
  nodes_.pop_back();
  if (!nodes_.empty()) return;
  index_.clear();
  steps_.clear();
  noted_step_ = {-1, -1};
  texts_ = {};
  bytes_ = step_runs_ = executions_ = 0;
}

void Folds::visit_all(const Send& send) {
  Steps steps = steps_;
  for (Node& node : nodes_) send_node(node, steps, send);
}

}  // namespace gputrail
