#include "recorder/session/settings.h"

#include <pwd.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <locale>
#include <sstream>

#include "otlp/text.h"
#include "recorder/system/warning.h"

namespace gputrail {
namespace {

std::string lower(std::string_view text) {
  std::string lowered(text);
  for (char& c : lowered) c = c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c;
  return lowered;
}

// Returns the home of `user`, or of this process's user if that is empty; "" if it is not known.
std::string home_of(const std::string& user) {
  if (const char* home = std::getenv("HOME"); home != nullptr && user.empty()) return home;
  passwd entry, *found = nullptr;
  char text[4096];
  if (user.empty()) {
    getpwuid_r(getuid(), &entry, text, sizeof text, &found);
  } else {
    getpwnam_r(user.c_str(), &entry, text, sizeof text, &found);
  }
  return found != nullptr ? found->pw_dir : "";
}

std::string absolute(std::string path) {
  if (path[0] == '~') {
    const size_t slash = std::min(path.find('/'), path.size());
    const std::string home = home_of(path.substr(1, slash - 1));
    if (!home.empty()) path.replace(0, slash, home);
  }
  path = std::filesystem::absolute(path).lexically_normal();
  if (path.size() > 1 && path.back() == '/') path.pop_back();
  return path;
}

// An address that may have a login in it is not written down; the commands refuse it too.
std::string destination(bool spool_is_given) {
  const std::string kafka = variable("GPUTRAIL_KAFKA"), topic = variable("GPUTRAIL_KAFKA_TOPIC");
  if (!kafka.empty() && !spool_is_given && kafka.find_first_of("@/?=") == kafka.npos) {
    return "kafka " + (topic.empty() ? "otlp_spans" : topic) + ' ' + kafka;
  }
  const std::string kind = spool_is_given ? "default " : "store ";
  const std::string store = variable("GPUTRAIL_STORE");
  if (!store.empty() && store.find("://") == store.npos) return kind + absolute(store);
  if (lower(store).rfind("s3://", 0) == 0 && store.find_first_of("@?") == store.npos) {
    return kind + store;
  }
  const std::string data = variable("XDG_DATA_HOME");
  return "default " + absolute((data[0] == '/' ? data : "~/.local/share") + "/gputrail/store");
}

}  // namespace

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string variable(const char* name) {
  const char* const value = std::getenv(name);
  return std::string(trim(value != nullptr ? value : ""));
}

bool is_switched_on(const char* name) {
  constexpr std::string_view kYes[] = {"1", "true", "yes", "on", "t", "y"};
  return otlp::is_among(kYes, lower(variable(name)));
}

bool is_disabled(std::string_view source) {
  bool listed = false;
  for_each_item(lower(variable("GPUTRAIL_DISABLE")), [&](auto item) { listed |= item == source; });
  return listed;
}

std::optional<double> parse_number(std::string_view text) {
  std::istringstream in{std::string(trim(text))};
  in.imbue(std::locale::classic());
  double number = 0;
  if (!(in >> number) || !in.eof()) return std::nullopt;
  return number;
}

std::optional<int64_t> parse_bytes(std::string_view size) {
  std::string text = lower(trim(size));
  for (const char suffix : {'b', 'i'}) {
    if (!text.empty() && text.back() == suffix) text.pop_back();
  }
  const size_t unit = text.empty() ? text.npos : std::string_view("kmgt").find(text.back());
  if (unit != text.npos) text.pop_back();

  const double count = parse_number(text).value_or(0) * (int64_t{1} << 10 * (unit + 1));
  if (!(count >= 1 && count < int64_t{1} << 60)) return std::nullopt;
  return static_cast<int64_t>(count);
}

std::string host_name() {
  utsname host;
  return uname(&host) == 0 ? host.nodename : "";
}

std::string default_spool() {
  const std::string state = variable("XDG_STATE_HOME");
  std::string host = host_name();  // as hosts may share a home folder
  std::replace(host.begin(), host.end(), '/', '_');
  return absolute((state[0] == '/' ? state : "~/.local/state") + "/gputrail/spool-" + host);
}

Settings Settings::from_environment(std::string_view spool) {
  Settings settings;
  settings.spool = spool.empty() ? variable("GPUTRAIL_SPOOL") : spool;
  settings.spool = settings.spool.empty() ? default_spool() : absolute(settings.spool);
  settings.destination = gputrail::destination(!spool.empty());
  if (const std::string folder = variable("GPUTRAIL_RING_DIR"); !folder.empty()) {
    settings.ring_folder = folder == "spool" ? "" : absolute(folder);
  }

  std::string problems;
  const auto read_size = [&](const char* name, int64_t& bytes) {
    const std::string text = variable(name);
    if (const auto parsed = parse_bytes(text)) {
      bytes = *parsed;
    } else if (!text.empty()) {
      problems += std::string(name) + " is ignored: '" + text +
                  "' is not a size; write it like 1048576, 512MB or 2GB. ";
    }
  };
  read_size("GPUTRAIL_RING_BYTES", settings.ring_bytes);
  read_size("GPUTRAIL_SPOOL_BYTES", settings.spool_bytes);

  const auto read_number = [&](const char* name, auto& setting, double most, const char* example) {
    std::string text = variable(name);
    text.erase(std::remove(text.begin(), text.end(), '_'), text.end());
    const double number = parse_number(text).value_or(-1);
    using Number = std::decay_t<decltype(setting)>;
    if (number >= 0 && number <= most && static_cast<Number>(number) == number) {
      setting = static_cast<Number>(number);
    } else if (!text.empty()) {
      problems +=
          std::string(name) + " is ignored: write it like " + example + ", or 0 for no limit. ";
    }
  };
  read_number("GPUTRAIL_EVENT_BUDGET", settings.event_budget, 1e9, "100000");
  read_number("GPUTRAIL_TRIGGER_SECONDS", settings.trigger_seconds, 1e6, "30");
  read_number("GPUTRAIL_STALL_SECONDS", settings.stall_seconds, 1e6, "5");
  if (is_disabled("stalls")) settings.stall_seconds = 0;
  try {
    settings.slow_rules = SlowRule::parse(variable("GPUTRAIL_TRIGGER"));
  } catch (const std::invalid_argument& error) {
    problems += std::string("GPUTRAIL_TRIGGER is ignored: ") + error.what() + ". ";
  }

  constexpr const char* kCacheMissesVariable = "GPUTRAIL_CACHE_MISSES";
  settings.cache_misses = is_switched_on(kCacheMissesVariable);
  for (const char* name : {kCacheMissesVariable, kGraphKernelsVariable, kForceKernelsVariable}) {
    constexpr std::string_view kNo[] = {"", "0", "false", "no", "off", "f", "n"};
    if (is_switched_on(name) || otlp::is_among(kNo, lower(variable(name)))) continue;
    problems += std::string(name) + " is ignored: write 1 or 0. ";
  }

  for_each_item(lower(variable("GPUTRAIL_DISABLE")), [&](std::string_view item) {
    if (otlp::is_among(kOptionalSources, item)) return;
    problems += "GPUTRAIL_DISABLE names '" + std::string(item) + "', which is none of";
    for (const auto source : kOptionalSources) problems.append(" ").append(source).append(",");
    problems.replace(problems.size() - 1, 1, ". ");
  });
  if (!problems.empty()) warn_once(Warning::kSettings, trim(problems));
  return settings;
}

}  // namespace gputrail
