#include "recorder/drain/spool.h"

#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cinttypes>
#include <cstdio>

#include "otlp/encoder.h"
#include "otlp/text.h"
#include "recorder/ring/ring_file.h"
#include "recorder/session/settings.h"

namespace gputrail {
namespace {

constexpr std::string_view kCopyPrefix = "copy-";
constexpr std::string_view kNotes[] = {"holding",     "wanted", "watched",
                                       "watched.new", "paused", "stopped"};

bool ends_with(std::string_view text, std::string_view end) {
  return text.size() >= end.size() && text.substr(text.size() - end.size()) == end;
}

void remove_folder(const std::string& folder) {
  for (const std::string& name : list_folder(folder)) unlink((folder + '/' + name).c_str());
  rmdir(folder.c_str());
}

}  // namespace

void remove_if_half_made(const std::string& path) {
  if (ends_with(path, ".new") && age_seconds(path) > 3600) remove_folder(path);
}

void prepare_spool(const std::string& spool) {
  make_folders(spool);
  const std::string marker = spool + "/format";
  const std::string version = read_small_file(marker).value_or("");
  if (const auto found = otlp::number_from<uint64_t>(trim(version));
      found && *found != kSpoolFormat) {
    throw UnsupportedFormat(unsupported_format(spool, *found, kSpoolFormat, kSpoolFormat));
  }
  // Not truncated first: several processes may write these same bytes at once.
  if (version.empty())
    File(marker, O_WRONLY | O_CREAT).write(0, std::to_string(kSpoolFormat) + "\n");
}

SpoolContents measure_spool(const std::string& spool, const std::atomic<bool>& stopping) {
  SpoolContents found;
  for (const std::string& process : list_folder(spool)) {
    if (!SpoolFolder::is_process_id(process)) continue;
    const std::string folder = spool + '/' + process + '/';
    for (const std::string& name : list_folder(folder)) {
      if (stopping) return found;
      const bool is_copy = otlp::starts_with(name, kCopyPrefix);
      const bool is_published = ends_with(name, ".otlp");
      struct stat status;
      if (!(is_copy || is_published) || stat((folder + name).c_str(), &status) != 0) continue;
      const int64_t bytes = std::max<int64_t>(status.st_size, status.st_blocks * 512);
      (is_copy ? found.copy_bytes : found.bytes) += bytes;
      if (is_copy && is_published) found.copies.emplace(name, std::pair(folder, bytes));
    }
  }
  return found;
}

SpoolFolder::SpoolFolder(std::string spool, std::string process, std::string destination)
    : spool_(std::move(spool)),
      process_(std::move(process)),
      path_(spool_ + '/' + process_),
      destination_(std::move(destination)) {}

bool SpoolFolder::is_process_id(std::string_view name) {
  return name.size() == 32 && name.find_first_not_of("0123456789abcdef") == name.npos;
}

// The folder appears under its name with the lock already held, so nobody takes it for dead.
std::string SpoolFolder::create(const std::string& ring_folder) {
  ring_folder_ = ring_folder;
  prepare_spool(spool_);
  const std::string draft = path_ + ".new";
  const std::string ring_file = ring_folder.empty() ? rings_path() : ring_folder + ring_file_name();
  try {
    make_folders(draft);
    lock_ = try_lock(draft + "/lock", O_CREAT);
    write_file(draft + "/destination", destination_);
    if (!ring_folder.empty() && symlink(ring_file.c_str(), (draft + "/rings").c_str()) != 0) {
      throw_errno(draft);
    }
    rename_file(draft, path_);
  } catch (const std::system_error&) {
    remove_folder(draft);
    throw;
  }
  return ring_file;
}

void SpoolFolder::announce(std::string_view resource) {
  resource_ = resource;
  write_file(path_ + "/lock", resource);
}

bool SpoolFolder::take_over() {
  const std::string lock = path_ + "/lock";
  if (!exists(lock)) return false;
  lock_ = try_lock(lock, 0);
  return lock_.has_value() && exists(lock);  // its last holder may have just finished with it
}

std::string SpoolFolder::resource_at_start() const {
  return File(path_ + "/lock", O_RDONLY).read(0, otlp::kMaxResourceBytes);
}

std::string SpoolFolder::batch_path(int64_t sequence, const char* suffix) const {
  char number[24];
  std::snprintf(number, sizeof number, "/%012" PRId64, sequence);
  return path_ + number + suffix;
}

void SpoolFolder::stage(int64_t sequence, std::string_view message) {
  if (!resource_.empty() && !exists(path_)) {
    create(std::string(ring_folder_));
    announce(std::string(resource_));
  }
  try {
    write_file(batch_path(sequence, ".tmp"), message);
  } catch (const std::system_error&) {
    discard(sequence);
    throw;
  }
}

void SpoolFolder::publish(int64_t sequence) const {
  rename_file(batch_path(sequence, ".tmp"), batch_path(sequence, ".otlp"));
}

void SpoolFolder::discard(int64_t sequence) const { unlink(batch_path(sequence, ".tmp").c_str()); }

std::string SpoolFolder::copy_path(int64_t wall_ns) const {
  char number[32];
  std::snprintf(number, sizeof number, "%019" PRId64 ".otlp", wall_ns);
  return path_ + '/' + std::string(kCopyPrefix) + number;
}

void SpoolFolder::mark_as_holding(bool is_holding) try {
  if (is_holding == is_marked_) return;
  if (is_holding) {
    write_file(path_ + "/holding", "");
  } else {
    unlink((path_ + "/holding").c_str());
  }
  is_marked_ = is_holding;
} catch (const std::system_error&) {
}

void SpoolFolder::mark_as_answered() const { unlink((path_ + "/wanted").c_str()); }

// The lock goes before the rings: without it nobody looks for them, so they are never missed. It
// goes after the notes, as nobody else would delete those if this process were killed meanwhile.
void SpoolFolder::close() {
  char link[PATH_MAX];
  const ssize_t size = readlink(rings_path().c_str(), link, sizeof link);
  const std::string target(link, std::max<ssize_t>(size, 0));
  for (const std::string_view note : kNotes) unlink((path_ + '/').append(note).c_str());
  unlink((path_ + "/lock").c_str());
  if (ends_with(target, ring_file_name())) unlink(target.c_str());
  if (!ring_folder_.empty()) unlink((ring_folder_ + ring_file_name()).c_str());
  unlink(rings_path().c_str());
  bool has_batches = false;
  for (const std::string& name : list_folder(path_)) {
    if (ends_with(name, ".tmp") || otlp::is_among(kNotes, name)) {
      unlink((path_ + '/' + name).c_str());
    } else {
      has_batches |= name != "destination";
    }
  }
  if (!has_batches) remove_folder(path_);
  lock_.reset();
}

}  // namespace gputrail
