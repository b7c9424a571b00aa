// What changes between replays of a plan. batching/step.py lays these out in one int64 tensor on the device.
#pragma once

#include "kernel.h"

namespace fi {

constexpr int64_t kPageSlots = 64;

struct Step {
  int64_t count;      // Tokens in this step; buffers may have more rows, which kernels leave alone.
  int64_t two_sided;  // Sliding windows reach both ways: the pass is not causal.
  int64_t decoded;    // In a scheduler's step, the tokens after the first so many are prompts'. In any other, -1.
  // Null for a dense cache. Otherwise row r has the addresses of its pages in the entries from pages[r] on.
  const int64_t* pages;

  FI_FIELDS(count, two_sided, decoded, pages)
};

// Padding is left out. The tokens of one cache row stand together in slot order, but for the decoded ones.
struct Token {
  int64_t id;           // Below zero where the caller gave an embedding.
  int64_t type;
  int64_t position;     // Row of the learned position table.
  int64_t row, slot;    // Where its key and value go in the cache.
  int64_t first, last;  // It sees the keys in slots [first, last), less those outside a window.

  FI_FIELDS(id, type, position, row, slot, first, last)
};

// One layer's cache: each of keys and values is [rows, kv_heads, capacity, slot_size]. In a paged cache they are
// offsets, in bytes, into pages that each hold one row of kPageSlots slots for every layer.
struct CacheLayer {
  void* keys;
  void* values;
  int64_t capacity;

  FI_FIELDS(keys, values, capacity)
};

}  // namespace fi
