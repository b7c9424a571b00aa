// Attention's kernels, and the rules that every back end's kernels call: where a key lies in the cache, which keys
// a token sees, and how they are scored. Head counts are this rank's, and a kernel's suffix is the cache's dtype.
#pragma once

#include <cmath>

#include "kernel.h"
#include "params/linear.h"
#include "params/step.h"

namespace fi {

struct CacheParams {
  const Step* step;
  const Token* tokens;
  // On the CPU, the fp32 kernels also take null. Slot t is then token t of the step, whose key and value stay in `qkv`;
  // the values must need no change.
  const CacheLayer* cache;
  int64_t rows, heads, kv_heads, head_size;
  int64_t qkv_width;  // A row of `qkv` has the query heads, and then any key heads, value heads and gates.
};

// This rank's part of the mean square of each token's queries, and of its keys, for a norm over all heads together.
struct MeanSquaresParams {
  const Step* step;
  int64_t rows, width;
  const float* qkv;              // [rows, width]
  int64_t query_end;             // The queries are channels [0, query_end).
  int64_t key_begin, key_end;    // The keys that no earlier rank counts.
  float query_share, key_share;  // One over the channels of all ranks.
  float* out;                    // [rows, 2]

  FI_FIELDS(step, rows, width, qkv, query_end, key_begin, key_end, query_share, key_share, out)
};

// Normalises, clips and rotates queries and keys in place, then writes keys and values to the cache.
struct RopeAndCacheParams : CacheParams {
  float* qkv;               // [rows, qkv_width]
  int64_t rotary_dim;       // 0 for no rotation.
  const float* cos_sin;     // [rows, rotary_dim]: each token's cosines, then its sines.
  int64_t interleaved;      // Rotate channels (2i, 2i + 1), not (i, i + rotary_dim / 2).

  int64_t norm;               // The NormKind of each query and key head.
  const float* gains;         // [heads + kv_heads, head_size], if there is a norm.
  const float* shifts;        // The same, or null.
  const float* mean_squares;  // [rows, 2]: if not null, an RMSNorm divides by these and not by each head's own.
  float epsilon;
  float clip;  // If above 0, the bound on queries, keys and values.

  // There are no value heads: each key head, as it is given, is also the value. The thread that writes a channel of the
  // value then writes that of the key, so a cache whose values lie where its keys do is left with the keys.
  int64_t values_from_keys;
  int64_t norms_values;  // The values have an RMSNorm without a gain.
  float value_epsilon;
  float growth;  // See `query_factor`.
  int64_t growth_period;

  FI_FIELDS(step, tokens, cache, rows, heads, kv_heads, head_size, qkv_width, qkv, rotary_dim, cos_sin, interleaved,
            norm, gains, shifts, mean_squares, epsilon, clip, values_from_keys, norms_values, value_epsilon, growth,
            growth_period)
};

// The factor on a token's rotated queries, if `growth_period` is above 0.
FI_SHARED float query_factor(const RopeAndCacheParams& p, const Token& token) {
  return 1 + p.growth * logf(1 + floorf(float(token.position) / float(p.growth_period)));
}

// out[t, h] = the sum over the keys j that token t sees of softmax(attention_score)[j] * v_j; 0 if it sees none.
struct AttentionParams : CacheParams {
  // Query head h reads KV head (h + group_offset) / group. A rank's share may begin or end inside a group.
  int64_t group, group_offset;
  const float* qkv;     // [rows, qkv_width]
  int64_t gate_size;    // 0, 1 or head_size: each head's logits of a sigmoid gate on `out`. They end each row of `qkv`.
  float* out;           // [rows, heads, head_size]
  const float* slopes;  // ALiBi's: [heads] or null.
  const float* sinks;   // [heads] or null: the score of one more key, which every token sees and whose value is zero.
  // [heads, 2 * reach + 1] or null: a bias for each distance, from `reach` down to -reach. It levels out: the outer
  // kLevelBiases on each side are equal.
  const float* biases;
  // Disentangled attention, if not null: [2 * reach + 1], the bucket of each distance from `reach` down to -reach, in
  // rising order. A product q . k then gains q . position_key[bucket] + k . position_query[bucket]. Each head has its
  // own KV head, and the step has every token that a query sees.
  const int32_t* buckets;
  int64_t bucket_count;
  // On the CPU, the position keys and then the position queries: [2, heads, bucket_count, head_size]. On CUDA, their
  // products with the step's queries and then with its keys: [2, heads, rows, bucket_count].
  const float* positions;
  int64_t reach;
  float scale;
  float soft_cap;  // If above 0, a scaled product s becomes soft_cap * tanh(s / soft_cap).
  int64_t window;  // If above 0, a sliding window: this many keys with the token's own, or if two-sided on each side.
  int64_t exact;   // On the CPU: the products' operands must not be rounded to 16 bits.

