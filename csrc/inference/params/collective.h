// Collectives between the CPU ranks of one machine. distributed/segment.py creates their shared memory: one Mailbox for
// each rank, kMailboxBytes apart, followed by two data slots for each rank.
#pragma once

#include "kernel.h"
#include "params/step.h"

namespace fi {

// Why a rank has permanently stopped communicating. kPeerFailed means that the peer has reported a fault itself.
FI_ENUM(Fault, kNoFault, kPeerEnded, kPeerLate, kPeerFailed, kOtherSize, kAbandoned);

constexpr int64_t kMailboxBytes = 128;  // Two cache lines, which some processors fetch together.

// One rank's status. All ranks read it, and only its owner writes to it.
struct Mailbox {
  int64_t round;     // How many slots the rank has published.
  int64_t sizes[2];  // For each slot, the total bytes of the collective that it belongs to.
  int64_t fault, peer;

  FI_FIELDS(round, sizes, fault, peer)
};

struct CollectiveParams {
  void* segment;
  int64_t rank, ranks, slot_bytes;
  int64_t descriptor;  // The segment's file descriptor. Each live rank holds a lock on byte `rank` of the file.
  float timeout;       // In seconds, for any one wait.
  const Step* step;    // If not null, step->count rows take part, not `rows`.
  int64_t rows;
};

// Sums x over the ranks in rank order, so that every rank gets a bit-identical result.
struct AllReduceParams : CollectiveParams {
  int64_t width;
  float* x;  // [rows, width]

  FI_FIELDS(segment, rank, ranks, slot_bytes, descriptor, timeout, step, rows, width, x)
};

// Rank r's part becomes the bytes from bounds[r] to bounds[r + 1] of each row of every rank's `out`.
struct AllGatherParams : CollectiveParams {
  const int64_t* bounds;  // [ranks + 1]
  const char* part;       // [rows, bounds[rank + 1] - bounds[rank]]; may be `out`, if it is all of it.
  char* out;              // [rows, bounds[ranks]]

  FI_FIELDS(segment, rank, ranks, slot_bytes, descriptor, timeout, step, rows, bounds, part, out)
};

}  // namespace fi
