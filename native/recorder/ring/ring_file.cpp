#include "recorder/ring/ring_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "otlp/wire.h"

namespace gputrail {
namespace {

constexpr uint32_t kInitialBlocks = 512;
constexpr size_t kReservedCheckpointBytes = 256 << 10;
constexpr size_t kMaxCheckpointBytes = 256 << 20;
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, of Linux 5.14

void fault_in(char* start, size_t bytes) {
  if (madvise(start, bytes, kPopulateWrite) != 0) std::memset(start, 0, bytes);
}

}  // namespace

std::string unsupported_format(const std::string& what, uint64_t found, uint64_t oldest,
                               uint64_t newest) {
  const std::string start = what + " has format " + std::to_string(found);
  if (found > newest) return start + ", from a newer gputrail; upgrade this one to read it";
  return start + ", which no release wrote; the oldest that gputrail reads is " +
         std::to_string(oldest);
}

bool tmpfs_has_room(int64_t ring_bytes) {
  struct statvfs status;
  if (statvfs(kTmpfs, &status) != 0) return false;
  return static_cast<double>(status.f_bavail) * status.f_frsize >= (512 << 20) + 2.0 * ring_bytes;
}

bool RingFile::has_room_to_wake() const {
  return path_.rfind(kTmpfs, 0) != 0 || tmpfs_has_room(layout_.max_blocks * kBlockBytes);
}

RingFile::RingFile(std::string path, const File& file, uint32_t max_blocks)
    : path_(std::move(path)),
      mapping_(file, Layout::block_offset(max_blocks, max_blocks), PROT_READ | PROT_WRITE),
      layout_(mapping_.data(), max_blocks) {}

RingFile RingFile::create(const std::string& path, std::string_view process, size_t max_bytes,
                          uint64_t first_serial) {
  uint32_t max_blocks = kMinBlocks;
  while (max_blocks < kMaxBlocks && 2 * max_blocks * kBlockBytes <= max_bytes) max_blocks *= 2;

  const File file(path, O_RDWR | O_CREAT | O_EXCL);
  file.reserve(0, kHeaderBytes);
  file.reserve(Layout::block_offset(max_blocks, max_blocks), kHeaderBytes);  // and so its size
  RingFile rings(path, file, max_blocks);

  Header& header = *rings.layout_.header;
  header.magic = kRingMagic;
  header.format = kRingFormat;
  header.max_blocks = max_blocks;
  process.copy(header.process, sizeof header.process);
  header.claimed = header.offered = first_serial;
  return rings;
}

uint32_t RingFile::initial_blocks() const { return std::min(kInitialBlocks, layout_.max_blocks); }

void RingFile::reserve_storage() const {
  const File file(path_, O_RDWR);
  file.reserve(0, Layout::block_offset(layout_.max_blocks, 0));
  reserve_blocks(file, initial_blocks());
}

// Where a write to the mapping would be SIGBUS, this call fails instead.
void RingFile::reserve_storage_without_io() const {
  const size_t bytes = Layout::block_offset(layout_.max_blocks, initial_blocks());
  if (madvise(mapping_.data(), bytes, kPopulateWrite) != 0) reserve_storage();
}

void RingFile::reserve_checkpoints() const try {
  File(path_, O_RDWR).reserve(layout_.mapped_bytes(), kReservedCheckpointBytes);
} catch (const std::system_error&) {
}

void RingFile::wake(bool has_storage) { offer_new_blocks(has_storage ? initial_blocks() : 0); }

RingFile RingFile::open(const std::string& path, std::string_view process) {
  const File file(path, O_RDWR);
  const std::string start = file.read(0, kHeaderBytes);
  otlp::Reader in(start);
  if (in.plain<uint64_t>() != kRingMagic) otlp::Reader::fail("it is not a ring file");
  const auto format = in.plain<uint32_t>();
  if (format == 0) otlp::Reader::fail("its process died while it wrote the header");
  if (format < kOldestRingFormat || format > kRingFormat) {
    throw UnsupportedFormat(unsupported_format(path, format, kOldestRingFormat, kRingFormat));
  }
  const auto max_blocks = in.plain<uint32_t>();
  if (in.raw(sizeof Header::process) != process || max_blocks < kMinBlocks ||
      max_blocks > kMaxBlocks || (max_blocks & (max_blocks - 1)) != 0 ||
      file.size() < Layout::block_offset(max_blocks, max_blocks)) {
    otlp::Reader::fail("its header is damaged");
  }
  RingFile rings(path, file, max_blocks);
  if (rings.layout_.header->ready_blocks > max_blocks) otlp::Reader::fail("its header is damaged");
  return rings;
}

void RingFile::grow(uint32_t blocks) try {
  blocks = std::min(blocks, layout_.max_blocks - layout_.header->ready_blocks);
  reserve_blocks(File(path_, O_RDWR), blocks);
  offer_new_blocks(blocks);
} catch (const std::system_error&) {
}

void RingFile::reserve_blocks(const File& file, uint32_t blocks) const {
  const uint32_t first = layout_.header->ready_blocks;
  file.reserve(Layout::block_offset(layout_.max_blocks, first), blocks * kBlockBytes);
  fault_in(reinterpret_cast<char*>(layout_.blocks + first), blocks * kBlockBytes);
}

// The reserve is stored last: until then the rings are dormant, and no other thread touches them.
void RingFile::offer_new_blocks(uint32_t blocks) {
  Header& header = *layout_.header;
  const uint32_t first = header.ready_blocks, end = first + blocks;
  header.ready_blocks = end;
  for (uint32_t index = first; index < end; ++index) offer(index);
  header.reserve = std::max(end / 16, 16u);
}

void RingFile::offer(uint32_t index) {
  layout_.blocks[index].used.store(0, std::memory_order_relaxed);
  layout_.blocks[index].thread_ended.store(0, std::memory_order_relaxed);
  const uint64_t serial = layout_.header->offered.load(std::memory_order_relaxed);
  layout_.queued(serial).store(index, std::memory_order_relaxed);
  layout_.header->offered.store(serial + 1, std::memory_order_release);
}

// The new checkpoint goes before the standing one if it fits there, and after it otherwise.
void RingFile::commit_checkpoint(std::string_view state) {
  const uint64_t standing = layout_.header->checkpoint;
  const uint64_t offset =
      state.size() <= standing >> 32 ? 0 : (standing >> 32) + (standing & UINT32_MAX);
  try {
    File(path_, O_WRONLY).write(layout_.mapped_bytes() + offset, state);
  } catch (const std::system_error& error) {
    // Nobody can recover from a file that was deleted, so recording goes on without checkpoints.
    if (error.code() != std::errc::no_such_file_or_directory) throw;
  }
  layout_.header->checkpoint = offset << 32 | state.size();
}

std::string RingFile::read_checkpoint() const {
  const uint64_t standing = layout_.header->checkpoint;
  const size_t offset = layout_.mapped_bytes() + (standing >> 32), size = standing & UINT32_MAX;
  const File file(path_, O_RDONLY);
  if (size > kMaxCheckpointBytes || offset + size > file.size()) {
    otlp::Reader::fail("its header is damaged");
  }
  return file.read(offset, size);
}

}  // namespace gputrail
