// The assembler's checkpoint, and the threads and ranges that are most of it.
#include "recorder/assembly/assembler.h"

#include <gtest/gtest.h>

namespace gputrail {
namespace {

class ThreadTableTest : public testing::Test {
 protected:
  RecordingThread& add_thread(uint64_t ring_id, std::string_view name, int64_t last_launch_ns) {
    RecordingThread& thread = table.thread_of(ring_id, ring_id);
    thread.set_name(name);
    thread.last_launch_ns = thread.last_record_ns = last_launch_ns;
    return thread;
  }
  OpenRange* open(RecordingThread& thread, Token token) {
    return table.ranges().open(token, &thread.stack);
  }

  ThreadTable table;
};

TEST_F(ThreadTableTest, OnlyAutogradsThreadsWorkInsideAnotherThreadsRanges) {
  OpenRange* const backward = open(add_thread(1, "trainer", 20), 100);
  open(add_thread(2, "other", 10), 200);
  EXPECT_EQ(table.innermost(add_thread(3, "pt_autograd_0", 30), 0), backward);
  EXPECT_EQ(table.innermost(add_thread(4, "loader", 0), 0), nullptr);
}

TEST_F(ThreadTableTest, TheCallerOfBackwardStaysSoWhileItWaits) {
  RecordingThread& trainer = add_thread(1, "trainer", 20);
  RecordingThread& autograd = add_thread(2, "pt_autograd_0", 0);
  OpenRange* const backward = open(trainer, 100);
  EXPECT_EQ(table.innermost(autograd, 0), backward);
  OpenRange* const later = open(add_thread(3, "other", 30), 200);
  EXPECT_EQ(table.innermost(autograd, 0), backward);
  trainer.last_record_ns = 40;
  EXPECT_EQ(table.innermost(autograd, 0), later);
}

TEST_F(ThreadTableTest, AnyThreadFindsARangeByItsToken) {
  RecordingThread &first = add_thread(1, "a", 0), &second = add_thread(2, "b", 0);
  OpenRange *const outer = open(first, 100), *const detached = table.ranges().open(150, nullptr);
  open(first, 200);
  EXPECT_EQ(table.find_range(second, 100), outer);
  EXPECT_EQ(table.find_range(second, 150), detached);
  EXPECT_EQ(table.find_range(first, 101), nullptr);
}

class AssemblerTest : public testing::Test {
 protected:
  // The assembler's part of a checkpoint, as ring formats 3 and 4 have it.
  static std::string released_checkpoint() {
    otlp::Writer out;
    const auto words = [&](std::initializer_list<uint64_t> numbers) {
      for (const uint64_t number : numbers) out.plain(number);
    };
    words({/*trace*/ 11, /*last span*/ 12, /*last record*/ 13, /*refused*/ 14});
    words({/*capture*/ 15, /*trigger*/ 16, /*step at it*/ 17, /*step of it*/ 18});
    out.raw({"\1\0", 2});  // the allocations are complete, and there are none
    out.varint(1);         // threads
    words({/*ring*/ 21, /*id*/ 22, /*step*/ 23});
    out.bytes("trainer");
    out.varint(1);  // a range follows
    words({/*token*/ 31, /*parent's*/ 0, /*ring*/ 21, /*span*/ 32, /*parent*/ 33, /*trace*/ 34});
    words({/*capture*/ 35, /*thread*/ 22, /*start*/ 36, /*wall offset*/ 1000, /*step*/ 23});
    words({/*bytes*/ 37, /*covered*/ 38, /*since*/ 39, /*name and path*/ 2ul << 32, /*flags*/ 0});
    out.bytes("step/forward");
    out.bytes("");
    out.raw({"\0\1", 2});  // no more ranges; a thread's current span follows
    words({/*ring*/ 21, 41, 42, 43});
    out.bytes("part");
    out.raw({"\0\37", 2});  // no more of those; the outer span of range 31 follows
    words({/*trace*/ 41, 41, 42, 43});
    out.varint(0);
    words({/*timed capture*/ 51, /*until*/ 52, /*keeps GPU work*/ 1});
    out.varint(5);  // a summary of five events
    out.bytes("fields");
    out.varint(0);
    return std::string(out.view());
  }

  void restore(std::string_view checkpoint) {
    otlp::Reader in(checkpoint);
    assembler.restore(in);
    EXPECT_FALSE(in.more());
  }

  const std::string names = std::string(kNameBytes, '\0');
  Timebase timebase;
  otlp::Encoder encoder, copies;
  Pressure pressure;
  Assembler assembler{names.data(), timebase, encoder, copies, pressure};
};

TEST_F(AssemblerTest, ItReadsAndWritesTheReleasedCheckpoint) {
  restore(released_checkpoint());
  otlp::Writer saved;
  assembler.save(saved);
  EXPECT_EQ(saved.view(), released_checkpoint());

  EXPECT_EQ(assembler.ranges_refused(), 14u);
  EXPECT_EQ(assembler.captures().untimed().program_capture, 15u);
  EXPECT_EQ(assembler.captures().timed().until_ns, 52);
  otlp::Heartbeat heartbeat;
  assembler.describe(heartbeat);
  ASSERT_EQ(heartbeat.open_ranges.size(), 1u);
  const auto& range = heartbeat.open_ranges[0];
  EXPECT_EQ(range.path, "step/forward");
  EXPECT_EQ(range.thread_name, "trainer");
  EXPECT_EQ((std::vector{range.start_ns, range.thread_id, range.step}),
            (std::vector<int64_t>{1036, 22, 23}));
  assembler.release_folds([] {});
  EXPECT_EQ(encoder.events(), 5u);
}

TEST_F(AssemblerTest, ACheckpointThatEndsEarlyIsDamaged) {
  const std::string whole = released_checkpoint();
  for (size_t size = 0; size < whole.size(); ++size) {
    Assembler fresh(names.data(), timebase, encoder, copies, pressure);
    otlp::Reader in(std::string_view(whole).substr(0, size));
    EXPECT_THROW(fresh.restore(in), otlp::Malformed) << size;
  }
}

}  // namespace
}  // namespace gputrail
