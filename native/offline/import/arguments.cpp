#include "offline/import/arguments.h"

#include "offline/import/trace.h"
#include "otlp/text.h"

namespace gputrail::traces {
namespace {

namespace any = otlp::any_value;
namespace key = otlp::key;

constexpr uint32_t kTag = otlp::span::kAttribute;

// Each of these has a column, or is a number that means nothing outside the file.
constexpr std::string_view kTakenFromPytorch[] = {"External id",
                                                  "Ev Idx",
                                                  "Record function id",
                                                  "correlation",
                                                  "cbid",
                                                  "cid",
                                                  "device",
                                                  "stream",
                                                  "context",
                                                  "queued",
                                                  "grid",
                                                  "block",
                                                  "bytes",
                                                  "graph id",
                                                  "graph node id",
                                                  "flops",
                                                  "Python id",
                                                  "Python parent id",
                                                  "Python module id",
                                                  "external id",
                                                  "external ts",
                                                  "Device",
                                                  "Trace name",
                                                  "Trace iteration"};

std::string valid_text(std::string_view text, size_t max_bytes) {
  return otlp::repair_utf8(otlp::clip(text, max_bytes));
}

}  // namespace

void Arguments::add_count(std::string_view key, const Json* value) {
  const int64_t count = value != nullptr ? value->whole().value_or(-1) : -1;
  if (count >= 0) otlp::put_int(out_, kTag, key, count);
}

void Arguments::add_sizes(std::string_view key, const Json* sizes) {
  if (sizes == nullptr || sizes->type != Json::kArray || sizes->extent != 4) return;
  std::string text;
  for (const Json& size : *sizes) text += std::to_string(size.whole().value_or(0)) + ',';
  otlp::put_string(out_, kTag, key, std::string_view(text).substr(0, text.size() - 1));
}

void Arguments::add_gpus(const Json& args, const Json& pid, const Json& tid) {
  const auto either = [&](std::string_view key, const Json& row) {
    const Json* const given = args.find(key);
    return given != nullptr ? given : &row;
  };
  add_count(key::kDevice, either("device", pid));
  add_count(key::kStream, either("stream", tid));
  add_count(key::kBytes, args.find("bytes"));
  add_sizes(key::kGrid, args.find("grid"));
  add_sizes(key::kBlock, args.find("block"));
  if (const Json* node = args.find("graph node id"); node != nullptr && node->whole() > 0) {
    add_count(key::kGraph, args.find("graph id"));
    add_count(key::kGraphNode, node);
  }
}

void Arguments::add_memory(const Json& args, int64_t bytes) {
  otlp::put_int(out_, kTag, key::kBytes, bytes);
  const Json* const type = args.find("Device Type");
  if (type != nullptr && type->whole() != 0) add_count(key::kDevice, args.find("Device Id"));
  add_count(key::kAddress, args.find("Addr"));
  add_count(key::kInUse, args.find("Total Allocated"));
  add_count("reserved_bytes", args.find("Total Reserved"));
}

void Arguments::add_flops(std::optional<double> flops) {
  if (flops) otlp::put_double(out_, kTag, key::kFlops, *flops);
}

void Arguments::add_category(const Json& category) {
  std::string storage;
  const std::string_view text = category.text(storage);
  if (!text.empty()) otlp::put_string(out_, kTag, "trace.category", valid_text(text, 256));
}

int Arguments::add_others(const Json& args, bool from_pytorch) {
  int left_out = 0;
  for (const Json& member : args) {
    if (from_pytorch && otlp::is_among(kTakenFromPytorch, member.key)) continue;
    const size_t before = out_.size();
    const bool reserved = otlp::starts_with(member.key, key::kPrefix) ||
                          (member.key.find('\\') != member.key.npos &&
                           otlp::starts_with(unescape(member.key), key::kPrefix));
    if (!reserved) add_member(kTag, member.key, member);
    if (!reserved && out_.size() <= Trace::kMaxAttributeBytes) continue;
    out_.truncate(before);
    ++left_out;
  }
  return left_out;
}

void Arguments::add_member(uint32_t tag, std::string_view key, const Json& value) {
  const bool plain = key.size() <= 256 && key.find('\\') == key.npos && otlp::is_utf8(key);
  otlp::put_key_value<2>(out_, tag, plain ? key : valid_text(unescape(key), 256),
                         [&] { add_value(value); });
}

void Arguments::add_value(const Json& value) {
  if (out_.size() > Trace::kMaxAttributeBytes) return;  // it will be left out
  std::string storage;
  const bool is_number = value.type == Json::kNumber;
  const bool is_integer = is_number && value.raw.find_first_not_of("-0123456789") == value.raw.npos;
  if (value.type == Json::kBool) {
    out_.head(any::kBool, value.raw == "true");
  } else if (const auto whole = otlp::number_from<int64_t>(is_integer ? value.raw : "")) {
    out_.head(any::kInt, *whole);
  } else if (const auto real =
                 otlp::number_from<double>(is_number && !is_integer ? value.raw : "")) {
    out_.real(any::kDouble, *real);
  } else if (is_number || value.type == Json::kString) {  // a wide id stays exact
    out_.bytes(any::kString, valid_text(value.text(storage), Trace::kMaxAttributeBytes / 2));
  } else if (value.type != Json::kNull) {
    const size_t list = out_.open<2>(value.type == Json::kArray ? any::kArray : any::kMap);
    for (const Json& element : value) {
      if (out_.size() > Trace::kMaxAttributeBytes) break;
      if (value.type == Json::kObject) {
        add_member(any::kElement, element.key, element);
      } else {
        const size_t one = out_.open<2>(any::kElement);
        add_value(element);
        out_.close<2>(one);
      }
    }
    out_.close<2>(list);
  }
}

}  // namespace gputrail::traces
