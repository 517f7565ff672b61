#include "recorder/assembly/assembler.h"

#include <random>
#include <utility>

#include "recorder/ring/name_table.h"

namespace gputrail {
namespace {

static_assert(kNoStep == otlp::kAbsent);

int64_t wrapping_sum(int64_t a, int64_t b) { return static_cast<uint64_t>(a) + b; }

// A figure that the program gave wins.
void set_cache_misses(OpenRange& range, int64_t misses) {
  otlp::Writer measured;
  otlp::put_int(measured, otlp::span::kAttribute, otlp::key::kCacheMisses, misses);
  range.attributes = otlp::merge_attributes(measured.view(), range.attributes);
}

}  // namespace

uint64_t random_id() {
  std::random_device source("/dev/urandom");
  return static_cast<uint64_t>(source()) << 32 | source();
}

// Span ids stay positive as int64, so that they sort in the order in which events began.
Assembler::Assembler(const char* names, const Timebase& timebase, otlp::Encoder& encoder,
                     otlp::Encoder& copies, Pressure& pressure)
    : names_(names),
      timebase_(timebase),
      encoder_(encoder),
      copies_(copies),
      pressure_(pressure),
      facts_{random_id() | 1, random_id() >> 2} {}

void Assembler::apply(const Record& record) {
  Thread& thread = thread_of(record.stream, record.thread_id);
  const int64_t now_ns = timebase_.to_ns(record.slot.ticks);
  facts_.last_record_ns = thread.last_record_ns = now_ns;
  const Detail& detail = record.payload.detail;

  switch (record.slot.type()) {
    case RecordType::kBegin:
    case RecordType::kBeginDetached:
      if (record.end != nullptr) return add_leaf(thread, record, now_ns);
      return begin(thread, record, now_ns);
    case RecordType::kEnd:
    case RecordType::kEndFailed:
      if (OpenRange* range = find(thread, record.slot.value())) {
        otlp::Span span;
        if (record.slot.type() == RecordType::kEndFailed) span.error = record.payload.text;
        if (range->misses_at_begin > 0 && detail.number >= range->misses_at_begin &&
            range->stream == record.stream) {
          set_cache_misses(*range, detail.number - range->misses_at_begin);
        }
        if (slow_ranges_.has_rules()) apply_rules(thread, *range, now_ns);
        end(thread, *range, now_ns, span);
      }
      return;
    case RecordType::kSet:
    case RecordType::kSuspend:
    case RecordType::kResume:
      return amend(thread, record, now_ns);
    case RecordType::kMarker:
    case RecordType::kMessage:
    case RecordType::kAlloc:
    case RecordType::kFree:
    case RecordType::kSample:
      return add_instant(thread, record, now_ns);
    case RecordType::kStep:
      thread.step = detail.number;
      return;
    case RecordType::kThreadName:
      return name_thread(thread, record.payload.text);
    case RecordType::kCapture:
      return set_capture(detail.address);
    case RecordType::kTrigger:
      return on_trigger(detail.address, detail.number);
    case RecordType::kLaunch:
    case RecordType::kGraphLaunch:
    case RecordType::kTransfer:
      return note_launch(thread, record, now_ns);
    case RecordType::kCall:
      return add_call(thread, record, now_ns);
    case RecordType::kStreamRange:
      return note_stream_range(thread, record);
    case RecordType::kGpuWork:
      return add_gpu_work(record);
    case RecordType::kSpanPart:
      return add_span_part(thread, record);
    case RecordType::kCurrentSpan:
      return note_current_span(thread, record);
    case RecordType::kTimed:
      return add_timed(thread, record);
  }
}

Assembler::Thread& Assembler::thread_of(uint64_t stream, int64_t thread_id) {
  if (stream != last_stream_ || last_thread_ == nullptr) {
    last_stream_ = stream;
    last_thread_ = &threads_[stream];
    last_thread_->id = thread_id;
    last_thread_->stream = stream;
  }
  return *last_thread_;
}

// Finds nothing for a range that was refused, or that began before this run.
OpenRange* Assembler::find(Thread& thread, Token token) {
  if (!thread.stack.empty() && thread.stack.back()->token == token) return thread.stack.back();
  if (OpenRange* detached = ranges_.find_detached(token)) return detached;
  const auto search = [&](const RangeStack& stack) -> OpenRange* {
    const auto found = std::lower_bound(stack.begin(), stack.end(), token,
                                        [](auto* range, Token t) { return range->token < t; });
    return found != stack.end() && (*found)->token == token ? *found : nullptr;
  };
  if (OpenRange* own = search(thread.stack)) return own;
  for (const auto& other : threads_) {
    if (OpenRange* theirs = search(other.second.stack)) return theirs;
  }
  return nullptr;
}

OpenRange* Assembler::innermost(Thread& thread, Token parent) {
  if (parent == kNoParent) return nullptr;
  OpenRange* const top = thread.stack.empty() ? nullptr : thread.stack.back();
  if (OpenRange* named = ranges_.find_detached(parent)) {
    return OpenRanges::encloses(*named, top) ? top : named;  // native code's, inside a task's
  }
  return top == nullptr && thread.is_autograd ? borrowed_range() : top;
}

void Assembler::begin(Thread& thread, const Record& record, int64_t now_ns) {
  OpenRange* const parent = innermost(thread, record.payload.detail.parent);
  const bool detached = record.slot.type() == RecordType::kBeginDetached;
  const SpanIds& current = current_span(thread);
  OpenRange* const range = ranges_.open(record.token, detached ? nullptr : &thread.stack);
  if (range == nullptr) {
    ++facts_.ranges_refused;
    return;
  }
  range->stream = record.stream;
  range->thread_id = record.thread_id;
  range->name = static_cast<NameId>(record.slot.value());
  const PathId parents_path = parent ? parent->path : PathTable::kRoot;
  range->path = paths_.known_child(parents_path, range->name);
  if (range->path == PathTable::kRoot) {
    range->path = paths_.child(parents_path, range->name, NameTable::read(names_, range->name),
                               /*low_priority=*/record.payload.detail.address != 0);
  }
  range->span_id = ++facts_.last_span_id;
  const SpanIds above = parent_of(current, parent);
  range->parent_span_id = above.span_id;
  range->trace_id_high = above.span_id != 0 ? above.trace_id_high : facts_.trace_id_high;
  range->trace_id_low = above.span_id != 0 ? above.trace_id_low : range->span_id;
  range->within = current.span_id == 0 && parent != nullptr ? parent->within : current;
  range->start_ns = now_ns;
  range->wall_offset_ns = timebase_.wall_offset_ns();
  range->step = thread.step;
  // The thread also runs other tasks while a task's range is open.
  range->misses_at_begin = detached ? 0 : record.payload.detail.number;
  if (!record.payload.attributes.empty()) range->attributes = record.payload.attributes;
  OpenRanges::adopt(*range, parent, now_ns);

  range->capture = capture_of(thread, parent);
  range->children_inherit_capture = parent != nullptr && parent->children_inherit_capture;
  if (facts_.trigger != 0 && facts_.step_at_trigger == kNoStep && parent == nullptr) {
    range->capture = std::exchange(facts_.trigger, 0);
    range->children_inherit_capture = true;
  }
  range->keep = decide(thread, parent, range->capture, /*is_gpu_work=*/false);
  range->period = budget_.period();
}

void Assembler::end(Thread& thread, OpenRange& range, int64_t now_ns, otlp::Span& span) {
  RangeStack* stack = nullptr;
  if (!range.detached) stack = &thread_of(range.stream, range.thread_id).stack;
  std::string attributes;
  if (!range.attributes.empty()) span.attributes = attributes = std::move(range.attributes);
  const int64_t self_ns = ranges_.close(range, stack, now_ns);

  span.trace_id_high = range.trace_id_high;
  span.trace_id_low = range.trace_id_low;
  span.span_id = range.span_id;
  span.parent_span_id = range.parent_span_id;
  span.capture = range.capture;
  span.start_ns = wrapping_sum(range.start_ns, range.wall_offset_ns);
  if (now_ns > range.start_ns) span.duration_ns = static_cast<uint64_t>(now_ns) - range.start_ns;
  span.step = range.step;
  // The decoder's defaults go unsaid: all the time its own, no bytes, a path that is the name.
  if (self_ns != span.duration_ns && !span.unfinished) span.self_ns = self_ns;
  if (range.bytes != 0) span.bytes = static_cast<int64_t>(range.bytes);

  const bool stands_out = span.unfinished || span.duration_ns >= Budget::kLongestUnitNs;
  const Origin origin{thread.stream, static_cast<int32_t>(thread.id), range.name, range.path,
                      range.period};
  if (range.keep == Keep::kFolded && !stands_out && folds_.add(span, origin)) return;
  span.name = NameTable::read(names_, range.name);
  if (const auto path = paths_.text(range.path); path != span.name) span.path = path;
  store(thread, span, origin,
        range.keep == Keep::kCaptured && !stands_out ? range.keep : Keep::kRaw);
}

void Assembler::add_leaf(Thread& thread, const Record& record, int64_t start_ns) {
  if (fold_leaf(thread, record, start_ns)) return;
  begin(thread, record, start_ns);
  apply({*record.end, 0, record.stream, record.thread_id, {}});
}

void Assembler::amend(Thread& thread, const Record& record, int64_t now_ns) {
  OpenRange* const range = find(thread, record.slot.value());
  if (range == nullptr) return;
  if (record.slot.type() == RecordType::kSuspend) return OpenRanges::suspend(*range, now_ns);
  if (record.slot.type() == RecordType::kResume) {
    return OpenRanges::resume(*range, innermost(thread, record.payload.detail.parent), now_ns);
  }
  std::string merged = otlp::merge_attributes(range->attributes, record.payload.attributes);
  if (merged.size() <= 2 * kMaxAttributeBytes) range->attributes = std::move(merged);
}

void Assembler::add_instant(Thread& thread, const Record& record, int64_t now_ns) {
  OpenRange* const parent = innermost(thread, record.payload.detail.parent);
  const Place place = place_in(parent, thread, record);
  otlp::Span span;
  locate(span, &place);
  span.start_ns = wrapping_sum(now_ns, timebase_.wall_offset_ns());
  span.attributes = record.payload.attributes;

  if (record.slot.type() == RecordType::kMarker) {
    span.kind = otlp::Kind::kMarker;
    span.name = NameTable::read(names_, record.slot.value());
  } else if (record.slot.type() == RecordType::kMessage) {
    span.kind = otlp::Kind::kMessage;
    span.name = record.payload.text;
  } else if (record.slot.type() == RecordType::kSample) {
    span.kind = otlp::Kind::kSample;
    span.name = record.payload.text;
    if (record.payload.detail.device != kNoDevice) span.device = record.payload.detail.device;
  } else {
    track_memory(record, parent, span);
  }
  store_instant(thread, span);
}

void Assembler::track_memory(const Record& record, OpenRange* parent, otlp::Span& span) {
  const Detail& detail = record.payload.detail;
  std::optional<Allocation> allocation;
  if (record.slot.type() == RecordType::kAlloc) {
    span.kind = otlp::Kind::kAlloc;
    allocation = {detail.number, static_cast<NameId>(record.slot.value()), detail.device};
    // A program may register an array that the pool's hook has counted already.
    const std::optional<Allocation> replaced = allocations_.remove(detail.address);
    const bool renamed = replaced && replaced->name != allocation->name &&
                         NameTable::read(names_, replaced->name) == "cupy";
    allocations_.add(detail.address, *allocation);
    if (!renamed) OpenRanges::add_bytes(parent, detail.number);
  } else {
    span.kind = otlp::Kind::kFree;
    allocation = allocations_.remove(detail.address);
  }
  span.address = detail.address;
  span.name = allocation ? NameTable::read(names_, allocation->name) : "(unknown)";
  if (!allocation) return;
  span.bytes = allocation->bytes;
  span.in_use_bytes = allocations_.in_use_bytes(allocation->device);
  if (allocation->device != kNoDevice) span.device = allocation->device;
}

int64_t Assembler::last_sign_of_life_ns() const {
  return std::max(facts_.last_record_ns, timebase_.latest_ns());
}

void Assembler::leave_unfinished(OpenRange& range) {
  otlp::Span span;
  span.unfinished = true;
  end(thread_of(range.stream, range.thread_id), range, last_sign_of_life_ns(), span);
}

void Assembler::end_thread(uint64_t stream, const std::function<void()>& after_each) {
  const auto found = threads_.find(stream);
  if (found == threads_.end()) return;
  for (const RangeStack& stack = found->second.stack; !stack.empty(); after_each()) {
    leave_unfinished(*stack.back());
  }
  threads_.erase(stream);
  last_thread_ = nullptr;
}

void Assembler::end_process(const std::function<void()>& after_each) {
  ranges_.for_each([&](OpenRange& range) {
    leave_unfinished(range);
    after_each();
  });
}

void Assembler::describe(otlp::Heartbeat& heartbeat) {
  heartbeat.trace_id_high = facts_.trace_id_high;
  heartbeat.span_id = ++facts_.last_span_id;
  heartbeat.time_ns = wrapping_sum(last_sign_of_life_ns(), timebase_.wall_offset_ns());
  ranges_.for_each([&](const OpenRange& range) {
    if (range.running_children != 0) return;  // a child's path says more
    const auto thread = threads_.find(range.stream);
    const std::string_view name =
        thread != threads_.end() ? thread->second.name : std::string_view();
    heartbeat.open_ranges.push_back({paths_.text(range.path),
                                     wrapping_sum(range.start_ns, range.wall_offset_ns),
                                     range.thread_id, range.step, name});
  });
}

}  // namespace gputrail
