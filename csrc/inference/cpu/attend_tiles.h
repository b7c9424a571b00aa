// Prefill attention: a tile of queries, one in each SIMD lane. Keys and values then only need to be broadcast from the
// cache's layout, and the softmax needs no reduction across lanes.
#pragma once

#include <cmath>

#include "cpu/slots.h"

namespace fi {
namespace {

constexpr int kQueries = 2 * kLanes;  // Queries in a tile.
// How many keys (or channels) have their sums in registers at once. Fewer than 12 sums leave the FMA units idle.
constexpr int kRows = kRegisters >= 32 ? 8 : 6;
constexpr int kKeys = kRegisters >= 32 ? 32 : 64;  // Keys in a block, so that its keys or its values fit L1.
constexpr int kTiles = 256 / kQueries;             // Tiles in a job, which share the load and conversion of each block.
static_assert(kPageSlots % kKeys == 0);

// A tile's arithmetic (`M` below): each 32-bit lane holds kDepth numbers, and one instruction adds all their products.
struct Fp32Math {
  using Sum = vf;
  static constexpr int kDepth = 1;
  static FI_INLINE vf join(const vf* v) { return v[0]; }
#if defined(FI_NEON)
  static FI_INLINE vf add(vf sum, vf a, vf b) { return multiply_add_splat(sum, a, b), sum; }
#else
  static FI_INLINE vf add(vf sum, vf a, vf b) { return sum + a * b; }
#endif
};

#if defined(__AVX2__)
// Arithmetic in 16-bit integers, at twice the fp32 rate. Every query, key and value has its own scale, as do a query's
// softmax weights in each block, so no token's rounding depends on another's. Queries and keys are scaled to the
// Euclidean norm kMaxNorm. A value's largest element and the weights' sum are scaled to kMaxNorm too, so no sum of
// products can exceed 2^31.
struct Int16Math {
  using Sum = vi;
  static constexpr int kDepth = 2;
  static constexpr float kMaxNorm = 32000;
  static FI_INLINE vf join(const vf* v) {
    vf low = v[0], high = v[1];
    pin(low), pin(high);  // Otherwise g++ fuses the scaling and the rounding in only some lanes of a tile.
    return (vf)(((vu)(low + kRounder) & 0xffff) | (vu)(high + kRounder) << 16);
  }
  static FI_INLINE vi add(vi sum, vf a, vf b) { return dot2(sum, (vi)a, (vi)b); }
  template <class V>
  static FI_INLINE V factor(V size) { return size > 1e-30f ? kMaxNorm / size : V{}; }
};

using ReducedMath = Int16Math;
#else
using ReducedMath = Fp32Math;
#endif

// The state of a tile. Each lane is a query, that is a (token, head) pair. All share a sequence and a KV head.
struct Tile {
  int64_t width;     // The head size, padded to kDepth whole vectors.
  vf (*queries)[2];  // [width / kDepth]
  vf (*outputs)[2];  // [width]
  float* results[kQueries];
  Range any, all;  // The keys that some query sees, and the keys that every query sees.
  vi first[2], last[2], slot[2], head[2];
  vf slope[2], largest[2], total[2], rescale[2];
  vf query_scale[2], weight_scale[2];  // Only for Int16Math.
};

// Loads kDepth vectors from channel i of a row, scaled and packed into one. Channels past `size` are zero.
template <class M, class T>
FI_INLINE vf load_channels(const T* row, int64_t i, int64_t size, float scale) {
  vf parts[M::kDepth];
  if (i + M::kDepth * kLanes <= size) {
    FI_UNROLL for (int d = 0; d < M::kDepth; ++d) parts[d] = load(row + i + d * kLanes) * scale;
  } else {
    FI_UNROLL for (int d = 0; d < M::kDepth; ++d, i += kLanes)
      parts[d] = i < size ? load(row + i, int(std::min<int64_t>(kLanes, size - i))) * scale : vf{};
  }
  return M::join(parts);
}

// Keys or values as 32-bit lanes, in rows that lie `stride` apart.
struct Rows {
  const float* data;
  int64_t stride;
  const float* scales;  // Only for Int16Math.
};

// The part of the KV cache that is needed next. `multiply_rows` prefetches `step` bytes of it for each term.
struct CachePrefetch {
  const char* at;
  int64_t step;
};

// The micro-kernel. For scores, out[r] = the sum over k of a[r][k] * b[k]. With kValues, out[r] = out[r] * rescale +
// the sum over k of a[k][r] * b[k]. It is not inlined, so that nothing competes for its registers;
// tests/cpu/test_spills.py checks that it does not spill.
template <class M, bool kValues, int R>
__attribute__((noinline)) void multiply_rows(vf (*out)[2], const Tile& tile, Rows a, const vf (*b)[2], int64_t terms,
                                             CachePrefetch upcoming) {
  typename M::Sum sums[2 * R];
  FI_UNROLL for (int i = 0; i < 2 * R; ++i) {
    if constexpr (kValues && M::kDepth == 1) sums[i] = out[i / 2][i % 2] * tile.rescale[i % 2];
    else sums[i] = typename M::Sum{};
  }
  const float* x = a.data;
  _Pragma("GCC unroll 2")
  for (int64_t k = 0; k < terms; ++k, x += kValues ? a.stride : 1, upcoming.at += upcoming.step) {
    __builtin_prefetch(upcoming.at);
    const vf low = b[k][0], high = b[k][1];
    FI_UNROLL for (int r = 0; r < R; ++r) {
      const vf factor = (vf)splat(load_bits<int32_t>(x + (kValues ? r : r * a.stride)));
      sums[2 * r] = M::add(sums[2 * r], factor, low);
      sums[2 * r + 1] = M::add(sums[2 * r + 1], factor, high);
    }
  }
  if constexpr (M::kDepth == 1) {
    FI_UNROLL for (int i = 0; i < 2 * R; ++i) out[i / 2][i % 2] = sums[i];
  } else {
    vf products[2 * R];
    FI_UNROLL for (int i = 0; i < 2 * R; ++i) pin(sums[i]), products[i] = to_floats(sums[i]), pin(products[i]);
    asm volatile("" ::: "memory");  // The scales are loaded only now.
    FI_UNROLL for (int i = 0; i < 2 * R; ++i) {
      vf& result = out[i / 2][i % 2];
      if constexpr (kValues) result = result * tile.rescale[i % 2] + products[i] * tile.weight_scale[i % 2];
      else result = products[i] * tile.query_scale[i % 2] * a.scales[i / 2];
    }
  }
}

// Runs `multiply_rows` on `count` rows of `out`: R at a time, and the remainder in smaller groups.
template <class M, bool kValues, class T, int R = kRows>
FI_INLINE void multiply(vf (*out)[2], int64_t count, const Tile& tile, Rows a, const vf (*b)[2], int64_t terms,
                        const T* upcoming) {
  for (; count >= R; count -= R, out += R, a.data += kValues ? R : R * a.stride, upcoming += R * M::kDepth * terms) {
    multiply_rows<M, kValues, R>(out, tile, a, b, terms, {(const char*)upcoming, R * M::kDepth * sizeof(T)});
    if (!kValues) a.scales += R;
  }
  if constexpr (R > 1) multiply<M, kValues, T, (R > 4 ? 4 : R / 2)>(out, count, tile, a, b, terms, upcoming);
}

// Whether the cache already has the format that M multiplies, and so is read in place.
template <class M, class T>
constexpr bool kInPlace = std::is_same_v<T, float> && M::kDepth == 1;

// Returns the Euclidean norms of up to kLanes rows.
template <class Row>
FI_INLINE vf norms(int count, int64_t size, Row row) {
  vf squares[kLanes];
  for (int k = 0; k < kLanes; ++k) {
    vf sum{};
    if (k < count) for_vectors(size, [&](int64_t i, int n) { sum += load(row(k) + i, n) * load(row(k) + i, n); });
    squares[k] = sum;
  }
  vf result = sum_each(squares);
  for (int k = 0; k < kLanes; ++k) result[k] = std::sqrt(result[k]);
  return result;
}

// Converts a block of keys to M's format, as [kKeys][width / kDepth].
template <class M, class T>
Rows stage_keys(float* block, float* scales, int64_t width, Slots<T> keys, int count) {
  if constexpr (kInPlace<M, T>) return {keys.data, keys.size, scales};
  const int64_t stride = width / M::kDepth;
  for (int start = 0; start < count; start += kLanes) {
    const int n = std::min(kLanes, count - start);
    vf sizes, factors;
    if constexpr (M::kDepth > 1) {
      sizes = norms(n, keys.size, [&](int k) { return keys[start + k]; });
      factors = M::factor(sizes), sizes *= 1 / M::kMaxNorm;
    }
    for (int k = 0, j = start; k < n; ++k, ++j) {
      if constexpr (M::kDepth > 1) scales[j] = sizes[k] * keys.scale(j);
      const float factor = M::kDepth > 1 ? factors[k] : keys.scale(j);
      for (int64_t i = 0; i < stride; i += kLanes)
        store(block + j * stride + i, load_channels<M>(keys[j], i * M::kDepth, keys.size, factor));
    }
  }
  return {block, stride, scales};
}

// The values are read down their columns. Rows that lie a multiple of 1 KB apart would all compete for a few sets of
// L1, so they are staged with a cache line between them.
constexpr int64_t value_stride(int64_t width) { return width % 256 ? width : width + 16; }

// Converts a block of values to M's format, as [kKeys / kDepth][value_stride(width)].
template <class M, class T>
Rows stage_values(float* block, float* scales, int64_t width, Slots<T> values, int count) {
  const int64_t stride = value_stride(width);
  if constexpr (kInPlace<M, T>)
    if (stride == width) return {values.data, values.size, scales};
  for (int j = 0; j < count; j += M::kDepth) {
    const T* rows[M::kDepth];
    float factors[M::kDepth];
    FI_UNROLL for (int d = 0; d < M::kDepth; ++d) {
      const int source = std::min(j + d, count - 1);  // An odd last value is repeated, with zero weight.
      rows[d] = values[source], factors[d] = values.scale(source);
      if constexpr (M::kDepth > 1) {
        const auto get = [&](int64_t i, int n) { return load(rows[d] + i, n); };
        const float largest = sizeof(T) == 1 ? 127 : largest_magnitude(values.size, get);
        scales[j + d] = factors[d] * largest * (1 / M::kMaxNorm), factors[d] = M::factor(largest);
      }
    }
    for_vectors(values.size, [&](int64_t i, int n) {
      vf parts[M::kDepth];
      FI_UNROLL for (int d = 0; d < M::kDepth; ++d) parts[d] = load(rows[d] + i, n) * factors[d];
      store(block + j / M::kDepth * stride + i, M::join(parts));
    });
  }
  return {block, stride, scales};
}

// Adds the relative position biases to vector v of the base-2 scores of the keys from `start` on.
void add_relative_biases(const AttentionParams& p, const Tile& tile, vf (*scores)[2], int v, int32_t start, int count) {
  static_assert(kLanes <= kLevelBiases);
  const vi slot = tile.slot[v], head = tile.head[v];
  if (slot[kLanes - 1] - slot[0] == kLanes - 1) {  // One head of successive tokens, whose biases lie side by side.
    for (int j = 0; j < count; ++j)
      scores[j][v] += load(relative_bias(p, head[0], start + j - slot[0], kLanes)) * kLog2E;
    return;
  }
  for (int j = 0; j < count; ++j) {
    vf bias;
    for (int k = 0; k < kLanes; ++k) bias[k] = *relative_bias(p, head[k], start + j - slot[k]);
    scores[j][v] += bias * kLog2E;
  }
}

// One online softmax step: turns the base-2 scores of the keys from `start` on into softmax weights. Integer weights
// include their values' scales.
template <class M>
void weigh_keys(const AttentionParams& p, Tile& tile, vf (*scores)[2], int32_t start, int count,
                const float* value_scales) {
  // Some query does not see some key.
  const bool needs_mask = start < tile.all.begin || start + count > tile.all.end;
  for (int v = 0; v < 2; ++v) {
    if (const float cap = p.soft_cap * kLog2E; cap > 0)
      for (int j = 0; j < count; ++j) scores[j][v] = soft_capped(scores[j][v], cap);
    if (p.biases) add_relative_biases(p, tile, scores, v, start, count);
    if (p.slopes || needs_mask) {
      for (int j = 0; j < count; ++j) {
        const vf score = attention_score(scores[j][v], to_floats(start + j - tile.slot[v]), tile.slope[v]);
        const vf left_masked = start + j >= tile.first[v] ? score : splat(-kInfinity);
        scores[j][v] = start + j < tile.last[v] ? left_masked : splat(-kInfinity);
      }
    }
    if (count % 2) scores[count][v] = splat(-kInfinity);
    vf top = tile.largest[v], odd_top = top, sum{}, scaled_sum{};
    for (int j = 0; j < count; j += 2) top = vmax(top, scores[j][v]), odd_top = vmax(odd_top, scores[j + 1][v]);
    top = vmax(top, odd_top);
    for (int j = 0; j < count; j += 2) {
      const vf weights[2] = {vexp2(scores[j][v] - top), vexp2(scores[j + 1][v] - top)};
      sum += weights[0] + weights[1];
      FI_UNROLL for (int k = 0; k < 2; ++k)
        scores[j + k][v] = M::kDepth > 1 ? weights[k] * value_scales[j + k] : weights[k];
      scaled_sum += scores[j][v] + scores[j + 1][v];
    }
    if constexpr (M::kDepth > 1) {
      const vf factor = M::factor(scaled_sum);
      tile.weight_scale[v] = scaled_sum * (1 / M::kMaxNorm);
      for (int j = 0; j < count; j += 2) {
        const vf pair[2] = {scores[j][v] * factor, scores[j + 1][v] * factor};
        scores[j / 2][v] = M::join(pair);
      }
    }
    tile.rescale[v] = vexp2(tile.largest[v] - top);
    tile.total[v] = tile.total[v] * tile.rescale[v] + sum;
    tile.largest[v] = top;
  }
}

template <class M>
void load_queries(Tile& tile, const float* const* rows, int64_t size, float scale) {
  for (int v = 0; v < 2; ++v) {
    vf factors = splat(scale);
    if constexpr (M::kDepth > 1) {
      const vf sizes = norms(kLanes, size, [&](int k) { return rows[v * kLanes + k]; });
      factors = M::factor(sizes), tile.query_scale[v] = sizes * (scale / M::kMaxNorm);
    }
    for (int64_t i = 0; i < tile.width / M::kDepth; i += kLanes) {
      vf square[kLanes];
      FI_UNROLL for (int k = 0; k < kLanes; ++k)
        square[k] = load_channels<M>(rows[v * kLanes + k], i * M::kDepth, size, factors[k]);
      transpose(square);
      FI_UNROLL for (int k = 0; k < kLanes; ++k) tile.queries[i + k][v] = square[k];
    }
    for (int64_t i = 0; i < tile.width; ++i) tile.outputs[i][v] = vf{};
  }
}

void store_outputs(const Tile& tile, int64_t size) {
  for (int v = 0; v < 2; ++v) {
    const vf inverse = tile.total[v] == 0.0f ? vf{} : 1.0f / tile.total[v];
    for (int64_t i = 0; i < size; i += kLanes) {
      vf square[kLanes];
      const int n = int(std::min<int64_t>(kLanes, size - i));
      FI_UNROLL for (int k = 0; k < kLanes; ++k) square[k] = tile.outputs[i + k][v] * inverse;
      transpose(square);
      FI_UNROLL for (int k = 0; k < kLanes; ++k) store(tile.results[v * kLanes + k] + i, square[k], n);
    }
  }
}

// Initializes a tile. Query q of the sequence is head heads.begin + q % group of token `start` + q / group.
template <class M>
void begin_tile(Tile& tile, const AttentionParams& p, int64_t start, Range heads, Range queries) {
  const int64_t group = heads.end - heads.begin;
  const float* inputs[kQueries];
  Range any{INT32_MAX, 0}, all{0, INT32_MAX};
  int64_t t = start + queries.begin / group, head = heads.begin + queries.begin % group;
  for (int lane = 0; lane < kQueries; ++lane) {
    const KeyRange visible = visible_keys(p, p.tokens[t]);
    const int v = lane / kLanes, k = lane % kLanes;
    inputs[lane] = query_of(p, t, head);
    tile.results[lane] = p.out + (t * p.heads + head) * p.head_size;
    prefetch(inputs[lane], p.head_size), prefetch(tile.results[lane], p.head_size);
    tile.first[v][k] = int32_t(visible.begin);
    tile.last[v][k] = int32_t(visible.end);
    tile.slot[v][k] = int32_t(p.tokens[t].slot);
    tile.head[v][k] = int32_t(head);
    tile.slope[v][k] = p.slopes ? p.slopes[head] * kLog2E : 0;
    tile.largest[v][k] = p.sinks ? p.sinks[head] * kLog2E : kLowest;
    tile.total[v][k] = p.sinks ? 1 : 0;
    if (visible.begin < visible.end) any = {std::min(any.begin, visible.begin), std::max(any.end, visible.end)};
    all = {std::max(all.begin, visible.begin), std::min(all.end, visible.end)};
    // Spare lanes repeat the last query.
    if (queries.begin + lane + 1 < queries.end && ++head == heads.end) head = heads.begin, ++t;
  }
  tile.any = any, tile.all = all;
  load_queries<M>(tile, inputs, p.head_size, p.scale * kLog2E);
}

template <class M, class T>
void attend_tiles(const AttentionParams& p, Context& context, int64_t start, int64_t kv_head, Range heads,
                  Range queries) {
  const int64_t size = p.head_size, width = round_up(size, M::kDepth * kLanes);
  const int64_t block_size = kKeys * value_stride(width);
  float* block = context.scratch<float>(block_size + width * kTiles * 2 * kQueries);
  if (!block) return;
  Tile tiles[kTiles];
  Tile* const end = tiles + ceil_div(queries.end - queries.begin, kQueries);
  Range any{INT32_MAX, 0};
  for (Tile* tile = tiles; tile < end; ++tile) {
    const int64_t index = tile - tiles;
    tile->width = width;
    tile->queries = reinterpret_cast<vf(*)[2]>(block + block_size) + 2 * index * width;
    tile->outputs = tile->queries + width;
    begin_tile<M>(*tile, p, start, heads, {queries.begin + index * kQueries, queries.end});
    any = {std::min(any.begin, tile->any.begin), std::max(any.end, tile->any.end)};
  }

  const Token& first_token = p.tokens[start];
  const int64_t terms = M::kDepth > 1 ? width / M::kDepth : size;  // A lane's two channels lie a vector apart.
  vf scores[kTiles][kKeys][2];
  float key_scales[kKeys], value_scales[kKeys];
  // Blocks are aligned to the sequence's first key, so a tile's rounding does not depend on the other tiles in its job.
  for (int64_t key = any.begin - (any.begin - first_token.first) % kKeys; key < any.end; key += kKeys) {
    const int count = int(std::min<int64_t>(kKeys, any.end - key));
    const auto for_tiles = [&](auto work) {
      for (Tile* tile = tiles; tile < end; ++tile)
        if (key < tile->any.end && key + count > tile->any.begin)
          work(*tile, scores[tile - tiles], int(std::min<int64_t>(count, tile->any.end - key)));
    };
    const auto cached = kv_address<const T>(p, first_token.row, kv_head, key);
    const T* next_keys = kv_address<const T>(p, first_token.row, kv_head, std::min(key + kKeys, any.end - 1)).keys;
    const Slots<T> keys{cached.keys, size}, values{cached.values, size};
    const Rows staged_keys = stage_keys<M>(block, key_scales, width, keys, count);
    for_tiles([&](Tile& tile, vf(*weights)[2], int num_keys) {
      multiply<M, false>(weights, num_keys, tile, staged_keys, tile.queries, terms, values.data);
    });
    const Rows staged_values = stage_values<M>(block, value_scales, width, values, count);
    for_tiles([&](Tile& tile, vf(*weights)[2], int num_keys) {
      weigh_keys<M>(p, tile, weights, int32_t(key), num_keys, value_scales);
      multiply<M, true>(tile.outputs, size, tile, staged_values, weights, ceil_div(num_keys, M::kDepth), next_keys);
    });
  }
  for (const Tile* tile = tiles; tile < end; ++tile) {
    store_outputs(*tile, size);
    const int64_t count = std::min<int64_t>(kQueries, queries.end - queries.begin - (tile - tiles) * kQueries);
    for (int lane = 0; p.gate_size && lane < count; ++lane) apply_gate(p, (tile->results[lane] - p.out) / size);
  }
}

}  // namespace
}  // namespace fi
