// Creates, grows and reopens the ring file that layout.h describes.
#pragma once

#include <stdexcept>
#include <string>

#include "recorder/files.h"
#include "recorder/layout.h"

namespace gputrail {

struct NewerFormat : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class RingFile {
 public:
  // It is dormant: only its header has storage. Serials start at `first_serial`, so that a token
  // from an earlier run names nothing in this one.
  static RingFile create(const std::string& path, std::string_view process, size_t max_bytes,
                         uint64_t first_serial);

  // The file of a dead process. Throws otlp::Malformed if it is damaged, or NewerFormat.
  static RingFile open(const std::string& path, std::string_view process);

  const Layout& layout() const { return layout_; }

  bool is_dormant() const { return layout_.header->reserve.load(std::memory_order_acquire) == 0; }

  // Any one thread may call these, once and in this order. The first throws if there is no room.
  void reserve_storage() const;
  void wake(bool has_storage);

  // Reserves, faults in and offers up to this many more blocks. None if the disk has no room.
  void grow(uint32_t blocks);

  // Hands a block, which no checkpoint needs any more, back to the recording threads.
  void offer(uint32_t index);

  // Replaces the checkpoint in one atomic step. Throws if it cannot, and the old one stands.
  void commit_checkpoint(std::string_view state);
  std::string read_checkpoint() const;

  void retire() { mapping_.retire(); }

 private:
  RingFile(std::string path, const File& file, uint32_t max_blocks);
  void reserve_blocks(const File& file, uint32_t blocks) const;
  void offer_new_blocks(uint32_t blocks);

  std::string path_;
  Mapping mapping_;
  Layout layout_;
};

}  // namespace gputrail
