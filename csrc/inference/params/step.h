// What changes between replays of a plan. runtime/step.py lays these out in one int64 tensor on the device.
#pragma once

#include "kernel.h"

namespace fi {

struct Step {
  int64_t count;      // Tokens in this step; buffers may have more rows, which kernels leave alone.
  int64_t two_sided;  // Sliding windows reach both ways: the pass is not causal.

  FI_FIELDS(count, two_sided)
};

// Padding is left out, and the tokens of one cache row stand together in slot order.
struct Token {
  int64_t id;           // Below zero where the caller gave an embedding.
  int64_t type;
  int64_t position;     // Row of the learned position table.
  int64_t row, slot;    // Where its key and value go in the cache.
  int64_t first, last;  // It sees the keys in slots [first, last), less those outside a window.

  FI_FIELDS(id, type, position, row, slot, first, last)
};

// One layer's cache: each of keys and values is [rows, kv_heads, capacity, slot_size].
struct CacheLayer {
  void* keys;
  void* values;
  int64_t capacity;

  FI_FIELDS(keys, values, capacity)
};

}  // namespace fi
