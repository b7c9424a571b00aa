// What changes between replays of a plan. batching/step.py lays these out in one int64 tensor on the device.
#pragma once

#include "kernel.h"

namespace fi {

constexpr int64_t kPageSlots = 64;

struct Step {
  int64_t count;      // Tokens in this step; buffers may have more rows, which kernels leave alone.
  int64_t two_sided;  // Sliding windows reach both ways: the pass is not causal.
  int64_t decoded;    // In a scheduler's step, how many decode tokens precede the prefill tokens. In any other, -1.

  FI_FIELDS(count, two_sided, decoded)
};

// Padding is left out. Apart from decode tokens, the tokens of one cache row stand together in slot order.
struct Token {
  int64_t id;           // Below zero where the caller gave an embedding.
  int64_t type;
  int64_t position;     // Row of the learned position table.
  int64_t row, slot;    // Where its key and value go in the cache.
  int64_t first, last;  // It sees the keys in slots [first, last), less those outside a window.

  FI_FIELDS(id, type, position, row, slot, first, last)
};

// One layer's KV cache. In a dense cache, keys and values each point to [rows, kv_heads, capacity, slot_size]. In a
// paged cache they are byte offsets into pages, each of which holds kPageSlots slots of one row for a group of layers.
struct CacheLayer {
  void* keys;
  void* values;
  int64_t capacity;
  // The page table, or null for a dense cache. Page i of row r has the address pages[pages[r] + i]. Pages that lie
  // wholly behind a sliding window have no entry, so kernels must not look them up.
  const int64_t* pages;

  FI_FIELDS(keys, values, capacity, pages)
};

// Tells a recurrent op what precedes a token, and where to keep the state after it. A state is one fp32 buffer for all
// layers. A step never writes a state that it reads, so running it changes no sequence.
struct StateLink {
  int64_t previous;       // The step's token that precedes this one in its sequence, or -1.
  int64_t next;           // The one that follows it, or -1.
  int64_t is_padding;     // If set, the op takes zeros as this token's input.
  const float* state_in;  // If there is no previous token, the state before this one. Null stands for zeros.
  float* state_out;       // If not null, receives the state after this token.

  FI_FIELDS(previous, next, is_padding, state_in, state_out)
};

}  // namespace fi
