// The assembler's part of a checkpoint. What restore() reads may be damaged, and must do no harm.
#include <map>
#include <unordered_set>

#include "recorder/assembly/assembler.h"

namespace gputrail {
namespace {

void put_text(otlp::Writer& out, std::string_view text) {
  out.varint(text.size());
  out.raw(text);
}

}  // namespace

void Assembler::save(otlp::Writer& out) {
  out.plain(facts_);
  allocations_.save(out);

  out.varint(threads_.size());
  for (const auto& [stream, thread] : threads_) {
    out.plain(stream);
    out.plain(thread.id);
    out.plain(thread.step);
    put_text(out, thread.name);
  }

  std::unordered_set<PathId> described;
  ranges_.for_each([&](const OpenRange& range) {
    out.varint(1);
    out.plain(static_cast<const SavedRange&>(range));
    put_text(out, described.insert(range.path).second ? paths_.text(range.path) : "");
    put_text(out, range.attributes);
  });
  out.varint(0);
  save_spans(out);
  out.plain(timed_);
  save_folds(out);
}

void Assembler::restore(otlp::Reader& in) {
  facts_ = in.plain<Facts>();
  allocations_.restore(in);

  for (uint64_t count = in.varint(); count > 0; --count) {
    Thread& thread = threads_[in.plain<uint64_t>()];
    thread.id = in.plain<int64_t>();
    thread.step = in.plain<int64_t>();
    name_thread(thread, in.bytes().substr(0, kMaxTextBytes));
  }

  // A thread's tokens only grow, so opening ranges in this order rebuilds its stack.
  std::map<Token, std::pair<SavedRange, std::string_view>> saved;
  std::unordered_map<PathId, PathId> new_paths;
  while (in.varint() != 0) {
    auto facts = in.plain<SavedRange>();
    const std::string_view path = in.bytes();
    if (new_paths.count(facts.path) == 0) new_paths[facts.path] = paths_.add(path);
    facts.path = new_paths[facts.path];
    saved[facts.token] = {facts, in.bytes().substr(0, 2 * kMaxAttributeBytes)};
  }

  std::unordered_map<Token, OpenRange*> restored;
  for (const auto& [token, entry] : saved) {
    const auto& [facts, attributes] = entry;
    RangeStack* stack = facts.detached ? nullptr : &thread_of(facts.stream, facts.thread_id).stack;
    OpenRange* const range = ranges_.open(token, stack);
    if (range == nullptr) otlp::Reader::fail("its checkpoint is damaged");
    static_cast<SavedRange&>(*range) = facts;
    range->attributes = attributes;
    restored[token] = range;
  }
  for (const auto& entry : restored) {
    OpenRange& range = *entry.second;
    const auto parent = restored.find(range.parent_token);
    if (parent != restored.end() && !OpenRanges::encloses(range, parent->second)) {
      OpenRanges::link(range, parent->second);
    }
  }
  restore_spans(in, restored);
  if (!in.more()) return;  // one of format 2 ends here
  timed_ = in.plain<TimedCapture>();
  restore_folds(in);
}

}  // namespace gputrail
