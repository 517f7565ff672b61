#include "recorder/capture/requests.h"

#include <fcntl.h>
#include <unistd.h>

#include <cmath>

#include "otlp/json.h"
#include "recorder/session/settings.h"

namespace gputrail {
namespace {

constexpr int64_t kPollEveryNs = 200'000'000;
constexpr int64_t kMaxOverrunNs = 60'000'000'000;
constexpr size_t kMaxRequestBytes = 64 << 10;
constexpr size_t kMaxRequestsPerPoll = 16;
constexpr std::string_view kSuffix = ".request";

void read_options(std::string_view message, TraceOpts& options) {
  for (otlp::Reader in(message); in.more();) {
    const uint32_t tag = in.tag(), profiler = (tag >> 3) - 2;
    if (tag == otlp::fixed64_tag(1)) {
      options.duration_s = in.plain<double>();
    } else if (profiler < TraceOpts::kProfilers && tag == otlp::varint_tag(profiler + 2)) {
      options.uses[profiler] = in.varint() != 0;
    } else {
      in.skip(tag);
    }
  }
}

std::string json_of(const TraceOpts& options) {
  otlp::Json json;
  otlp::Value duration{otlp::any_value::kDouble, 0, {}};
  std::memcpy(&duration.bits, &options.duration_s, sizeof duration.bits);
  json.add_attribute({"duration", duration});
  for (size_t i = 0; i < TraceOpts::kProfilers; ++i) {
    const std::string name = "use_" + std::string(TraceOpts::kNames[i]) + "_profiler";
    json.add_attribute({name, {otlp::any_value::kBool, options.uses[i], {}}});
  }
  return std::string(json.object());
}

template <class Visit>
void for_each_label(std::string_view resource, Visit&& visit) {
  otlp::for_each_field(resource, otlp::resource::kAttribute,
                       [&](std::string_view label) { visit(otlp::read_attribute(label)); });
}

}  // namespace

struct Requests::Request {
  // Throws if the file cannot be read, or is no request.
  explicit Request(const std::string& path) : path(path) {
    const std::string message = File(path, O_RDONLY | O_NONBLOCK).read(0, kMaxRequestBytes);
    for (otlp::Reader in(message); in.more();) {
      switch (const uint32_t tag = in.tag()) {
        case otlp::varint_tag(1):
          format = in.varint();
          break;
        case otlp::fixed64_tag(2):
          capture = in.plain<uint64_t>();
          break;
        case otlp::bytes_tag(3):
          read_options(in.bytes(), options);
          break;
        case otlp::bytes_tag(4):
          labels[otlp::key::kService] = in.bytes();
          break;
        case otlp::varint_tag(5):
          ranks.insert(in.varint());
          break;
        case otlp::bytes_tag(5):
          for (otlp::Reader packed(in.bytes()); packed.more();) ranks.insert(packed.varint());
          break;
        case otlp::fixed64_tag(6):
          expires_ns = in.plain<int64_t>();
          break;
        case otlp::bytes_tag(7):
          labels[otlp::key::kVersion] = in.bytes();
          break;
        case otlp::bytes_tag(8):
          labels[otlp::key::kHost] = in.bytes();
          break;
        default:
          in.skip(tag);
      }
    }
  }

  bool is_for(std::string_view resource) const {
    std::map<std::string_view, std::string_view> own;
    bool has_rank = ranks.empty();
    for_each_label(resource, [&](const otlp::Attribute& label) {
      const auto& [key, value] = label;
      own[key] = value.content;
      if (key != otlp::key::kRank) return;
      const std::optional<double> rank = value.type == otlp::any_value::kInt
                                             ? std::optional<double>(value.bits)
                                             : parse_number(value.content);
      has_rank |= rank && *rank >= 0 && *rank < 1e18 && ranks.count(*rank) != 0;
    });
    if (own.count(otlp::key::kLauncher) != 0) return false;  // it is no part of the job
    return has_rank && std::all_of(labels.begin(), labels.end(), [&](const auto& wanted) {
             return own[wanted.first] == wanted.second;
           });
  }

