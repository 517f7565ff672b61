#include "recorder/budget/folding.h"

#include <gtest/gtest.h>

#include <set>

#include "otlp/decoder.h"

namespace gputrail {
namespace {

// What the pipeline's decoder finds in a batch.
struct Written {
  explicit Written(otlp::Encoder& encoder) : events(encoder.events()) {
    otlp::Decoder decoder;
    EXPECT_FALSE(decoder.decode(encoder.finish("")));
    encoder.clear();
    for (const auto& row : decoder.summaries().rows)
      in_summaries += row.numbers[otlp::Summary::kCount];
    otlp::SpanColumns& columns = decoder.finish();
    const auto count = [&](const otlp::ColumnBuffers& column) {
      size_t present = 0;
      for (size_t row = 0; row < decoder.rows() && !column.untouched(); ++row) {
        present += column.validity(decoder.rows())[row / 8] >> row % 8 & 1;
      }
      return present;
    };
    marked_as_folded = count(columns.folded);
    in_a_capture = count(columns.texts[otlp::promoted::kCapture]);
    durations.resize(count(columns.duration_ns));
    if (!durations.empty()) {
      const std::string_view values = columns.duration_ns.values(durations.size());
      std::memcpy(durations.data(), values.data(), values.size());
    }
    std::sort(durations.begin(), durations.end());
  }

  size_t events, in_summaries = 0, marked_as_folded, in_a_capture;
  std::vector<int64_t> durations;  // of the raw spans
};

class FoldingTest : public testing::Test {
 protected:
  using Durations = std::vector<int64_t>;
  static constexpr int64_t kNow = 100 * kSecondNs;

  void store(int64_t duration_ns, Keep keep, int64_t start_ns = kNow) {
    otlp::Span span;
    span.span_id = ++last_id;
    span.name = "work";
    span.start_ns = start_ns;
    span.duration_ns = duration_ns;
    folding.store(thread, span, {}, keep, kNow);
  }

  void store_raw(int count, Keep keep = Keep::kRaw) {
    for (int i = 0; i < count; ++i) store(1, keep);
  }

  void store_marker() {
    otlp::Span marker;
    marker.kind = otlp::Kind::kMarker;
    folding.store_instant(thread, marker);
  }

  Keep decide(int64_t step, OpenRange* parent = nullptr, int64_t now_ns = kNow) {
    return folding.decide(step, parent, /*is_captured=*/false, now_ns);
  }

  void fill_spool_to(double share) { pressure.measure(share * (1 << 20), 1 << 20, kNow); }

  Written release() {
    folding.release(complete, [] {});
    return Written(encoder);
  }

