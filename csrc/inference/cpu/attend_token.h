// Decode attention, for one token: each query is vectorized along the head dimension, and queries that read the same
// keys share their loads. A query's arithmetic does not depend on how many others are grouped with it.
#pragma once

#include <cmath>

#include "cpu/slots.h"

namespace fi {
namespace {

constexpr int kMaxQueries = 4;
// Keys in a block. The next block is prefetched meanwhile, since streaming the weights has evicted it from the caches.
constexpr int kDecodeBlockKeys = kPageSlots;

// A query's partial result over some of its keys, before the division by the softmax total.
struct Partial {
  float largest, total;
  float* out;
};

// Strided queries: a token's successive heads, or one head in successive tokens.
struct Queries {
  const float* first;
  int64_t stride;
};

// out[q] = out[q] * rescale[q] + the sum over j of weights[q][j] * values[j], for V vectors from `channel` on.
// With V == 1, only n lanes are used.
template <int Q, int V, class T>
__attribute__((noinline)) void add_values(const Partial* parts, const float* rescale,
                                          const float (*weights)[kDecodeBlockKeys], Slots<T> values, const T* upcoming,
                                          int64_t count, int64_t channel, int n) {
  const auto lanes = [n](int) { return V == 1 ? n : kLanes; };
  vf sums[Q * V];
  FI_UNROLL for (int i = 0; i < Q * V; ++i)
    sums[i] = load(parts[i / V].out + channel + i % V * kLanes, lanes(i % V)) * rescale[i / V];
  const T* row = values.data + channel;
  const intptr_t ahead = intptr_t(upcoming) - intptr_t(values.data);
  for (int64_t j = 0, stride = values.stride; j < count; ++j, row += stride) {
    FI_UNROLL for (size_t at = 0; at < V * kLanes; at += 64 / sizeof(T))
      __builtin_prefetch(reinterpret_cast<const void*>(intptr_t(row + at) + ahead), 0, 2);
    vf w[Q];
    FI_UNROLL for (int q = 0; q < Q; ++q) w[q] = splat(weights[q][j]);
    FI_UNROLL for (int v = 0; v < V; ++v) {
      const vf value = load(row + v * kLanes, lanes(v));
      FI_UNROLL for (int q = 0; q < Q; ++q) multiply_add(sums[q * V + v], value, w[q]);
    }
  }
  FI_UNROLL for (int i = 0; i < Q * V; ++i) store(parts[i / V].out + channel + i % V * kLanes, sums[i], lanes(i % V));
}

// Fills dots[q][k] with a vector whose lanes sum to the dot product of query q with key k. It covers K keys from
// `first` on, and only the channels that fill whole vectors.
template <int Q, int K, class T>
FI_INLINE void dot_keys(vf (*dots)[kLanes], int first, Queries queries, Slots<T> keys) {
  vf sums[Q * K];
  FI_UNROLL for (int i = 0; i < Q * K; ++i) sums[i] = vf{}, pin(sums[i]);
  for (int64_t i = 0; i < keys.size / kLanes * kLanes; i += kLanes) {
    vf key[K];
    FI_UNROLL for (int k = 0; k < K; ++k) key[k] = load(keys[first + k] + i);
    FI_UNROLL for (int q = 0; q < Q; ++q) {
      const vf query = load(queries.first + q * queries.stride + i);
      FI_UNROLL for (int k = 0; k < K; ++k) multiply_add(sums[q * K + k], query, key[k]);
    }
  }
  FI_UNROLL for (int i = 0; i < Q * K; ++i) pin(sums[i]), dots[i / K][first + i % K] = sums[i];
}

// Like `dot_keys`, for `count` keys and all channels. The entries of the other keys are zero.
template <int Q, class T>
__attribute__((noinline)) void dot_all_keys(vf (*dots)[kLanes], int count, Queries queries, Slots<T> keys) {
  constexpr int K = Q * 4 + 5 <= kRegisters ? 4 : 2;
  int k = 0;
  for (; k + K <= count; k += K) dot_keys<Q, K>(dots, k, queries, keys);
  for (; k < count; ++k) dot_keys<Q, 1>(dots, k, queries, keys);
  for (; k < kLanes; ++k) FI_UNROLL for (int q = 0; q < Q; ++q) dots[q][k] = vf{};
  const int64_t rest = keys.size % kLanes, tail_start = keys.size - rest;
  for (int i = 0; rest && i < Q * count; ++i)
    dots[i % Q][i / Q] +=
        load(queries.first + i % Q * queries.stride + tail_start, rest) * load(keys[i / Q] + tail_start, rest);
}

// Returns the scores for a query's dot products with n keys, the first of which is `distance` slots after the query.
FI_INLINE vf scores_of(const AttentionParams& p, vf dots, int64_t head, int64_t distance, int n) {
  vf scores = dots * p.scale;
  if (p.soft_cap > 0) scores = soft_capped(scores, p.soft_cap);
  if (p.biases) {
    float biases[kLanes];
    for (int k = 0; k < n; ++k) biases[k] = *relative_bias(p, head, distance + k);
    scores += load(biases, n);
  }
  if (p.slopes) scores = attention_score(scores, to_floats(iota() + int32_t(distance)), p.slopes[head]);
  return n == kLanes ? scores : first(scores, n, -kInfinity);
}

// Attends over the keys in `span` for Q queries, `query_stride` apart, starting at this head of token t.
template <class T, int Q>
void attend_token(const AttentionParams& p, int64_t t, int64_t head, int64_t query_stride, Range span, Partial* parts) {
  constexpr int V = Q * 5 + 1 <= kRegisters ? 4 : 2;
  const Token& token = p.tokens[t];
  const int64_t size = p.head_size;
  const int64_t kv_head = (head + p.group_offset) / p.group;
  // Blocks are aligned to the sequence's first key, so none spans two pages.
  const auto block_at = [&](int64_t start) {
    return std::min(span.end - start, kDecodeBlockKeys - (start - token.first) % kDecodeBlockKeys);
  };
  KvAddress<const T> upcoming{};
  if (span.begin < span.end) {
    upcoming = kv_address<const T>(p, token.row, kv_head, span.begin);
    const int64_t first_block_size = block_at(span.begin) * slot_size<T>(size);
    prefetch(upcoming.keys, first_block_size), prefetch(upcoming.values, first_block_size);
  }
  for (int q = 0; q < Q; ++q) parts[q].largest = kLowest, parts[q].total = 0, std::fill_n(parts[q].out, size, 0.0f);
  alignas(64) float weights[Q][kDecodeBlockKeys], key_scales[kDecodeBlockKeys], value_scales[kDecodeBlockKeys];
  if (sizeof(T) == 1)
    std::fill_n(key_scales, kDecodeBlockKeys, 0.0f), std::fill_n(value_scales, kDecodeBlockKeys, 0.0f);
  for (int64_t start = span.begin, count; start < span.end; start += count) {
    const Slots<T> keys{upcoming.keys, size}, values{upcoming.values, size};
    count = block_at(start);
    if (start + count < span.end) upcoming = kv_address<const T>(p, token.row, kv_head, start + count);
    for (int64_t j = 0; j < count; j += kLanes) {
      if (start + count + j < span.end) prefetch(upcoming.keys + j * keys.stride, kLanes * keys.stride);
      vf dots[Q][kLanes];
      dot_all_keys<Q>(dots, int(std::min<int64_t>(kLanes, count - j)), {query_of(p, t, head), query_stride},
                      keys.from(j));
      FI_UNROLL for (int q = 0; q < Q; ++q) store(weights[q] + j, sum_each(dots[q]));
    }
    if constexpr (sizeof(T) == 1)
      for (int64_t j = 0; j < count; ++j) key_scales[j] = keys.scale(j), value_scales[j] = values.scale(j);
    float rescale[Q];
    for (int q = 0; q < Q; ++q) {
      vf top = splat(parts[q].largest), sum{};
      for_vectors(count, [&](int64_t j, int n) {
        const vf dots = sizeof(T) == 1 ? load(weights[q] + j) * load(key_scales + j) : load(weights[q] + j);
        const vf scores = scores_of(p, dots, head + q, start + j - token.slot, n);
        store(weights[q] + j, scores), top = vmax(top, scores);
      });
      const float new_max = reduce_max(top);
      for (int64_t j = 0; j < count; j += kLanes) {
        const vf weight = vexp(load(weights[q] + j) - new_max);
        store(weights[q] + j, sizeof(T) == 1 ? weight * load(value_scales + j) : weight);
        sum += weight;
      }
      rescale[q] = vexp(splat(parts[q].largest - new_max))[0];
      parts[q].largest = new_max, parts[q].total = parts[q].total * rescale[q] + reduce_add(sum);
    }
    int64_t i = 0;
    for (; i + V * kLanes <= size; i += V * kLanes)
      add_values<Q, V>(parts, rescale, weights, values, upcoming.values, count, i, kLanes);
    for (; i < size; i += kLanes)
      add_values<Q, 1>(parts, rescale, weights, values, upcoming.values, count, i,
                       int(std::min<int64_t>(kLanes, size - i)));
  }
}

template <class T>
void attend_token(const AttentionParams& p, int64_t t, int64_t head, int64_t count, int64_t query_stride, Range span,
                  Partial* parts) {
  constexpr decltype(&attend_token<T, 1>) kBySize[kMaxQueries] = {attend_token<T, 1>, attend_token<T, 2>,
                                                                  attend_token<T, 3>, attend_token<T, 4>};
  kBySize[count - 1](p, t, head, query_stride, span, parts);
}

// Merges a query's partial results, in order, into its part of `p.out`, which may be the first one's output.
template <class Get>
void merge_partials(const AttentionParams& p, int64_t query, int64_t count, Get part) {
  const int64_t size = p.head_size;
  const float sink = p.sinks ? p.sinks[query % p.heads] : kLowest;
  float largest = sink, *out = p.out + query * size;
  for (int64_t s = 0; s < count; ++s) largest = std::max(largest, part(s).largest);
  float total = p.sinks ? vexp(splat(sink - largest))[0] : 0;
  const auto weight = [&](int64_t s) { return vexp(splat(part(s).largest - largest))[0]; };
  for (int64_t s = 0; s < count; ++s) total += part(s).total * weight(s);
  for (int64_t s = 0; s < count; ++s) {
    const float fraction = total == 0 ? 0 : weight(s) / total, *partial_out = part(s).out;
    for_vectors(size, [&](int64_t i, int n) {
      store(out + i, load(partial_out + i, n) * fraction + (s ? load(out + i, n) : vf{}), n);
    });
  }
  if (p.gate_size) apply_gate(p, query);
}

}  // namespace
}  // namespace fi
