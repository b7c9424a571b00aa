// In both structs the head counts are this rank's, and the kernel's suffix is the cache's dtype.
#pragma once

#include "kernel.h"
#include "params/step.h"

namespace fi {

// Normalises and rotates queries and keys in place, then writes keys and values to the cache.
struct RopeParams {
  const Step* step;
  const Token* tokens;
  const CacheLayer* cache;
  int64_t rows, heads, kv_heads, head_size;
  float* qkv;          // [rows, heads + 2 * kv_heads, head_size]
  int64_t rotary_dim;  // 0 for no rotation.
  const float* turns;  // [rows, rotary_dim]: each token's cosines, then its sines.
  int64_t every_two;   // Turn channels (2i, 2i + 1), not (i, i + rotary_dim / 2).
  const float* query_gain;  // [head_size]: an RMSNorm of each head before the rotation. Or null.
  const float* key_gain;
  float epsilon;

  FI_FIELDS(step, tokens, cache, rows, heads, kv_heads, head_size, qkv, rotary_dim, turns, every_two, query_gain,
            key_gain, epsilon)
};

// out[t, h] = softmax_j(scale * q . k_j + slopes[h] * (j - slot)) v_j over the keys that token t sees; 0 if none.
struct AttentionParams {
  const Step* step;
  const Token* tokens;
  const CacheLayer* cache;
  int64_t rows, heads, kv_heads, head_size;
  // Query head h reads KV head (h + group_offset) / group. A rank's share may begin or end inside a group.
  int64_t group, group_offset;
  const float* qkv;
  float* out;           // [rows, heads, head_size]
  const float* slopes;  // [heads] or null.
  float scale;
  int64_t window;  // If above 0, only keys with j > slot - window.
  int64_t exact;   // On the CPU: the products' operands must not be rounded to bf16.

  FI_FIELDS(step, tokens, cache, rows, heads, kv_heads, head_size, group, group_offset, qkv, out, slopes, scale, window,
            exact)
};

}  // namespace fi
