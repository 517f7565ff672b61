// Turns dumps of PyTorch's Flight Recorder into the `groups` and `collectives` of a stall's report,
// which docs/stalls.md describes. A running process and the importer both use it.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "json/json_text.h"
#include "json/json_value.h"

namespace gputrail::stalls {

struct ProcessGroup {
  std::string name, description;
  std::vector<int64_t> ranks;  // in the whole job; empty if they are not known
  std::string backends;        // as PyTorch gives them, such as "gloo" or "cpu:gloo,cuda:nccl"

  bool uses(std::string_view backend) const { return backends.find(backend) != backends.npos; }
};

class FlightRecord {
 public:
  // Adds a group that is known from elsewhere, as not every release's dump has gloo's.
  void add_group(const ProcessGroup& group);

  // Takes a JSON dump, or a pickled one that was written out as JSON. Throws traces::Refused.
  void add_dump(std::string_view json);

  int64_t last_created_ns() const { return last_created_ns_; }  // 0 if there is no collective

  // Writes the two members, each after a comma. `collectives` is null if nothing was recorded.
  void write(JsonText& out) const;

 private:
  struct Collective {
    std::string backend, operation, input_sizes, output_sizes, dtypes;  // the last three as JSON
    std::optional<int64_t> sequence, peer, created_ns;                  // the peer is the group's
    bool is_p2p = false, is_pending = false;
  };
  struct Group : ProcessGroup {
    std::optional<int64_t> local_id, last_sequence;
    std::vector<Collective> collectives;  // the oldest first
  };

  void add_config(const traces::Json& config);
  void add_entry(const traces::Json& entry);
  Group& group_for(const std::string& name, std::string_view backend);
  void write_groups(JsonText& out) const;
  void write_collectives(JsonText& out) const;
  static void write_collective(JsonText& out, const Group& group, const Collective& collective);

  std::map<std::string, Group> groups_;
  bool is_recording_ = false;
  int64_t last_created_ns_ = 0;
};

}  // namespace gputrail::stalls