  otlp::Encoder encoder, copies;
  Pressure pressure;
  Folding folding{encoder, copies, pressure};
  otlp::Thread thread;
  uint64_t last_id = 0;
  const Folding::Complete complete = [&](otlp::Span&, const Origin&) -> otlp::Thread& {
    return thread;
  };
};

TEST_F(FoldingTest, WithNoRateAllIsRaw) {
  store_raw(1000);
  EXPECT_EQ(decide(1), Keep::kRaw);
}

// At 10 events a second, 20 are saved up, and a step may overdraw by 10.
TEST_F(FoldingTest, TheDecisionHoldsForAWholeStep) {
  folding.set_rate(10);
  EXPECT_EQ(decide(1), Keep::kRaw);
  store_raw(25);
  EXPECT_EQ(decide(1), Keep::kRaw);
  EXPECT_EQ(decide(2), Keep::kFolded);
  EXPECT_EQ(decide(2, nullptr, kNow + kSecondNs * 9 / 10), Keep::kFolded);
  EXPECT_EQ(decide(3, nullptr, kNow + kSecondNs * 19 / 10), Keep::kFolded);
  EXPECT_EQ(decide(4, nullptr, kNow + kSecondNs * 2), Keep::kRaw);
}

// Returns the steps that a rank keeps whole, of a minute's steps of about 20 ms.
std::set<int64_t> raw_steps(int events_per_step, int64_t step_ns, int64_t first, int64_t stride) {
  otlp::Encoder encoder;
  Pressure pressure;
  Folding folding{encoder, encoder, pressure};
  folding.set_rate(1000);
  otlp::Thread thread;
  std::set<int64_t> whole;
  for (int64_t index = first; index < 3000; ++index) {
    const int64_t now_ns = 100 * kSecondNs + index * step_ns;
    int kept = 0;
    for (; kept < events_per_step; ++kept) {
      if (folding.decide(index * stride, nullptr, false, now_ns) != Keep::kRaw) break;
      folding.store(thread, {}, {}, Keep::kRaw, now_ns);
    }
    folding.decide(kNoStep, nullptr, false, now_ns);  // as for GPU work whose launch was not seen
    encoder.clear();
    if (kept == events_per_step && index >= 1024) whole.insert(index);
  }
  return whole;
}

TEST_F(FoldingTest, EveryRankKeepsTheStepsThatTheBusiestKeeps) {
  for (const int64_t stride : {1, 1000}) {
    const auto busiest = raw_steps(700, 20'000'000, 0, stride);
    EXPECT_GE(busiest.size(), 25u);
    for (const int events : {25, 90, 600}) {
      const auto other = raw_steps(events, 20'100'000, /*first=*/events % 37, stride);
      EXPECT_TRUE(std::includes(other.begin(), other.end(), busiest.begin(), busiest.end()));
      EXPECT_LE(other.size() * events, 43'000u);  // 40 seconds' budget, and what was saved or owed
    }
  }
}

TEST_F(FoldingTest, AStepThatOverdrawsTooFarIsCut) {
  folding.set_rate(10);
  EXPECT_EQ(decide(1), Keep::kRaw);
  store_raw(35);
  EXPECT_EQ(decide(1), Keep::kFolded);
}

TEST_F(FoldingTest, WithNoStepsARangeFollowsItsParentUntilThatIsASecondOld) {
  folding.set_rate(10);
  OpenRange parent;
  parent.start_ns = kNow;
  parent.keep = Keep::kFolded;
  EXPECT_EQ(decide(kNoStep, &parent), Keep::kFolded);
  EXPECT_EQ(decide(kNoStep, &parent, kNow + kSecondNs), Keep::kRaw);
}

TEST_F(FoldingTest, ACapturedRangeCostsNothingAndMakesItsParentsRaw) {
  folding.set_rate(10);
  OpenRange outer, inner;
  outer.keep = inner.keep = Keep::kFolded;
  OpenRanges::link(inner, &outer);
  EXPECT_EQ(folding.decide(kNoStep, &inner, /*is_captured=*/true, kNow), Keep::kCaptured);
  EXPECT_EQ(outer.keep, Keep::kRaw);
  EXPECT_EQ(inner.keep, Keep::kRaw);
  store_raw(100, Keep::kCaptured);
  EXPECT_EQ(decide(1), Keep::kRaw);
}

TEST_F(FoldingTest, EachFoldedExecutionCountsOnceAndTheSlowestStaysRaw) {
  for (const int64_t duration_ns : {10, 50, 20, 30}) store(duration_ns, Keep::kFolded);
  EXPECT_EQ(encoder.size(), 0u);
  const Written written = release();
  EXPECT_EQ(written.durations, Durations{50});
  EXPECT_EQ(written.in_summaries, 3u);
  EXPECT_EQ(written.events, 4u);
  EXPECT_EQ(release().events, 0u);
}

TEST_F(FoldingTest, ARecallBringsBackRecentExecutionsWithoutCountingThemAgain) {
  store(10, Keep::kFolded, kNow);
  for (const int64_t duration_ns : {20, 50, 30}) store(duration_ns, Keep::kFolded, kNow + 1000);
  EXPECT_FALSE(folding.must_recall());
  EXPECT_EQ(folding.schedule_recall(/*capture=*/7, kNow + 500, kNow + 2000), kNow + 500);
  ASSERT_TRUE(folding.must_recall());
  folding.recall(complete, [] {});
  EXPECT_FALSE(folding.must_recall());

  const Written written(encoder);
  EXPECT_EQ(written.durations, (Durations{20, 30, 50}));
  EXPECT_EQ(written.in_a_capture, 3u);
  EXPECT_EQ(written.marked_as_folded, 2u);
  EXPECT_EQ(written.events, 4u);
}

TEST_F(FoldingTest, ARecallClaimsNoMoreThanTheHistoryHolds) {
  constexpr int64_t kCount = 200'000;
  for (int64_t i = 0; i < kCount; ++i) store(1, Keep::kFolded, kNow + i);
  const int64_t from_ns = folding.schedule_recall(7, kNow, kNow + kCount);
  EXPECT_GT(from_ns, kNow);
  EXPECT_LT(from_ns, kNow + kCount / 2);
}

TEST_F(FoldingTest, UnderHighPressureRawSpansAreOnlyCopies) {
  fill_spool_to(0.5);
  store(10, Keep::kRaw);
  store(20, Keep::kCaptured);
  const Written copied(copies), written = release();
  EXPECT_EQ(copied.durations, (Durations{10, 20}));
  EXPECT_EQ(copied.marked_as_folded, 2u);
  EXPECT_EQ(copied.events, 0u);
  EXPECT_EQ(written.durations, Durations{});
  EXPECT_EQ(written.in_summaries, 2u);
}

TEST_F(FoldingTest, UnderPressureEachInstantIsStoredOrCounted) {
  fill_spool_to(0.5);
  for (int i = 0; i < 1000; ++i) store_marker();
  EXPECT_EQ(encoder.size(), 0u);
  const uint64_t dropped = folding.take_rationed().instants;
  EXPECT_GT(dropped, 0u);
  EXPECT_LT(dropped, 1000u);
  EXPECT_EQ(release().events + dropped, 1000u);
  EXPECT_EQ(folding.take_rationed().instants, 0u);
}

TEST_F(FoldingTest, ACheckpointHoldsWhatIsNotReleasedYet) {
  for (const int64_t duration_ns : {10, 50, 20}) store(duration_ns, Keep::kFolded);
  fill_spool_to(0.5);
  store_marker();
  otlp::Writer checkpoint;
  folding.save(checkpoint, complete);
  EXPECT_EQ(release().events, 4u);

  Folding recovered(encoder, copies, pressure);
  otlp::Reader in(checkpoint.view());
  recovered.restore(in);
  EXPECT_FALSE(in.more());
  recovered.release(complete, [] {});
  EXPECT_EQ(encoder.events(), 4u);
  EXPECT_EQ(Written(encoder).in_summaries, 2u);
}

}  // namespace
}  // namespace gputrail