  std::string path;
  uint64_t format = 0, capture = 0;
  int64_t expires_ns = 0;
  TraceOpts options;
  std::map<std::string_view, std::string> labels;
  std::set<uint64_t> ranks;
};

Requests::Requests(std::string spool, std::string process, Drain& drain, Launch launch)
    : spool_(std::move(spool)),
      process_(std::move(process)),
      drain_(drain),
      launch_(std::move(launch)) {}

void Requests::poll() {
  const int64_t now_ns = monotonic_ns();
  const bool is_over = job_ && job_->is_done && (job_->was_cut_short || now_ns >= job_->until_ns);
  if (is_over || (job_ && now_ns - job_->until_ns >= kMaxOverrunNs)) finish();
  if (now_ns - polled_at_ns_ < kPollEveryNs) return;
  polled_at_ns_ = now_ns;
  if (job_ && !withdrawn_ && now_ns < job_->until_ns && !exists(job_path_)) {
    withdrawn_ = true;
    job_->cut_short(0);
  }
  read_new_requests();
}

void Requests::read_new_requests() {
  const std::string folder = spool_ + "/requests/";
  std::set<std::string> seen;
  size_t opened = 0;
  for (const std::string& name : list_folder(folder)) {
    if (name.size() != 16 + kSuffix.size() || name.compare(16, name.npos, kSuffix) != 0) continue;
    if (seen_.count(name) == 0) {
      if (++opened > kMaxRequestsPerPoll) continue;
      try {
        const Request request(folder + name);
        if (request.capture != 0 && request.expires_ns > wall_ns()) {
          // Its labels may yet come to match, as those of a program that is starting do.
          if (!request.is_for(drain_.resource())) {
            --opened;
            continue;
          }
          take(request);
        }
      } catch (const std::runtime_error&) {
        // It has been withdrawn, or was never a request.
      }
    }
    seen.insert(name);
  }
  seen_ = std::move(seen);
}

void Requests::take(const Request& request) {
  if (!drain_.may_wake()) return;  // an idle worker must not take the last of the shared memory
  drain_.wake();
  const std::string options = json_of(request.options);
  const auto reply = [&](std::string_view status, const std::string& detail) {
    answer({request.capture, wall_ns(), "request", status, detail, options});
  };
  if (request.format != kRequestFormat) {
    return reply("refused",
                 unsupported_format("the request", request.format, kRequestFormat, kRequestFormat));
  }
  if (const double s = request.options.duration_s; !(s > 0 && s <= kMaxCaptureSeconds)) {
    return reply("refused", "a capture lasts over 0 and at most 600 seconds");
  }
  drain_.pump();  // what came before is not in it
  Captures& captures = drain_.assembler().captures();
  if (const uint64_t open = job_ ? job_->id : captures.untimed().program_capture) {
    return reply("busy", (job_ ? "it is in the capture " : "the program has opened the capture ") +
                             otlp::hex(open));
  }
  const int64_t until_ns = monotonic_ns() + std::llround(request.options.duration_s * 1e9);
  const auto job = std::make_shared<CaptureJob>(request.capture, request.options, until_ns);
  if (!launch_(job)) return;
  job_ = job;
  job_path_ = request.path;
  withdrawn_ = false;
  captures.begin_timed({job->id, until_ns, job->options.uses[TraceOpts::kKernel]});
  reply("running", "");
}

void Requests::finish() {
  if (!job_) return;
  const std::shared_ptr<CaptureJob> job = std::move(job_);
  const bool is_done = job->is_done;
  drain_.pump();
  drain_.assembler().captures().end_timed();
  const int64_t overrun_ns = monotonic_ns() - job->until_ns;
  const bool stopped = job->was_cut_short || overrun_ns < 0;
  if (!is_done) {
    job->cannot_collect_any(
        {TraceOpts::kExtended, TraceOpts::kSample},
        "it did not finish: a thread held the GIL, or native code called exit()");
  }
  otlp::Json reasons;
  for (const auto& [profiler, why] : job->not_collected()) {
    reasons.add_string(TraceOpts::kNames[profiler], why);
  }
  answer({job->id, wall_ns() - std::max<int64_t>(overrun_ns, 0), "request",
          stopped ? "stopped" : "complete",
          withdrawn_ ? "the request was withdrawn"
          : stopped  ? "the process stopped recording before the time was up"
                     : "",
          "", reasons.object()},
         /*is_awaited=*/!withdrawn_);
}

void Requests::answer(CaptureNote note, bool is_awaited) {
  drain_.assembler().note_capture(note);
  if (!drain_.seal() && note.detail.empty()) {
    note.detail = "its spool is full or cannot be written, so events were lost";
  }
  if (!is_awaited) return;
  otlp::Json resource, json;
  for_each_label(drain_.resource(), [&](const auto& label) { resource.add_attribute(label); });
  json.add_number("format", kRequestFormat);
  json.add_string("capture", otlp::hex(note.capture));
  json.add_string("process", process_);
  json.add_string("status", note.status);
  json.add_string("detail", note.detail);
  json.add_number("time_ns", note.time_ns);
  json.add_object("resource", resource);
  std::string text(json.object());
  text.insert(
      text.size() - 1,
      ",\"not_collected\":" + std::string(note.not_collected.empty() ? "{}" : note.not_collected));

  const std::string path = spool_ + "/answers/" + otlp::hex(note.capture) + '.' + process_;
  try {
    make_folders(spool_ + "/answers");
    write_file(path + ".tmp", otlp::repair_utf8(text));
    rename_file(path + ".tmp", path + ".json");
  } catch (const std::system_error&) {
    unlink((path + ".tmp").c_str());  // whoever asked reports the silence
  }
}

}  // namespace gputrail
