// When a stall is reported, on a made-up clock.
#include <gtest/gtest.h>

#include <vector>

#include "recorder/ring/clock.h"
#include "recorder/stalls/stall_schedule.h"

namespace gputrail {
namespace {

class StallScheduleTest : public testing::Test {
 protected:
  using Times = std::vector<double>;
  static constexpr int64_t kPollNs = kSecondNs / 4;

  // Polls for this long with no new step, and returns the seconds at which reports were made.
  Times pause(double seconds, bool works = false) {
    Times reported;
    for (int polls = 1; polls <= seconds * 4; ++polls) {
      if (schedule.poll(now_ns += kPollNs, {false, works, usual_ns}) != StallSchedule::kStalled) {
        continue;
      }
      schedule.note_report();
      reported.push_back(polls / 4.0);
    }
    return reported;
  }

  // Makes steps for this long, and returns how often it was to report that they had resumed.
  int step(double seconds = 1) {
    int resumed = 0;
    for (int polls = 0; polls < seconds * 4; ++polls) {
      resumed += schedule.poll(now_ns += kPollNs, {true, true, usual_ns}) != StallSchedule::kNone;
    }
    return resumed;
  }

  StallSchedule schedule{5 * kSecondNs};
  int64_t now_ns = 1000 * kSecondNs, usual_ns = kSecondNs / 50;
};

TEST_F(StallScheduleTest, ReportsComeAtDoublingTimesAndThenHourly) {
  EXPECT_EQ(step(), 0);
  EXPECT_EQ(pause(100), (Times{5, 10, 20, 40, 80}));
  pause(24 * 3600 - 100);
  EXPECT_EQ(pause(7 * 24 * 3600).size(), 7u * 24);
  EXPECT_EQ(step(), 1);
}

TEST_F(StallScheduleTest, LongStepsAndTheFirstGetLonger) {
  usual_ns = 0;
  step();
  EXPECT_EQ(pause(30), Times{20});
  usual_ns = 60 * kSecondNs;
  step();
  EXPECT_EQ(pause(200), Times{180});
}

TEST_F(StallScheduleTest, TimeInWhichTheProcessWasSuspendedDoesNotCount) {
  step();
  now_ns += 3600 * kSecondNs;
  EXPECT_EQ(pause(2), Times{});
  EXPECT_EQ(step(), 0);
}

TEST_F(StallScheduleTest, AnEvaluationEachMinuteIsSoonLeftOutAndHidesNoHang) {
  size_t reports = 0;
  for (int minute = 0; minute < 7 * 24 * 60; ++minute) {
    reports += step(54);
    reports += pause(minute == 10'075 ? 600 : 6, /*works=*/true).size();
  }
  EXPECT_LE(reports, 2u * 8 + 8);
  step();
  EXPECT_LE(pause(12).at(0), 10);
}

TEST_F(StallScheduleTest, ARareCheckpointDelaysNoReport) {
  for (int checkpoint = 0; checkpoint < 20; ++checkpoint) {
    step(600);
    EXPECT_EQ(pause(60).at(0), 5);
  }
}

TEST_F(StallScheduleTest, AHangInALongEvaluationIsReportedAtOnce) {
  step();
  pause(700, /*works=*/true);
  EXPECT_TRUE(schedule.is_progressing());
  EXPECT_EQ(pause(20), Times{5});
  EXPECT_FALSE(schedule.is_progressing());
  EXPECT_EQ(pause(20, /*works=*/true), Times{1.25});
}

TEST_F(StallScheduleTest, TheRangesThatATimeoutEndsAreNoProgress) {
  step();
  pause(100);
  EXPECT_EQ(pause(0.5, /*works=*/true), Times{});
  EXPECT_FALSE(schedule.is_progressing());
}

TEST_F(StallScheduleTest, AProcessThatLeavesABarrierAndLivesOnReportsAgain) {
  step();
  pause(100);
  pause(0.25, /*works=*/true);
  EXPECT_EQ(pause(30), Times{5});
}

TEST_F(StallScheduleTest, WorkThatComesAndGoesIsReportedEverMoreRarely) {
  step();
  size_t reports = 0;
  for (int round = 0; round < 24 * 360; ++round) {
    reports += pause(1, /*works=*/true).size();
    reports += pause(9).size();
  }
  // An hour has its own report, four changes, and at most one new beginning of work after each.
  EXPECT_LE(reports, 24u * 9);
}

}  // namespace
}  // namespace gputrail
