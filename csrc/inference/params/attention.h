// Attention's two kernels, and the rules that every back end's kernels call: where a key lies in the cache, which keys
// a token sees, and how they are scored. Head counts are this rank's, and a kernel's suffix is the cache's dtype.
#pragma once

#include "kernel.h"
#include "params/step.h"

namespace fi {

struct CacheParams {
  const Step* step;
  const Token* tokens;
  const CacheLayer* cache;
  int64_t rows, heads, kv_heads, head_size;
};

// Normalises and rotates queries and keys in place, then writes keys and values to the cache.
struct RopeAndCacheParams : CacheParams {
  float* qkv;               // [rows, heads + 2 * kv_heads, head_size]
  int64_t rotary_dim;       // 0 for no rotation.
  const float* cos_sin;     // [rows, rotary_dim]: each token's cosines, then its sines.
  int64_t interleaved;      // Rotate channels (2i, 2i + 1), not (i, i + rotary_dim / 2).
  const float* query_gain;  // [head_size]: an RMSNorm of each head before the rotation. Or null.
  const float* key_gain;
  float epsilon;

  FI_FIELDS(step, tokens, cache, rows, heads, kv_heads, head_size, qkv, rotary_dim, cos_sin, interleaved, query_gain,
            key_gain, epsilon)
};

// out[t, h] = the sum over the keys j that token t sees of softmax(attention_score)[j] * v_j; 0 if it sees none.
struct AttentionParams : CacheParams {
  // Query head h reads KV head (h + group_offset) / group. A rank's share may begin or end inside a group.
  int64_t group, group_offset;
  const float* qkv;
  float* out;           // [rows, heads, head_size]
  const float* slopes;  // ALiBi's: [heads] or null.
  float scale;
  int64_t window;  // If above 0, a sliding window of this many keys, the token's own included.
  int64_t exact;   // On the CPU: the products' operands must not be rounded to bf16.

  FI_FIELDS(step, tokens, cache, rows, heads, kv_heads, head_size, group, group_offset, qkv, out, slopes, scale, window,
            exact)
};

template <class T>
struct KvAddress {
  T *keys, *values;
};

// The key and the value in one slot of a cache row. Those of the next slots follow, head_size apart.
template <class T>
FI_SHARED KvAddress<T> kv_address(const CacheParams& p, int64_t row, int64_t kv_head, int64_t slot) {
  const int64_t offset = ((row * p.kv_heads + kv_head) * p.cache->capacity + slot) * p.head_size;
  return {static_cast<T*>(p.cache->keys) + offset, static_cast<T*>(p.cache->values) + offset};
}

struct KeyRange {
  int64_t begin, end;
};

// The slots that a token attends to. Its own range already holds the causal mask and the padding.
FI_SHARED KeyRange visible_keys(const AttentionParams& p, const Token& token) {
  const int64_t oldest = token.slot + 1 - p.window;
  return {p.window > 0 && oldest > token.first ? oldest : token.first, token.last};
}

// If false, attention_score returns its first argument, and a kernel may leave it out.
FI_SHARED bool has_score_bias(const AttentionParams& p) { return p.slopes; }

// For a float or a vector of them. `scaled` is scale * q . k, and `distance` the key's slot less the query's.
template <class V, class Slope>
FI_SHARED V attention_score(V scaled, V distance, Slope slope) {
  return scaled + distance * slope;
}

}  // namespace fi
