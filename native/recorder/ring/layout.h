// The ring file: all that must outlive a crash of the recorded process.
//
//   Header       one page: identity, the block queue's two ends, where the checkpoint lies
//   names        kNameBytes of [u16 size][UTF-8]; a name's id is its offset here
//   queue        u32 block indices, offered by the drain thread and claimed by recording threads
//   blocks       kBlockBytes each; only the first `ready_blocks` have storage behind them
//   checkpoints  the drain's state when it last sealed a batch; written to, not mapped
//
// A thread's ring is a chain of blocks with one `stream` id, in the order of their serials. A
// record is one Slot, and a Detail with its text and attributes in the slots after it if it has
// more to say. A block goes back to the queue only after a checkpoint covers all its records.
//
// Numbers are in the host's byte order. A change to this file, or to what a checkpoint holds,
// needs a new kRingFormat.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace gputrail {

constexpr uint64_t kRingMagic = 0x6c69617274757067;  // "gputrail"
constexpr uint32_t kRingFormat = 4;  // earlier ones lack the last records and parts of a checkpoint

constexpr size_t kHeaderBytes = 4096;
constexpr size_t kNameBytes = 2 << 20;
constexpr size_t kBlockBytes = 8192;
constexpr uint32_t kSlotsPerBlock = 510;
constexpr uint32_t kMinBlocks = 128;
constexpr uint32_t kMaxBlocks = 1 << 17;

constexpr size_t kMaxNameBytes = 1024;
constexpr size_t kMaxTextBytes = 4000;
constexpr size_t kMaxAttributeBytes = 2048;

using NameId = uint32_t;

// Names one execution of a range: the block serial and slot of its begin record. 0 is "none".
using Token = uint64_t;
constexpr Token kNoParent = UINT64_MAX;  // as a parent: not the top of the thread's stack either
constexpr Token token_at(uint64_t serial, uint32_t slot) { return serial << 9 | slot; }

// While cache misses are counted, a begin's or an end's Detail::number is the count plus one.
enum class RecordType : uint8_t {
  kBegin,          // value: name. Goes on its thread's stack. address: whether its path yields
  kBeginDetached,  // value: name. Goes under Detail::parent and on no stack, as a task's ranges do
  kEnd,            // value: token
  kEndFailed,      // value: token; text: the exception's type
  kSet,            // value: token; attributes to add
  kSuspend,        // value: token. A generator yields
  kResume,         // value: token. It goes on, under Detail::parent
  kMarker,         // value: name
  kMessage,        // text
  kAlloc,          // value: name; address, device; number: bytes
  kFree,           // address
  kStep,           // number: this thread's step from here on
  kThreadName,     // text
  kCapture,        // address: the capture's id, or 0 to end it
  kTrigger,        // address: the capture's id; number: the step at which it was asked for
  kLaunch,         // value: the correlation id of a kernel's launch, as it begins
  kGraphLaunch,    // the same, for a graph
  kTransfer,       // the same, for a copy, a memset, an allocation or a free
  kCall,           // value: name; address: correlation id; number: ticks at its start; text: error
  kStreamRange,    // value: token; address: the id under which its stream time will come
  kGpuWork,        // value: kind; parent: one of those ids; address: start; number: duration; text
  kSample,         // text: name; device; attributes
  kSpanPart,       // value: whether it is the last; address: offset; text; attributes: the scope
  kCurrentSpan,    // the application's, from here on. address, number: trace id; parent: span id
  kTimed,          // value: kind; address: monotonic start; number: duration; text: TimedIds, name
};

// A span that is reported when it is over brings its own ids, as its children may come first.
struct TimedIds {
  uint64_t span = 0;
  uint64_t parent = 0;  // 0: the range around it
  uint64_t root = 0;    // the outermost of its family, which names their trace outside any range
};

struct Slot {
  uint64_t ticks;
  uint64_t word;  // from the lowest bit: type (5), slots that follow (9), value (50)

  static constexpr uint64_t pack(RecordType type, uint64_t value, uint32_t extra_slots = 0) {
    return value << 14 | extra_slots << 5 | static_cast<uint64_t>(type);
  }
  RecordType type() const { return static_cast<RecordType>(word & 31); }
  uint32_t extra_slots() const { return word >> 5 & 511; }
  uint64_t value() const { return word >> 14; }
};

constexpr int32_t kNoDevice = -1;

struct Detail {
  Token parent = 0;  // if 0 or ended, the top of the thread's stack
  uint64_t address = 0;
  int64_t number = 0;
  int32_t device = kNoDevice;
  uint16_t text_size = 0;
  uint16_t attributes_size = 0;  // encoded as OTLP Span fields
};

struct Block {
  std::atomic<uint32_t> used;  // slots; the release store that publishes a record
  std::atomic<uint32_t> thread_ended;
  uint64_t serial;
  uint64_t ring_id;
  int64_t thread_id;
  Slot slots[kSlotsPerBlock];
};

struct Header {
  uint64_t magic;
  uint32_t format;
  uint32_t max_blocks;  // a power of two
  char process[32];
  std::atomic<uint64_t> checkpoint;  // offset << 32 | size; storing it commits a batch
  std::atomic<uint32_t> ready_blocks;

  alignas(64) std::atomic<uint64_t> claimed;  // the serial of the next block to be claimed
  std::atomic<uint64_t> offered;              // one past the serial of the last block offered
  std::atomic<uint32_t> reserve;              // blocks kept for records that must not be dropped;
                                              // 0 until the rings have storage

  alignas(64) std::atomic<uint64_t> dropped;  // events that found no room
  std::atomic<uint32_t> dropped_memory;       // whether an allocation or a free was among them
  std::atomic<uint64_t> lost_by_sources[16];  // losses.h
};

static_assert(sizeof(Slot) == 16 && sizeof(Detail) == 32 && sizeof(Block) == kBlockBytes);
static_assert(sizeof(Header) <= kHeaderBytes && kSlotsPerBlock < 512);
static_assert(std::atomic<uint64_t>::is_always_lock_free);

// Where the parts of one mapped ring file are.
struct Layout {
  static constexpr size_t queue_bytes(uint32_t max_blocks) {
    return (max_blocks * sizeof(uint32_t) + kHeaderBytes - 1) / kHeaderBytes * kHeaderBytes;
  }
  static constexpr size_t block_offset(uint32_t max_blocks, uint32_t index) {
    return kHeaderBytes + kNameBytes + queue_bytes(max_blocks) + index * kBlockBytes;
  }

  Layout() = default;
  Layout(char* base, uint32_t max_blocks)
      : header(reinterpret_cast<Header*>(base)),
        names(base + kHeaderBytes),
        queue(reinterpret_cast<std::atomic<uint32_t>*>(names + kNameBytes)),
        blocks(reinterpret_cast<Block*>(base + block_offset(max_blocks, 0))),
        max_blocks(max_blocks) {}

  std::atomic<uint32_t>& queued(uint64_t serial) const { return queue[serial & (max_blocks - 1)]; }
  size_t mapped_bytes() const { return block_offset(max_blocks, max_blocks); }

  Header* header = nullptr;
  char* names = nullptr;
  std::atomic<uint32_t>* queue = nullptr;
  Block* blocks = nullptr;
  uint32_t max_blocks = 0;
};

}  // namespace gputrail
