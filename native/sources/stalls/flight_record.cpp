#include "sources/stalls/flight_record.h"

#include <algorithm>
#include <charconv>

namespace gputrail::stalls {
namespace {

using traces::Json;

// A report is bounded by these. The oldest pending collectives say most, as the rest queue behind.
constexpr size_t kPendingPerGroup = 16, kFinishedPerGroup = 3, kMaxTensors = 8, kMaxDimensions = 16;
constexpr size_t kMaxGroupsBytes = 200'000, kMaxCollectivesBytes = 100'000, kMaxTextBytes = 200;
constexpr size_t kMaxListedRanks = 16'384;

std::string text_of(const Json* value) {
  if (value == nullptr || (value->type != Json::kString && value->type != Json::kNumber)) return "";
  std::string storage;
  return std::string(value->text(storage).substr(0, kMaxTextBytes));
}

std::optional<int64_t> number_of(const Json* value) {
  return value ? value->whole() : std::nullopt;
}

bool is_true(const Json* value) {
  return value != nullptr && value->type == Json::kBool && value->raw == "true";
}

std::vector<int64_t> numbers_in(std::string_view text) {
  std::vector<int64_t> numbers;
  for (const char *at = text.data(), *end = at + text.size(); at < end; ++at) {
    int64_t number = 0;
    if (*at >= '0' && *at <= '9') {
      at = std::from_chars(at, end, number).ptr - 1;
      numbers.push_back(number);
    }
  }
  return numbers;
}

// Writes the first items of an array, and nothing of any other value.
template <class WriteItem>
void write_first(JsonText& out, const Json* array, size_t at_most, WriteItem write_item) {
  out.raw("[");
  size_t count = 0;
  if (array != nullptr && array->type == Json::kArray) {
    for (const Json& item : *array) {
      if (count == at_most) break;
      if (count++ != 0) out.raw(",");
      write_item(item);
    }
  }
  out.raw("]");
}

void write_number(JsonText& out, std::optional<int64_t> number) {
  number ? out.number(*number) : out.raw("null");
}

std::string sizes_of(const Json* tensors) {
  JsonText out;
  write_first(out, tensors, kMaxTensors, [&](const Json& tensor) {
    write_first(out, &tensor, kMaxDimensions,
                [&](const Json& size) { write_number(out, size.whole()); });
  });
  return std::string(out.view());
}

std::string dtypes_of(const Json& entry) {
  const Json* types = entry.find("input_dtypes");
  if (types == nullptr || types->extent == 1) types = entry.find("output_dtypes");
  JsonText out;
  write_first(out, types, kMaxTensors, [&](const Json& type) { out.string(text_of(&type)); });
  return std::string(out.view());
}

void separate(JsonText& out) {
  if (out.view().back() != '[') out.raw(",");
}

}  // namespace

void FlightRecord::add_group(const ProcessGroup& group) {
  static_cast<ProcessGroup&>(groups_[group.name]) = group;
}

void FlightRecord::add_dump(std::string_view json) {
  traces::JsonParser parser;
  if (parser.parse(json) != traces::JsonParser::kRead || parser.value().type != Json::kObject) {
    throw traces::Refused("it is not a JSON object");
  }
  const Json* const configs = parser.value().find("pg_config");
  const Json* const entries = parser.value().find("entries");
  if (configs == nullptr && entries == nullptr) {
    throw traces::Refused("it has neither `entries` nor `pg_config`");
  }
  if (entries != nullptr && entries->type != Json::kArray) {
    throw traces::Refused("its `entries` are not a list");
  }
  // A Flight Recorder that is off has neither, and one that has seen no collective has its groups.
  is_recording_ |=
      (entries != nullptr && entries->extent > 1) || (configs != nullptr && configs->extent > 1);
  if (configs != nullptr) {
    for (const Json& config : *configs) add_config(config);
  }
  if (entries != nullptr) {
    for (const Json& entry : *entries) add_entry(entry);
  }
}

void FlightRecord::add_config(const Json& config) {
  const std::string name = text_of(config.find("name"));
  if (name.empty()) return;
  Group& group = groups_[name];
  group.name = name;
  if (group.description.empty()) group.description = text_of(config.find("desc"));
  const Json* const ranks = config.find("ranks");
  if (ranks == nullptr || !group.ranks.empty()) return;
  if (ranks->type == Json::kString) group.ranks = numbers_in(ranks->raw);
  for (const Json& rank : *ranks) {
    if (const auto number = rank.whole()) group.ranks.push_back(*number);
  }
}

// Each backend of a group counts its collectives by itself, so gloo's get a group of their own.
FlightRecord::Group& FlightRecord::group_for(const std::string& name, std::string_view backend) {
  Group& group = groups_[name];
  group.name = name;
  if (backend != "gloo" || !group.uses("nccl")) return group;
  Group& own = groups_[name + "/gloo"];
  if (own.name.empty()) add_group({name + "/gloo", group.description, group.ranks, "gloo"});
  return own;
}

void FlightRecord::add_entry(const Json& entry) {
  const Json* const names = entry.find("process_group");
  if (names == nullptr || names->type != Json::kArray || names->extent < 2) return;

  // Such as "nccl:all_reduce", or "gloo:recv 0<-1" with this rank and its peer in the group.
  Collective collective;
  const std::string title = text_of(entry.find("profiling_name"));
  const size_t colon = title.find(':'), name_at = colon == title.npos ? 0 : colon + 1;
  const size_t space = std::min(title.find(' ', name_at), title.size());
  if (name_at != 0) collective.backend = title.substr(0, colon);
  collective.operation = title.substr(name_at, space - name_at);
  collective.is_p2p = is_true(entry.find("is_p2p"));
  const std::vector<int64_t> ends = numbers_in(std::string_view(title).substr(space));
  if (collective.is_p2p && ends.size() == 2) collective.peer = ends[1];
  collective.sequence =
      number_of(entry.find(collective.is_p2p ? "p2p_seq_id" : "collective_seq_id"));
  collective.created_ns = number_of(entry.find("time_created_ns"));
  last_created_ns_ = std::max(last_created_ns_, collective.created_ns.value_or(0));
  collective.input_sizes = sizes_of(entry.find("input_sizes"));
  collective.output_sizes = sizes_of(entry.find("output_sizes"));
  collective.dtypes = dtypes_of(entry);
  // Gloo's stay "scheduled" and are only retired. NCCL's are "completed" a while before that.
  collective.is_pending =
      !is_true(entry.find("retired")) && text_of(entry.find("state")) != "completed";

  const Json& name = *names->begin();
  Group& group = group_for(text_of(&name), collective.backend);
  if (group.description.empty() && names->extent > name.extent + 1) {
    group.description = text_of(&name + name.extent);
  }
  // A name is used again after destroy_process_group(), and the new group counts from the start.
  if (const auto id = number_of(entry.find("pg_id")); id != group.local_id) {
    group.local_id = id;
    group.last_sequence.reset();
    group.collectives.clear();
  }
  // The members of a batch are never marked themselves. Its own entry comes after them.
  if (collective.operation.find("coalesced") != std::string::npos && !collective.is_pending) {
    for (auto earlier = group.collectives.rbegin();
         earlier != group.collectives.rend() && earlier->is_pending; ++earlier) {
      earlier->is_pending = false;
    }
  }
  if (!collective.is_p2p) group.last_sequence = collective.sequence;
  group.collectives.push_back(std::move(collective));
}

void FlightRecord::write(JsonText& out) const {
  write_groups(out);
  write_collectives(out);
}

// Groups with pending collectives come first, so that a limit leaves out the idle ones.
void FlightRecord::write_groups(JsonText& out) const {
  std::vector<const Group*> groups;
  for (const auto& [name, group] : groups_) groups.push_back(&group);
  std::stable_partition(groups.begin(), groups.end(), [](const Group* group) {
    return std::any_of(group->collectives.begin(), group->collectives.end(),
                       [](const Collective& collective) { return collective.is_pending; });
  });
  const size_t limit = out.key("groups").raw("[").view().size() + kMaxGroupsBytes;
  for (const Group* group : groups) {
    if (out.view().size() > limit) break;
    separate(out);
    out.raw("{\"name\":").string(group->name).key("description").string(group->description);
    out.key("ranks").raw("[");
    for (size_t i = 0; group->ranks.size() <= kMaxListedRanks && i < group->ranks.size(); ++i) {
      separate(out);
      out.number(group->ranks[i]);
    }
    write_number(out.raw("]").key("last_sequence"), group->last_sequence);
    out.raw("}");
  }
  out.raw("]");
}

void FlightRecord::write_collectives(JsonText& out) const {
  out.key("collectives");
  if (!is_recording_) {
    out.raw("null");
    return;
  }
  const size_t limit = out.raw("[").view().size() + kMaxCollectivesBytes;
  for (const bool is_pending : {true, false}) {
    for (const auto& [name, group] : groups_) {
      std::vector<const Collective*> chosen;
      for (const Collective& collective : group.collectives) {
        if (collective.is_pending == is_pending) chosen.push_back(&collective);
      }
      const size_t count =
          std::min(chosen.size(), is_pending ? kPendingPerGroup : kFinishedPerGroup);
      const size_t first = is_pending ? 0 : chosen.size() - count;
      for (size_t i = first; i < first + count && out.view().size() <= limit; ++i) {
        write_collective(out, group, *chosen[i]);
      }
    }
  }
  out.raw("]");
}

void FlightRecord::write_collective(JsonText& out, const Group& group,
                                    const Collective& collective) {
  std::optional<int64_t> peer;
  if (collective.peer && static_cast<size_t>(*collective.peer) < group.ranks.size()) {
    peer = group.ranks[*collective.peer];
  }
  separate(out);
  out.raw("{\"group\":").string(group.name).key("backend").string(collective.backend);
  write_number(out.key("sequence"), collective.sequence);
  out.key("operation").string(collective.operation);
  write_number(out.key("is_p2p").raw(collective.is_p2p ? "true" : "false").key("peer"), peer);
  out.key("input_sizes").raw(collective.input_sizes);
  out.key("output_sizes").raw(collective.output_sizes).key("dtypes").raw(collective.dtypes);
  write_number(out.key("created_ns"), collective.created_ns);
  out.key("is_pending").raw(collective.is_pending ? "true" : "false").raw("}");
}

}  // namespace gputrail::stalls
