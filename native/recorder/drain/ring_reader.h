// Reads the rings of all threads as one sequence of records, in order of time.
//
// An event that caused another on a different thread (an allocation and its free, a begin and its
// end) was published before the other read the clock. So reading only up to a cut-off taken
// beforehand never gives the effect without its cause.
#pragma once

#include <algorithm>
#include <deque>
#include <unordered_map>
#include <vector>

#include "otlp/wire.h"
#include "recorder/ring/ring.h"
#include "recorder/ring/ring_file.h"

namespace gputrail {

struct Record {
  Slot slot;
  Token token;
  uint64_t ring_id;
  int64_t thread_id;
  Payload payload;            // its views last until the next record is read
  const Slot* end = nullptr;  // for a plain begin that its plain end follows at once: that end
};

class RingReader {
 public:
  static constexpr uint64_t kEverything = UINT64_MAX;

  explicit RingReader(RingFile& file)
      : file_(file), layout_(file.layout()), seen_(layout_.header->claimed) {}

  // Finds the blocks that were claimed since the last call.
  void find_new_blocks();

  // Calls visit(record) for each record up to `cutoff` ticks. The visitor may save() and release().
  template <class Visit>
  void read(uint64_t cutoff, Visit&& visit);

  // Returns the ids of the rings whose threads have ended and whose records are all read.
  std::vector<uint64_t> take_ended();

  // Counts the blocks that are read and wait for a checkpoint. release() offers them again.
  size_t finished_blocks() const { return finished_.size(); }
  void release();

  // Saves how far each block is read. restore() goes on from there in a dead process's blocks.
  void save(otlp::Writer& out) const;
  void restore(otlp::Reader& in);

 private:
  struct Cursor {
    uint32_t index, consumed, available;
  };
  struct ThreadRing {
    std::deque<Cursor> blocks;
  };
  struct NextRecord {
    uint64_t ticks;
    ThreadRing* ring;
    bool operator<(const NextRecord& other) const {
      return ticks > other.ticks;
    }  // earliest on top
  };

  const Slot* peek(ThreadRing& ring) {
    if (ring.blocks.empty()) return nullptr;
    const Cursor& at = ring.blocks.front();
    if (at.consumed < at.available) return layout_.blocks[at.index].slots + at.consumed;
    return refill(ring);
  }

  // Records were written on another core, and take long to come from there.
  const Slot* prefetch_address(const ThreadRing& ring) const {
    const Cursor& at = ring.blocks.front();
    const uint32_t slot = at.consumed + 64;
    if (slot < kSlotsPerBlock) return layout_.blocks[at.index].slots + slot;
    if (ring.blocks.size() == 1) return nullptr;
    return layout_.blocks[ring.blocks[1].index].slots + (slot - kSlotsPerBlock);
  }

  void take(ThreadRing& ring, uint64_t until_ticks, Record& record) {
    Cursor& at = ring.blocks.front();
    const Block& block = layout_.blocks[at.index];
    __builtin_prefetch(prefetch_address(ring));
    record.slot = block.slots[at.consumed];
    record.token = token_at(block.serial, at.consumed);
    record.ring_id = block.ring_id;
    record.thread_id = block.thread_id;
    record.payload = {};
    const uint32_t extra = std::min(record.slot.extra_slots(), at.available - at.consumed - 1);
    if (extra != 0) read_payload(block.slots + at.consumed + 1, extra, record.payload);
    at.consumed += 1 + extra;

    const Slot* const next = block.slots + at.consumed;
    const bool is_leaf = record.slot.type() == RecordType::kBegin && extra == 0 &&
                         at.consumed < at.available && next->ticks <= until_ticks &&
                         next->word == Slot::pack(RecordType::kEnd, record.token);
    record.end = is_leaf ? next : nullptr;
    at.consumed += is_leaf;
  }

  void enqueue(ThreadRing& ring, const Slot* next) {
    if (next == nullptr) return;
    heap_.push_back({next->ticks, &ring});
    std::push_heap(heap_.begin(), heap_.end());
  }

  const Slot* refill(ThreadRing& ring);
  static void read_payload(const Slot* slots, uint32_t count, Payload& payload);

  RingFile& file_;
  const Layout layout_;
  uint64_t seen_;
  std::vector<uint32_t> claimed_;  // blocks with no record yet, whose ring is not known
  std::unordered_map<uint64_t, ThreadRing> rings_;
  std::vector<uint32_t> finished_;
  std::vector<uint64_t> ended_;
  std::vector<NextRecord> heap_;
};

template <class Visit>
void RingReader::read(uint64_t cutoff, Visit&& visit) {
  for (auto& entry : rings_) enqueue(entry.second, peek(entry.second));
  Record record;
  while (!heap_.empty()) {
    std::pop_heap(heap_.begin(), heap_.end());
    const auto [first_ticks, ring] = heap_.back();
    heap_.pop_back();
    // A record after the cut-off is for the next call, unless the TSC has started again since.
    if (first_ticks > cutoff && first_ticks <= ticks() + (1 << 20)) continue;

    const uint64_t until_ticks = heap_.empty() ? cutoff : std::min(cutoff, heap_.front().ticks);
    const Slot* next;
    do {
      take(*ring, until_ticks, record);
      visit(record);
      next = peek(*ring);
    } while (next != nullptr && next->ticks <= until_ticks);
    enqueue(*ring, next);
  }
}

}  // namespace gputrail
