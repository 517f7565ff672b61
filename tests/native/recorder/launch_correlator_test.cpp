#include "recorder/assembly/launch_correlator.h"

#include <gtest/gtest.h>

namespace gputrail {
namespace {

class LaunchCorrelatorTest : public testing::Test {
 protected:
  static constexpr int64_t kUnmatched = -1;
  static constexpr uint64_t kMax = LaunchCorrelator::kMaxLaunches;

  // A site's step serves to tell it from the others.
  static CallSite site(int64_t step) { return {{}, 0, 0, step}; }

  int64_t step_of_work(uint64_t id, otlp::Kind kind = otlp::Kind::kKernel) {
    span = {};
    const CallSite* const found = launches.match(kind, {GpuWorkDetail{id, 0, 0}}, span);
    return found != nullptr ? found->step : kUnmatched;
  }

  void launch_more(uint64_t count, bool has_work) {
    for (const uint64_t end = next_id + count; next_id < end; ++next_id) {
      launches.add_launch(next_id, site(0), /*is_graph=*/false);
      if (has_work) step_of_work(next_id);
    }
  }

  LaunchCorrelator launches;
  otlp::Span span;
  uint64_t next_id = 1000;
};

TEST_F(LaunchCorrelatorTest, WorkBecomesASpanWithOrWithoutItsLaunch) {
  const Payload work{Detail(GpuWorkDetail{9, 100, 20}, /*device=*/1), "gemm", "attributes"};
  EXPECT_EQ(launches.match(otlp::Kind::kMemcpy, work, span), nullptr);
  EXPECT_EQ(span.kind, otlp::Kind::kMemcpy);
  EXPECT_EQ(span.name, "gemm");
  EXPECT_EQ(span.attributes, "attributes");
  EXPECT_EQ((std::vector{span.start_ns, span.duration_ns, span.device, span.correlation_id}),
            (std::vector<int64_t>{100, 20, 1, 9}));

  step_of_work(0);
  EXPECT_EQ(span.correlation_id, otlp::kAbsent);
  EXPECT_EQ(span.device, otlp::kAbsent);
}

TEST_F(LaunchCorrelatorTest, LaunchesAndWorkMayComeInAnyOrder) {
  for (const int id : {5, 3, 9, 4}) launches.add_launch(id, site(10 * id), false);
  for (const int id : {9, 3, 4, 5, 5}) EXPECT_EQ(step_of_work(id), 10 * id);
  for (const int id : {2, 6, 10}) EXPECT_EQ(step_of_work(id), kUnmatched);
}

TEST_F(LaunchCorrelatorTest, ARepeatedIdTakesTheLaterSite) {
  launches.add_launch(1, site(10), false);
  launches.add_launch(1, site(20), false);
  EXPECT_EQ(step_of_work(1), 20);
}

TEST_F(LaunchCorrelatorTest, StreamRangesHaveIdsOfTheirOwn) {
  launches.add_launch(1, site(10), false);
  launches.add_stream_range(1, site(20));
  EXPECT_EQ(step_of_work(1), 10);
  EXPECT_EQ(step_of_work(1, otlp::Kind::kGpuRange), 20);
  EXPECT_EQ(span.correlation_id, otlp::kAbsent);
}

TEST_F(LaunchCorrelatorTest, OldLaunchesStayOnlyIfTheyMayStillGetWork) {
  launches.add_launch(1, site(10), /*is_graph=*/false);
  launches.add_launch(2, site(20), /*is_graph=*/true);
  launches.add_launch(3, site(30), /*is_graph=*/false);
  step_of_work(1);
  step_of_work(2);
  launch_more(2 * kMax + 10, /*has_work=*/true);
  EXPECT_EQ(step_of_work(1), kUnmatched);
  EXPECT_EQ(step_of_work(2), 20);
  EXPECT_EQ(step_of_work(3), 30);
}

TEST_F(LaunchCorrelatorTest, LaunchesThatNeverGetWorkAreForgottenInTheEnd) {
  const uint64_t first = next_id;
  launch_more(2 * kMax + 1, /*has_work=*/false);
  EXPECT_EQ(step_of_work(first), kUnmatched);
  EXPECT_EQ(step_of_work(first + 1), 0);
}

}  // namespace
}  // namespace gputrail
