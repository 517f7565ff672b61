#include "recorder/drain/ring_reader.h"

#include <utility>

namespace gputrail {

void RingReader::find_new_blocks() {
  const uint64_t claimed = layout_.header->claimed.load(std::memory_order_acquire);
  for (; seen_ < claimed; ++seen_) {
    claimed_.push_back(layout_.queued(seen_).load(std::memory_order_relaxed));
  }
  size_t still_empty = 0;
  for (const uint32_t index : claimed_) {
    const Block& block = layout_.blocks[index];
    if (block.used.load(std::memory_order_acquire) == 0) {
      claimed_[still_empty++] = index;
    } else {
      rings_[block.ring_id].blocks.push_back({index, 0, 0});
    }
  }
  claimed_.resize(still_empty);
}

const Slot* RingReader::refill(ThreadRing& ring) {
  while (!ring.blocks.empty()) {
    Cursor& at = ring.blocks.front();
    const Block& block = layout_.blocks[at.index];
    const bool ended = block.thread_ended.load(std::memory_order_acquire) != 0;
    at.available = std::min(block.used.load(std::memory_order_acquire), kSlotsPerBlock);
    if (at.consumed < at.available) return block.slots + at.consumed;

    // A thread never goes back to a block once it has written to a later one.
    if (!ended && ring.blocks.size() == 1) break;
    finished_.push_back(at.index);
    ring.blocks.pop_front();
    if (ring.blocks.empty()) ended_.push_back(block.ring_id);
  }
  return nullptr;
}

void RingReader::read_payload(const Slot* slots, uint32_t count, Payload& payload) {
  std::string_view bytes(reinterpret_cast<const char*>(slots), count * sizeof(Slot));
  if (bytes.size() < sizeof(Detail)) return;
  std::memcpy(&payload.detail, bytes.data(), sizeof(Detail));
  bytes.remove_prefix(sizeof(Detail));
  payload.text = bytes.substr(0, std::min<size_t>(payload.detail.text_size, kMaxTextBytes));
  payload.attributes = bytes.substr(
      payload.text.size(), std::min<size_t>(payload.detail.attributes_size, kMaxAttributeBytes));
}

std::vector<uint64_t> RingReader::take_ended() {
  for (const uint64_t ring_id : ended_) rings_.erase(ring_id);
  return std::exchange(ended_, {});
}

void RingReader::release() {
  for (const uint32_t index : finished_) file_.offer(index);
  finished_.clear();
}

// Finished blocks are listed too: the process may die between the checkpoint and their release.
void RingReader::save(otlp::Writer& out) const {
  const auto position = [&](uint32_t index, uint32_t consumed) {
    out.varint(layout_.blocks[index].serial);
    out.varint(consumed);
  };
  for (const uint32_t index : finished_) position(index, kSlotsPerBlock);
  for (const auto& entry : rings_) {
    for (const Cursor& at : entry.second.blocks) {
      if (at.consumed != 0) position(at.index, at.consumed);
    }
  }
  out.varint(0);
}

void RingReader::restore(otlp::Reader& in) {
  std::unordered_map<uint64_t, uint32_t> consumed;
  while (const uint64_t serial = in.varint()) {
    consumed[serial] = static_cast<uint32_t>(std::min<uint64_t>(in.varint(), kSlotsPerBlock));
  }
  std::vector<std::pair<uint64_t, uint32_t>> written;
  for (uint32_t index = 0; index < layout_.header->ready_blocks; ++index) {
    if (layout_.blocks[index].used != 0) written.emplace_back(layout_.blocks[index].serial, index);
  }
  std::sort(written.begin(), written.end());
  for (const auto& [serial, index] : written) {
    rings_[layout_.blocks[index].ring_id].blocks.push_back({index, consumed[serial], 0});
  }
}

}  // namespace gputrail
