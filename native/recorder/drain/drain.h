// Turns one process's rings into numbered batches in the spool, live or after its death.
//
// Sealing a batch takes four steps, and a process can be killed between any two:
//   1. write the batch under a temporary name
//   2. commit a checkpoint: how far the rings are read, what is open, the next number
//   3. rename the batch, which publishes it
//   4. give the blocks that are read back to the recording threads
// Recovery starts from the checkpoint. It finishes step 3 for a batch that the checkpoint covers
// and discards a later one, so every event is published once and no number is used twice.
#pragma once

#include <array>
#include <string>

#include "recorder/assembly/assembler.h"
#include "recorder/budget/copies.h"
#include "recorder/drain/losses.h"
#include "recorder/drain/spool.h"

namespace gputrail {

class Drain {
 public:
  Drain(SpoolFolder& folder, RingFile& rings, SpoolUsage& usage);

  // Exactly one of these comes first. `timebase` has its first anchor. Both throw.
  void begin(std::string resource, const Timebase& timebase);
  void resume_dead();

  // Takes the first reading of the host's figures, which the first step needs.
  void read_host_usage() { host_usage_.read_if_due(); }

  // Reads what the rings hold now, and seals each batch that fills.
  void pump();

  // Publishes what is read so far, or just a heartbeat. False if the spool did not take it.
  // Totals for which the spool has no room yet stay in the checkpoint.
  bool seal();
  void seal_if_due();

  // Publishes a span that is no event at once, in a batch of its own, as it may be large.
  void publish_note(const otlp::Span& note);

  // Reads the rest, publishes the last batch and closes the folder. If the spool cannot take the
  // batch, the folder stays as it is for a later recovery. It also stays if a dead process's rings
  // were damaged: then this throws otlp::Malformed, after it has published what it could.
  void finish();

  bool may_wake() const { return rings_.has_storage() || rings_.has_room_to_wake(); }
  void wake() { wake_rings(rings_.layout().header, /*is_drain_thread=*/true); }
  void announce();  // see SpoolFolder::announce(); throws

  // Later batches carry this resource.
  void relabel(std::string resource);

  const std::string& resource() const { return resource_; }
  Assembler& assembler() { return assembler_; }

 private:
  // Checkpoints hold these bytes.
  struct Totals {
    int64_t next_sequence = 0;
    int64_t events_published = 0;
    std::array<uint64_t, kDrainLosses> lost = {};
    uint64_t finished = 0;
  };

  // What may have cost step records their events, as last seen. Checkpoints hold these bytes.
  struct SeenLosses {
    uint64_t in_rings = 0, of_gpu_work = 0;
  };

  void read(uint64_t cutoff);
  SeenLosses current_losses() const;
  bool has_events() const { return encoder_.size() != 0; }
  bool has_recorded_nothing() const { return live_ && rings_.is_dormant(); }
  void measure_pressure();
  bool summaries_are_due() const;
  void seal_if_full();
  void release_folds();
  void grow_rings();
  bool seal(std::string_view state, bool heartbeat);
  bool stage(std::string_view state, bool heartbeat);
  void checkpoint();
  void lose_batch(Loss reason);
  void count_dropped();
  void warn_unwritable(const std::exception& error) const;

  SpoolFolder& folder_;
  RingFile& rings_;
  SpoolUsage& usage_;
  Timebase timebase_;
  otlp::Encoder encoder_;
  Copies copies_;
  Pressure pressure_;
  RingReader reader_;
  Assembler assembler_;
  std::string resource_;
  Totals totals_;
  uint64_t rationed_ = 0;
  SeenLosses seen_losses_;
  HostUsage host_usage_;
  otlp::Writer state_;
  bool live_ = false, left_out_damage_ = false;
  int64_t sealed_at_ns_ = 0, published_at_ns_ = 0, released_at_ns_ = 0;
  size_t finished_blocks_to_seal_ = SIZE_MAX;
  uint64_t claimed_before_ = 0;
  int64_t claimed_before_ns_ = 0;
};

}  // namespace gputrail