  FI_FIELDS(step, tokens, cache, rows, heads, kv_heads, head_size, qkv_width, group, group_offset, qkv, gate_size, out,
            slopes, sinks, biases, buckets, bucket_count, positions, reach, scale, soft_cap, window, exact)
};

constexpr int64_t kLevelBiases = 16;

FI_SHARED const float* query_of(const AttentionParams& p, int64_t t, int64_t head) {
  return p.qkv + t * p.qkv_width + head * p.head_size;
}

FI_SHARED const float* gate_of(const AttentionParams& p, int64_t t, int64_t head) {
  return p.qkv + (t + 1) * p.qkv_width - (p.heads - head) * p.gate_size;
}

template <class T>
struct KvAddress {
  T *keys, *values;
};

// The elements of a slot. In int8, the codes are followed by the bytes of their fp32 scale.
template <class T>
FI_SHARED int64_t slot_size(int64_t head_size) { return head_size + (sizeof(T) == 1 ? 4 : 0); }

// One KV head of a cache row. It holds all that is the same for every slot, so that a loop reads none of it again.
template <class T>
struct KvRow {
  const int64_t* pages;
  int64_t keys, values, slot_bytes;

  FI_SHARED KvRow(const CacheParams& p, int64_t row, int64_t kv_head) {
    pages = p.cache->pages, slot_bytes = slot_size<T>(p.head_size) * sizeof(T);
    if (pages) pages += pages[row], row = 0;
    const int64_t offset = (row * p.kv_heads + kv_head) * p.cache->capacity * slot_bytes;
    keys = int64_t(p.cache->keys) + offset, values = int64_t(p.cache->values) + offset;
  }

  // The key and the value in one slot. Those of the next slots follow, to the end of the page.
  FI_SHARED KvAddress<T> operator[](uint64_t slot) const {
    const int64_t at = pages ? pages[slot / kPageSlots] + slot % kPageSlots * slot_bytes : slot * slot_bytes;
    return {reinterpret_cast<T*>(keys + at), reinterpret_cast<T*>(values + at)};
  }
};

template <class T>
FI_SHARED KvAddress<T> kv_address(const CacheParams& p, int64_t row, int64_t kv_head, int64_t slot) {
  return KvRow<T>(p, row, kv_head)[slot];
}

struct KeyRange {
  int64_t begin, end;
};

// The slots that a token attends to. Its own range already holds the causal mask and the padding.
FI_SHARED KeyRange visible_keys(const AttentionParams& p, const Token& token) {
  if (p.window <= 0) return {token.first, token.last};
  const bool two_sided = p.step->two_sided;
  const int64_t begin = token.slot - p.window + !two_sided, end = two_sided ? token.slot + p.window + 1 : token.last;
  return {begin > token.first ? begin : token.first, end < token.last ? end : token.last};
}

// Where the bias for a distance stands, which is the key's slot less the query's. `run` entries may be read from there:
// they are those of the queries that follow.
FI_SHARED const float* relative_bias(const AttentionParams& p, int64_t head, int64_t distance, int64_t run = 1) {
  const int64_t size = 2 * p.reach + 1, at = p.reach - distance;
  return p.biases + head * size + (at < 0 ? 0 : at > size - run ? size - run : at);
}

FI_SHARED int bucket_of(const AttentionParams& p, int distance) {
  const int last = 2 * int(p.reach), at = int(p.reach) - distance, from_first = at < 0 ? 0 : at;
  return p.buckets[from_first > last ? last : from_first];
}

// For a float or a vector of them. `scaled` is scale * q . k, soft-capped and with any relative bias.
template <class V, class Slope>
FI_SHARED V attention_score(V scaled, V distance, Slope slope) {
  return scaled + distance * slope;
}

}  // namespace fi
