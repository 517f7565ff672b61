#include "recorder/budget/instant_filter.h"

namespace gputrail {
namespace {

uint64_t address_of(const otlp::Span& span) {
  if (span.address) return *span.address;
  uint64_t address = 0;
  otlp::for_each_field(span.attributes, otlp::span::kAttribute, [&](std::string_view encoded) {
    const auto [key, value] = otlp::read_attribute(encoded);
    if (key == otlp::key::kAddress) address = value.bits;
  });
  return address;
}

}  // namespace

bool InstantFilter::keeps(const otlp::Span& span, bool has_room) {
  if (span.kind != otlp::Kind::kAlloc && span.kind != otlp::Kind::kFree) return has_room;
  const bool is_the_drivers = !span.address;
  std::unordered_set<uint64_t>& dropped = dropped_[is_the_drivers];
  const bool was_dropped = !dropped.empty() && dropped.erase(address_of(span)) != 0;

  if (span.kind == otlp::Kind::kFree) {
    const bool ends_an_allocation = is_the_drivers || span.bytes != otlp::kAbsent;
    return !was_dropped && (has_room || ends_an_allocation);
  }
  if (is_new_peak(span) || has_room) return true;
  if (dropped.size() < kMaxDropped) dropped.insert(address_of(span));
  return false;
}

bool InstantFilter::is_new_peak(const otlp::Span& allocation) {
  if (allocation.in_use_bytes == otlp::kAbsent) return false;
  int64_t& peak = peaks_[allocation.device];
  if (allocation.in_use_bytes - peak <= peak / 100) return false;
  peak = allocation.in_use_bytes;
  return true;
}

}  // namespace gputrail
