#include "recorder/budget/copies.h"

#include <unistd.h>

#include <cstdio>

#include "recorder/ring/clock.h"

namespace gputrail {

void Copies::stage(std::string_view resource) {
  if (encoder_.size() == 0) return;
  const std::string_view message = encoder_.finish(resource);
  last_name_ns_ = std::max(last_name_ns_ + 1, wall_ns());
  const Batch batch{folder_.copy_path(last_name_ns_), disk_bytes(message.size())};
  try {
    write_file(batch.path + ".tmp", message);
    usage_.copy_bytes += batch.bytes;
    staged_.push_back(batch);
  } catch (const std::system_error&) {
    unlink((batch.path + ".tmp").c_str());
  }
  encoder_.clear();
  delete_oldest_past_limit();
}

void Copies::publish() {
  for (; !staged_.empty(); staged_.pop_front()) {
    const std::string& path = staged_.front().path;
    if (std::rename((path + ".tmp").c_str(), path.c_str()) != 0) continue;
    if (published_.size() == kMaxRemembered) published_.pop_front();
    published_.push_back(staged_.front());
  }
}

// The sweeper deletes the oldest of all processes. This is for when it comes too late.
void Copies::delete_oldest_past_limit() {
  while (usage_.copy_bytes > usage_.room_for_copies() * 3 / 2) {
    std::deque<Batch>& oldest = published_.empty() ? staged_ : published_;
    if (oldest.empty()) return;
    const std::string path = oldest.front().path + (&oldest == &staged_ ? ".tmp" : "");
    if (unlink(path.c_str()) == 0) usage_.copy_bytes -= oldest.front().bytes;
    oldest.pop_front();
  }
}

}  // namespace gputrail
