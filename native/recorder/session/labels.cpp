#include "recorder/session/labels.h"

#include <unistd.h>

#include "otlp/encoder.h"
#include "otlp/text.h"
#include "recorder/session/rendezvous.h"
#include "recorder/session/settings.h"
#include "recorder/system/warning.h"

namespace gputrail {
namespace {

namespace any = otlp::any_value;
namespace key = otlp::key;

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (size_t at = 0; at < text.size(); ++at) {
    const bool may_be_escape = text[at] == '%' && at + 2 < text.size();
    const auto byte = otlp::number_from<uint8_t>(may_be_escape ? text.substr(at + 1, 2) : "", 16);
    decoded += byte ? static_cast<char>(*byte) : text[at];
    if (byte) at += 2;
  }
  return decoded;
}

std::string text_value(std::string_view text) {
  otlp::Writer value;
  value.bytes(any::kString, otlp::clip(otlp::repair_utf8(text), otlp::kMaxValueBytes));
  return std::string(value.view());
}

// `gputrail run` and Python's start() name a launch for all their descendants. Any other recording
// begins one, which its forks share.
std::string launch_of(std::string_view process) {
  if (const std::string named = variable("GPUTRAIL_LAUNCH"); !named.empty()) return named;
  static std::string& launch = *new std::string;  // never destroyed: threads outlive main()
  static pid_t first_pid = getpid();
  if (first_pid == getpid()) launch = process;
  return launch;
}

void describe(const Sources& sources, Labels& labels) {
  otlp::Writer active, off, value;
  for (const auto& [name, why_off] : sources) {
    if (why_off) {
      otlp::put_key(off, any::kElement, name, text_value(*why_off).size());
      off.raw(text_value(*why_off));
    } else {
      active.bytes(any::kElement, text_value(name));
    }
  }
  value.bytes(any::kArray, active.view());
  labels.set(key::kSources, value.view());
  value.truncate(0);
  value.bytes(any::kMap, off.view());
  labels.set(key::kSourcesOff, value.view());
}

}  // namespace

void Labels::set(std::string_view key, std::string_view value) {
  for (auto& entry : entries_) {
    if (entry.first != key) continue;
    entry.second = value;
    return;
  }
  entries_.emplace_back(key, value);
}

void Labels::set_text(std::string_view key, std::string_view text) {
  set(otlp::repair_utf8(key), text_value(text));
}

void Labels::set_number(std::string_view key, int64_t number) {
  otlp::Writer value;
  value.head(any::kInt, number);
  set(key, value.view());
}

bool Labels::update(const Labels& newer) {
  const auto before = entries_;
  for (const auto& [key, value] : newer.entries_) set(key, value);
  return entries_ != before;
}

std::string Labels::encode() const {
  otlp::Writer out;
  for (const auto& [key, value] : entries_) {
    if (value.empty()) continue;
    const size_t before = out.size();
    otlp::put_key(out, otlp::resource::kAttribute, key, value.size());
    out.raw(value);
    if (out.size() <= otlp::kMaxResourceBytes) continue;
    out.truncate(before);
    warn_once(Warning::kArgument, "a process has 32 KB for labels; the rest are left out.");
  }
  return std::string(out.view());
}

Labels default_labels(std::string_view process, std::string_view program) {
  Labels labels;
  const std::string job = variable("GPUTRAIL_RUN");
  labels.set_text(key::kService, job.empty() ? program : job);
  labels.set(key::kVersion, "");
  labels.set_text(key::kInstance, process);
  labels.set_text(key::kHost, host_name());
  labels.set_number(key::kPid, getpid());
  labels.set(key::kRank, "");
  if (const auto rank = launcher_rank()) labels.set_number(key::kRank, *rank);
  labels.set_text(key::kLaunch, launch_of(process));
  if (const std::string meeting_point = rendezvous(); !meeting_point.empty()) {
    labels.set_text(key::kRendezvous, meeting_point);
  }

  for_each_item(variable("OTEL_RESOURCE_ATTRIBUTES"), [&](std::string_view entry) {
    const size_t equals = entry.find('=');
    if (equals == entry.npos) return;
    labels.set_text(percent_decoded(trim(entry.substr(0, equals))),
                    percent_decoded(trim(entry.substr(equals + 1))));
  });
  const auto take = [&](std::string_view key, const char* name) {
    if (const std::string value = variable(name); !value.empty()) labels.set_text(key, value);
  };
  take(key::kService, "OTEL_SERVICE_NAME");
  take(key::kService, "GPUTRAIL_SERVICE");
  take(key::kVersion, "GPUTRAIL_VERSION");
  take(key::kRun, "GPUTRAIL_RUN_ID");
  return labels;
}

std::string encode_resource(std::string_view process, const Sources& sources,
                            const Labels& labels) {
  Labels identity;
  identity.set_number(key::kFormat, otlp::kMessageFormat);
  identity.set_text(key::kProcess, process);
  describe(sources, identity);
  // The identity is first so that the size limit never cuts it, and last so that it wins.
  Labels all = identity;
  all.update(labels);
  all.update(identity);
  return all.encode();
}

}  // namespace gputrail
