// Creates, grows and reopens the ring file that layout.h describes.
#pragma once

#include <stdexcept>
#include <string>

#include "recorder/ring/layout.h"
#include "recorder/system/files.h"

namespace gputrail {

struct UnsupportedFormat : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Says that `what` has a format outside those from `oldest` to `newest`, and what to do about it.
std::string unsupported_format(const std::string& what, uint64_t found, uint64_t oldest,
                               uint64_t newest);

// A small tmpfs, such as a container's 64 MB, is left to the program's data loaders.
constexpr const char* kTmpfs = "/dev/shm";
bool tmpfs_has_room(int64_t ring_bytes);

class RingFile {
 public:
  // The new file is dormant: only its header has storage. Serials start at `first_serial`, so that
  // a token from an earlier session names nothing in this one.
  static RingFile create(const std::string& path, std::string_view process, size_t max_bytes,
                         uint64_t first_serial);

  // Opens the file of a dead process. Throws otlp::Malformed if it is damaged, or
  // UnsupportedFormat.
  static RingFile open(const std::string& path, std::string_view process);

  const Layout& layout() const { return layout_; }

  bool is_dormant() const { return layout_.header->reserve.load(std::memory_order_acquire) == 0; }

  bool has_storage() const { return layout_.header->ready_blocks != 0; }

  bool has_room_to_wake() const;

  // Only one thread at a time may call these, and in this order. Reserving throws if there is no
  // room, and all may then be called again.
  void reserve_storage() const;
  void reserve_storage_without_io() const;  // from Linux 5.14 on, it only touches memory
  void wake(bool has_storage);

  // Reserves, faults in and offers up to this many more blocks. None if the disk has no room.
  void grow(uint32_t blocks);

  // Hands a block, which no checkpoint needs any more, back to the recording threads.
  void offer(uint32_t index);

  // Reserves space, so that checkpoints of the usual size can be written on a full disk.
  void reserve_checkpoints() const;

  // Replaces the checkpoint in one atomic step. Throws if it cannot, and the old one stands.
  void commit_checkpoint(std::string_view state);
  std::string read_checkpoint() const;

  void retire() { mapping_.retire(); }

 private:
  RingFile(std::string path, const File& file, uint32_t max_blocks);
  uint32_t initial_blocks() const;
  void reserve_blocks(const File& file, uint32_t blocks) const;
  void offer_new_blocks(uint32_t blocks);

  std::string path_;
  Mapping mapping_;
  Layout layout_;
};

}  // namespace gputrail
