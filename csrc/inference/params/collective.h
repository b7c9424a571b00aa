// Collectives of the CPU ranks of one machine. distributed/segment.py makes the memory that they share: a Mailbox for
// each rank, kMailboxBytes apart, and then two slots for each.
#pragma once

#include "kernel.h"
#include "params/step.h"

namespace fi {

// Why a rank has stopped exchanging, which is for good. kPeerFailed: the peer has a fault of its own.
FI_ENUM(Fault, kNoFault, kPeerEnded, kPeerLate, kPeerFailed, kOtherSize, kAbandoned);

constexpr int64_t kMailboxBytes = 128;  // Two cache lines, which some processors fetch together.

// Only its own rank writes to it.
struct Mailbox {
  int64_t round;     // How many slots it has published.
  int64_t sizes[2];  // Of the whole collective that each slot belongs to.
  int64_t fault, peer;

  FI_FIELDS(round, sizes, fault, peer)
};

struct CollectiveParams {
  void* segment;
  int64_t rank, ranks, slot_bytes;
  int64_t descriptor;  // Of the segment's file, where each living rank has locked the byte of its number.
  float timeout;       // In seconds, for any one wait.
  const Step* step;    // If not null, step->count rows take part, not `rows`.
  int64_t rows;
};

// Sums x over the ranks, in their order, so that all get the same bits.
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
