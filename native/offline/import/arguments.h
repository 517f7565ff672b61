// Turns a trace event's arguments into span attributes.
#pragma once

#include "json/json_value.h"
#include "otlp/attributes.h"

namespace gputrail::traces {

class Arguments {
 public:
  void clear() { out_.truncate(0); }
  std::string_view encoded() const { return out_.view(); }

  // These add the arguments that have a column. A GPU event's device and stream default to its pid
  // and tid.
  void add_gpus(const Json& args, const Json& pid, const Json& tid);
  void add_memory(const Json& args, int64_t bytes);
  void add_flops(std::optional<double> flops);

  void add_category(const Json& category);

  // Adds the rest, except the ids by which PyTorch's profiler joins its own events. Returns how
  // many found no room.
  int add_others(const Json& args, bool from_pytorch);

 private:
  void add_count(std::string_view key, const Json* value);
  void add_sizes(std::string_view key, const Json* sizes);
  void add_member(uint32_t tag, std::string_view key, const Json& value);
  void add_value(const Json& value);

  otlp::Writer out_;
};

}  // namespace gputrail::traces
