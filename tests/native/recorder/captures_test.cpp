#include "recorder/capture/captures.h"

#include <gtest/gtest.h>

namespace gputrail {
namespace {

class CapturesTest : public testing::Test {
 protected:
  static constexpr int64_t kNow = 100 * kSecondNs, kMs = 1'000'000;
  static constexpr NameId kSlow = 5;
  static constexpr bool kGpu = true, kHost = false;

  CapturesTest() {
    timebase.advance();
    captures.set_trigger_interval(30);
  }

  void watch_for_ranges_over_10_ms() { captures.set_rules({{"slow", 0, 0.01, kSlow}}); }
  int64_t wall(int64_t ns) const { return ns + timebase.wall_offset_ns(); }

  Timebase timebase;
  Captures captures{timebase, /*seed=*/1000};
};

TEST_F(CapturesTest, AProgramsCaptureEndsItsLastOne) {
  EXPECT_EQ(captures.set_program_capture(7, kNow).size(), 1u);
  const auto notes = captures.set_program_capture(8, kNow + 1);
  ASSERT_EQ(notes.size(), 2u);
  EXPECT_EQ(notes[0].capture, 7u);
  EXPECT_EQ(notes[0].status, "complete");
  EXPECT_EQ(notes[1].capture, 8u);
  EXPECT_EQ(notes[1].status, "running");
  EXPECT_EQ(notes[1].time_ns, wall(kNow + 1));
  EXPECT_EQ(captures.capture_of(1, 0, kNow), 8u);
  EXPECT_TRUE(captures.keeps_raw(8, kGpu, kNow));

  captures.set_program_capture(0, kNow);
  EXPECT_EQ(captures.capture_of(1, 0, kNow), 0u);
  EXPECT_FALSE(captures.keeps_raw(0, kHost, kNow));
}

TEST_F(CapturesTest, TheProgramsComesBeforeATriggerAndThatBeforeATimedOne) {
  captures.begin_timed({3, kNow + kSecondNs, false});
  captures.on_trigger(2, /*step=*/1, kNow);
  captures.set_program_capture(1, kNow);
  EXPECT_EQ(captures.capture_of(2, 0, kNow), 1u);
  captures.set_program_capture(0, kNow);
  EXPECT_EQ(captures.capture_of(2, 0, kNow), 2u);
  EXPECT_EQ(captures.capture_of(3, /*inherited=*/9, kNow), 9u);
  EXPECT_EQ(captures.capture_of(3, 0, kNow), 3u);
}

TEST_F(CapturesTest, ATriggerReachesBackAndTakesOnlyTheNextStep) {
  const auto note = captures.on_trigger(7, /*step=*/4, kNow);
  ASSERT_TRUE(note);
  EXPECT_EQ(note->status, "triggered");
  EXPECT_EQ(note->from_ns, wall(kNow - 2 * kSecondNs));
  EXPECT_EQ(captures.take_trigger_for_root_range(), 0u);
  std::vector<uint64_t> found;
  for (const int64_t step : {4, 5, 5, 6, 5}) found.push_back(captures.capture_of(step, 0, kNow));
  EXPECT_EQ(found, (std::vector<uint64_t>{0, 7, 7, 0, 0}));
}

TEST_F(CapturesTest, WithNoStepsOneRootRangeTakesATrigger) {
  captures.on_trigger(7, kNoStep, kNow);
  EXPECT_EQ(captures.capture_of(kNoStep, 0, kNow), 0u);
  EXPECT_EQ(captures.take_trigger_for_root_range(), 7u);
  EXPECT_EQ(captures.take_trigger_for_root_range(), 0u);
}

TEST_F(CapturesTest, TriggersPastTheLimitAreNotedOnceAndStayInTheBudget) {
  for (uint64_t id = 1; id <= 3; ++id)
    EXPECT_EQ(captures.on_trigger(id, 1, kNow)->status, "triggered");
  EXPECT_EQ(captures.on_trigger(4, 1, kNow)->status, "rate_limited");
  EXPECT_FALSE(captures.on_trigger(5, 1, kNow));
  EXPECT_EQ(captures.capture_of(2, 0, kNow), 5u);
  EXPECT_FALSE(captures.keeps_raw(5, kHost, kNow));
  EXPECT_EQ(captures.on_trigger(6, 2, kNow + 30 * kSecondNs)->detail,
            "2 trigger(s) since the last were over the rate limit");
}

TEST_F(CapturesTest, ATriggerKeepsALimitedNumberOfEventsRaw) {
  captures.on_trigger(7, 1, kNow);
  int64_t kept = 0;
  for (int64_t i = 0; i < Captures::kMaxRawAfterTrigger + 10; ++i) {
    kept += captures.keeps_raw(7, kHost, kNow);
  }
  EXPECT_EQ(kept, Captures::kMaxRawAfterTrigger);
}

TEST_F(CapturesTest, ATimedCaptureEndsOnTimeAndKeepsGpuWorkOnlyIfAsked) {
  captures.begin_timed({3, kNow, /*keeps_gpu_work=*/false});
  EXPECT_EQ(captures.capture_of(1, 0, kNow - 1), 3u);
  EXPECT_EQ(captures.capture_of_unmatched_work(kNow - 1), 3u);
  EXPECT_EQ(captures.capture_of(1, 0, kNow), 0u);
  EXPECT_TRUE(captures.keeps_raw(3, kHost, kNow - 1));
  EXPECT_FALSE(captures.keeps_raw(3, kGpu, kNow - 1));

  captures.begin_timed({4, kNow, /*keeps_gpu_work=*/true});
  EXPECT_TRUE(captures.keeps_raw(4, kGpu, kNow - 1));
  captures.end_timed();
  EXPECT_EQ(captures.capture_of(1, 0, kNow - 1), 0u);
}

TEST_F(CapturesTest, ASlowRangeTriggersFromItsStartAndNotAgainForItsParent) {
  watch_for_ranges_over_10_ms();
  EXPECT_FALSE(captures.on_range_end(kSlow, kNow - 9 * kMs, kNow, 1));
  EXPECT_FALSE(captures.on_range_end(kSlow + 1, 0, kNow, 1));
  const auto note = captures.on_range_end(kSlow, kNow - 5 * kSecondNs, kNow, 1);
  ASSERT_TRUE(note);
  EXPECT_EQ(note->mechanism, "rule");
  EXPECT_EQ(note->from_ns, wall(kNow - 5 * kSecondNs));
  EXPECT_EQ(captures.capture_of(2, 0, kNow), note->capture);
  EXPECT_FALSE(captures.on_range_end(kSlow, kNow - 6 * kSecondNs, kNow + 1, 1));
}

TEST_F(CapturesTest, ARuleReplacesARulesPendingTriggerButNotTheProgramsOwn) {
  watch_for_ranges_over_10_ms();
  const auto first = captures.on_range_end(kSlow, kNow - 20 * kMs, kNow, 1);
  const auto second = captures.on_range_end(kSlow, kNow, kNow + 20 * kMs, 1);
  ASSERT_TRUE(first && second);
  EXPECT_NE(first->capture, second->capture);
  EXPECT_EQ(captures.untimed().pending_trigger, second->capture);

  captures.on_trigger(7, 1, kNow + 20 * kMs);
  EXPECT_TRUE(captures.on_range_end(kSlow, kNow + 20 * kMs, kNow + 40 * kMs, 1));
  EXPECT_EQ(captures.untimed().pending_trigger, 7u);
}

TEST_F(CapturesTest, NoRuleFiresInsideAnotherCapture) {
  watch_for_ranges_over_10_ms();
  captures.begin_timed({3, kNow + 1, false});
  EXPECT_FALSE(captures.on_range_end(kSlow, 0, kNow, 1));
  captures.end_timed();
  captures.set_program_capture(1, kNow);
  EXPECT_FALSE(captures.on_range_end(kSlow, 0, kNow, 1));
}

TEST_F(CapturesTest, ATriggerClaimsEarlierGpuWorkThatIsReportedWithinASecond) {
  otlp::Span before, after;
  before.start_ns = wall(kNow - 1);
  after.start_ns = wall(kNow + 1);
  EXPECT_FALSE(captures.claims_late_gpu_work(before, kNow));
  captures.on_trigger(7, 1, kNow);
  EXPECT_FALSE(captures.claims_late_gpu_work(after, kNow + kMs));
  EXPECT_FALSE(captures.claims_late_gpu_work(before, kNow + kSecondNs + 1));
  EXPECT_TRUE(captures.claims_late_gpu_work(before, kNow + kMs));
  EXPECT_EQ(before.capture, 7u);
}

}  // namespace
}  // namespace gputrail
