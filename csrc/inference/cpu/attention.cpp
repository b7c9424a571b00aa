// Attention with a running softmax, which never holds more than one block of scores.
//
// With many queries, each takes a lane: keys and values are then only broadcast, in the cache's own layout, and the
// softmax needs no reduction across lanes. With few, each query takes whole vectors along the head.
#include "params/attention.h"

#include <cmath>

#include "cpu/lanes.h"
#include "cpu/team.h"

namespace fi {
namespace {

constexpr int kQueries = 2 * kLanes;  // In a tile.
// Keys, or channels, whose sums are in registers at once. Fewer than 12 sums leave the multipliers waiting.
constexpr int kRows = kRegisters >= 32 ? 8 : 6;
constexpr int kKeys = kRegisters >= 32 ? 32 : 96;  // In a block, whose keys or values then fit L1.
constexpr int kTiles = 4;                          // In a job: they share the fetching and widening of each block.
constexpr int kDecodeKeys = 256;                   // In the block of a query that has no tile.
constexpr float kLowest = -3e38f;                  // Starts the running maximum: -inf less -inf would be NaN.

const float* query_of(const AttentionParams& p, int64_t t, int64_t head) {
  return p.qkv + (t * (p.heads + 2 * p.kv_heads) + head) * p.head_size;
}

// out = out * keep + the sum over j of weights[j] * values[j], for V vectors of channels, the last of n lanes.
template <int V, class T>
FI_INLINE void add_values(float* out, float keep, const float* weights, const T* values, int64_t count, int64_t size,
                          int n) {
  const auto lanes = [n](int v) { return v == V - 1 ? n : kLanes; };
  vf sums[V];
  FI_UNROLL for (int v = 0; v < V; ++v) sums[v] = load(out + v * kLanes, lanes(v)) * keep;
  for (int64_t j = 0; j < count; ++j)
    FI_UNROLL for (int v = 0; v < V; ++v) sums[v] += load(values + j * size + v * kLanes, lanes(v)) * weights[j];
  FI_UNROLL for (int v = 0; v < V; ++v) store(out + v * kLanes, sums[v], lanes(v));
}

// Lane k is the product of the query with key k, of n. Whole vectors have a loop of their own, free of branches.
template <class T>
FI_INLINE vf dot_keys(const float* query, const T* keys, int n, int64_t size) {
  vf dots[kLanes];
  FI_UNROLL for (vf& dot : dots) dot = vf{};
  int64_t i = 0;
  for (; n == kLanes && i + kLanes <= size; i += kLanes) {
    const vf q = load(query + i);
    FI_UNROLL for (int k = 0; k < kLanes; ++k) dots[k] += q * load(keys + k * size + i);
  }
  const vf whole = sum_each(dots);
  if (i == size) return whole;
  vf rest[kLanes];
  for (int k = 0; k < kLanes; ++k) {
    vf sum{};
    const T* key = keys + k * size + i;
    if (k < n) for_vectors(size - i, [&](int64_t j, int m) { sum += load(query + i + j, m) * load(key + j, m); });
    rest[k] = sum;
  }
  return whole + sum_each(rest);
}

template <class T>
void attend_one_query(const AttentionParams& p, int64_t t, int64_t head, bool cold) {
  const Token& token = p.tokens[t];
  const auto cached = kv_address<const T>(p, token.row, (head + p.group_offset) / p.group, 0);
  const KeyRange seen = visible_keys(p, token);
  const int64_t size = p.head_size;
  const float *query = query_of(p, t, head), slope = p.slopes ? p.slopes[head] : 0;
  float* out = p.out + (t * p.heads + head) * size;
  std::fill_n(out, size, 0.0f);
  float largest = kLowest, total = 0;
  alignas(64) float scores[kDecodeKeys];
  for (int64_t start = seen.begin; start < seen.end; start += kDecodeKeys) {
    const int64_t count = std::min<int64_t>(kDecodeKeys, seen.end - start);
    vf top = splat(largest), sum{};
    for (int64_t j = 0; j < count; j += kLanes) {
      const int n = int(std::min<int64_t>(kLanes, count - j));
      const T* keys = cached.keys + (start + j) * size;
      if (cold) {  // The weights have pushed the cache out to memory since the last step.
        prefetch(keys + n * size, std::min<int64_t>(kLanes, seen.end - start - j - n) * size);
        prefetch(cached.values + (start + j) * size, n * size);
      }
      const vf distance = to_floats(iota() + int32_t(start + j - token.slot));
      vf scaled = dot_keys(query, keys, n, size) * p.scale;
      if (p.soft_cap > 0) scaled = soft_capped(scaled, p.soft_cap);
      for (int k = 0; p.biases && k < n; ++k) scaled[k] += *relative_bias(p, head, start + j + k - token.slot);
      const vf score = first(attention_score(scaled, distance, slope), n, -kInfinity);
      store(scores + j, score);
      top = vmax(top, score);
    }
    const float now = reduce_max(top), keep = std::exp(largest - now);
    for (int64_t j = 0; j < count; j += kLanes) {
      const vf weight = vexp(load(scores + j) - now);
      store(scores + j, weight);
      sum += weight;
    }
    largest = now;
    total = total * keep + reduce_add(sum);
    const T* values = cached.values + start * size;
    int64_t i = 0;
    for (; i + 4 * kLanes <= size; i += 4 * kLanes)
      add_values<4>(out + i, keep, scores, values + i, count, size, kLanes);
    for (; i < size; i += kLanes)
      add_values<1>(out + i, keep, scores, values + i, count, size, int(std::min<int64_t>(kLanes, size - i)));
  }
  if (total != 0) for_vectors(size, [&](int64_t i, int n) { store(out + i, load(out + i, n) * (1 / total), n); });
}

// How a tile multiplies: each 32-bit lane holds kDepth numbers, and one instruction adds all their products.
struct Singles {
  static constexpr int kDepth = 1;
  static FI_INLINE vf join(const vf* v) { return v[0]; }
  static FI_INLINE vf interleave(const vf* v) { return v[0]; }
  static FI_INLINE vf add(vf sum, vf a, vf b) { return sum + a * b; }
};

#if defined(__AVX512BF16__)
struct Pairs {
  static constexpr int kDepth = 2;
  static FI_INLINE vf join(const vf* v) { return (vf)join_bf16(v[0], v[1]); }
  static FI_INLINE vf interleave(const vf* v) { return (vf)interleave_halves(join_bf16(v[0], v[1])); }
  static FI_INLINE vf add(vf sum, vf a, vf b) { return dot2(sum, (vi)a, (vi)b); }
};
#else
using Pairs = Singles;
#endif

// The buffers of a tile, whose lanes are queries: pairs of a token and a head that share a sequence and a KV head.
struct Tile {
  int64_t width;     // The head size, padded to kDepth whole vectors.
  vf (*queries)[2];  // [width / kDepth]
  vf (*outputs)[2];  // [width]
  float* results[kQueries];
  Range any, all;  // The keys that some query sees, and those that every one does.
  vi first[2], last[2], slot[2], head[2];
  vf slope[2], largest[2], total[2], keep[2];
};

// kDepth vectors from channel i of a row, which is zero past its size.
template <class M, class T>
FI_INLINE vf load_channels(const T* row, int64_t i, int64_t size, float scale = 1) {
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
};

// The part of the cache that is wanted next. A product fetches one `step` of it for each of its terms.
struct Coming {
  const char* at;
  int64_t step;
};

// Scores: out[r] = the sum over k of a[r][k] * b[k]. With kValues: out[r] = out[r] * keep + that of a[k][r] * b[k].
// It stands alone so that nothing competes for its registers; tests/cpu/test_spills.py holds it to them.
template <class M, bool kValues, int R>
__attribute__((noinline)) void multiply_rows(vf (*out)[2], const vf* keep, Rows a, const vf (*b)[2], int64_t terms,
                                             Coming coming) {
  vf sums[2 * R];
  FI_UNROLL for (int i = 0; i < 2 * R; ++i) sums[i] = kValues ? out[i / 2][i % 2] * keep[i % 2] : vf{};
  const float* x = a.data;
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < terms; ++k, x += kValues ? a.stride : 1, coming.at += coming.step) {
    __builtin_prefetch(coming.at);
    const vf low = b[k][0], high = b[k][1];
    FI_UNROLL for (int r = 0; r < R; ++r) {
      const vf factor = (vf)splat(load_bits<int32_t>(x + (kValues ? r : r * a.stride)));
      sums[2 * r] = M::add(sums[2 * r], factor, low);
      sums[2 * r + 1] = M::add(sums[2 * r + 1], factor, high);
    }
  }
  FI_UNROLL for (int i = 0; i < 2 * R; ++i) out[i / 2][i % 2] = sums[i];
}

// The same for `count` rows of `out`: R at a time, and what is left over in fewer.
template <class M, bool kValues, class T, int R = kRows>
FI_INLINE void multiply(vf (*out)[2], int64_t count, const vf* keep, Rows a, const vf (*b)[2], int64_t terms,
                        const T* coming) {
  for (; count >= R; count -= R, out += R, a.data += kValues ? R : R * a.stride, coming += R * M::kDepth * terms)
    multiply_rows<M, kValues, R>(out, keep, a, b, terms, {(const char*)coming, R * M::kDepth * sizeof(T)});
  if constexpr (R > 1) multiply<M, kValues, T, (R > 4 ? 4 : R / 2)>(out, count, keep, a, b, terms, coming);
}

// Whether the cache already holds what M multiplies, and is read where it lies.
template <class M, class T>
constexpr bool kInPlace = std::is_same_v<T, float> && M::kDepth == 1;

// As [kKeys][width / kDepth].
template <class M, class T>
Rows stage_keys(float* block, int64_t width, const T* keys, int count, int64_t size) {
  if constexpr (kInPlace<M, T>) return {keys, size};
  const int64_t stride = width / M::kDepth;
  for (int j = 0; j < count; ++j)
    for (int64_t i = 0; i < stride; i += kLanes)
      store(block + j * stride + i, load_channels<M>(keys + j * size, i * M::kDepth, size));
  return {block, stride};
}

// As [kKeys / kDepth][width].
template <class M, class T>
Rows stage_values(float* block, int64_t width, const T* values, int count, int64_t size) {
  if constexpr (kInPlace<M, T>) return {values, size};
  for (int j = 0; j < count; j += M::kDepth) {
    for_vectors(size, [&](int64_t i, int n) {
      vf parts[M::kDepth];
      FI_UNROLL for (int d = 0; d < M::kDepth; ++d)
        parts[d] = j + d < count ? load(values + (j + d) * size + i, n) : vf{};
      store(block + j / M::kDepth * width + i, M::interleave(parts));
    });
  }
  return {block, width};
}

// To vector v of the scores, as powers of 2, of the keys from `start` on.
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

// From the scores, as powers of 2, of the keys from `start` on to their softmax weights.
template <class M>
void weigh_keys(const AttentionParams& p, Tile& tile, vf (*scores)[2], int32_t start, int count) {
  const bool edge = start < tile.all.begin || start + count > tile.all.end;  // Some query misses some key.
  for (int v = 0; v < 2; ++v) {
    if (const float cap = p.soft_cap * kLog2E; cap > 0)
      for (int j = 0; j < count; ++j) scores[j][v] = soft_capped(scores[j][v], cap);
    if (p.biases) add_relative_biases(p, tile, scores, v, start, count);
    if (p.slopes || edge) {
      for (int j = 0; j < count; ++j) {
        const vf score = attention_score(scores[j][v], to_floats(start + j - tile.slot[v]), tile.slope[v]);
        const vf so_far = start + j >= tile.first[v] ? score : splat(-kInfinity);
        scores[j][v] = start + j < tile.last[v] ? so_far : splat(-kInfinity);
      }
    }
    if (count % 2) scores[count][v] = splat(-kInfinity);
    vf top = tile.largest[v], odd_top = top, sum{};
    for (int j = 0; j < count; j += 2) top = vmax(top, scores[j][v]), odd_top = vmax(odd_top, scores[j + 1][v]);
    top = vmax(top, odd_top);
    for (int j = 0; j < count; j += 2) {
      const vf weights[2] = {vexp2(scores[j][v] - top), vexp2(scores[j + 1][v] - top)};
      sum += weights[0] + weights[1];
      FI_UNROLL for (int k = 0; k < 2; k += M::kDepth) scores[(j + k) / M::kDepth][v] = M::interleave(weights + k);
    }
    tile.keep[v] = vexp2(tile.largest[v] - top);
    tile.total[v] = tile.total[v] * tile.keep[v] + sum;
    tile.largest[v] = top;
  }
}

template <class M>
void load_queries(Tile& tile, const float* const* rows, int64_t size, float scale) {
  for (int v = 0; v < 2; ++v) {
    for (int64_t i = 0; i < tile.width / M::kDepth; i += kLanes) {
      vf square[kLanes];
      FI_UNROLL for (int k = 0; k < kLanes; ++k)
        square[k] = load_channels<M>(rows[v * kLanes + k], i * M::kDepth, size, scale);
      transpose(square);
      FI_UNROLL for (int k = 0; k < kLanes; ++k) tile.queries[i + k][v] = square[k];
    }
    for (int64_t i = 0; i < tile.width; ++i) tile.outputs[i][v] = vf{};
    tile.largest[v] = splat(kLowest);
    tile.total[v] = vf{};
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

// Query q of the sequence is head heads.begin + q % group of token `start` + q / group.
template <class M>
void begin_tile(Tile& tile, const AttentionParams& p, int64_t start, Range heads, Range queries) {
  const int64_t group = heads.end - heads.begin;
  const float* inputs[kQueries];
  Range any{INT32_MAX, 0}, all{0, INT32_MAX};
  int64_t t = start + queries.begin / group, head = heads.begin + queries.begin % group;
  for (int lane = 0; lane < kQueries; ++lane) {
    const KeyRange seen = visible_keys(p, p.tokens[t]);
    const int v = lane / kLanes, k = lane % kLanes;
    inputs[lane] = query_of(p, t, head);
    tile.results[lane] = p.out + (t * p.heads + head) * p.head_size;
    tile.first[v][k] = int32_t(seen.begin);
    tile.last[v][k] = int32_t(seen.end);
    tile.slot[v][k] = int32_t(p.tokens[t].slot);
    tile.head[v][k] = int32_t(head);
    tile.slope[v][k] = p.slopes ? p.slopes[head] * kLog2E : 0;
    if (seen.begin < seen.end) any = {std::min(any.begin, seen.begin), std::max(any.end, seen.end)};
    all = {std::max(all.begin, seen.begin), std::min(all.end, seen.end)};
    if (queries.begin + lane + 1 < queries.end && ++head == heads.end) head = heads.begin, ++t;  // Spare lanes repeat.
  }
  tile.any = any, tile.all = all;
  load_queries<M>(tile, inputs, p.head_size, p.scale * kLog2E);
}

template <class M, class T>
void attend_tiles(const AttentionParams& p, Context& context, int64_t start, int64_t kv_head, Range heads,
                  Range queries) {
  const int64_t size = p.head_size, width = round_up(size, M::kDepth * kLanes);
  float* block = context.scratch<float>(width * (kKeys + kTiles * 2 * kQueries));
  if (!block) return;
  Tile tiles[kTiles];
  Tile* const end = tiles + ceil_div(queries.end - queries.begin, kQueries);
  Range any{INT32_MAX, 0};
  for (Tile* tile = tiles; tile < end; ++tile) {
    const int64_t index = tile - tiles;
    tile->width = width;
    tile->queries = reinterpret_cast<vf(*)[2]>(block + kKeys * width) + 2 * index * width;
    tile->outputs = tile->queries + width;
    begin_tile<M>(*tile, p, start, heads, {queries.begin + index * kQueries, queries.end});
    any = {std::min(any.begin, tile->any.begin), std::max(any.end, tile->any.end)};
  }

  const Token& opening = p.tokens[start];
  const auto cached = kv_address<const T>(p, opening.row, kv_head, 0);
  vf scores[kTiles][kKeys][2];
  // Blocks count from the sequence's first key, so that a tile rounds alike whichever others share its job.
  for (int64_t key = any.begin - (any.begin - opening.first) % kKeys; key < any.end; key += kKeys) {
    const int count = int(std::min<int64_t>(kKeys, any.end - key));
    const auto for_tiles = [&](auto work) {
      for (Tile* tile = tiles; tile < end; ++tile)
        if (key < tile->any.end && key + count > tile->any.begin)
          work(*tile, scores[tile - tiles], int(std::min<int64_t>(count, tile->any.end - key)));
    };
    const T *keys = cached.keys + key * size, *values = cached.values + key * size;
    const Rows staged_keys = stage_keys<M>(block, width, keys, count, size);
    for_tiles([&](Tile& tile, vf(*weights)[2], int seen) {
      multiply<M, false>(weights, seen, nullptr, staged_keys, tile.queries, ceil_div(size, M::kDepth), values);
      weigh_keys<M>(p, tile, weights, int32_t(key), seen);
    });
    const Rows staged_values = stage_values<M>(block, width, values, count, size);
    for_tiles([&](Tile& tile, vf(*weights)[2], int seen) {
      multiply<M, true>(tile.outputs, size, tile.keep, staged_values, weights, ceil_div(seen, M::kDepth),
                        keys + count * size);
    });
  }
  for (const Tile* tile = tiles; tile < end; ++tile) store_outputs(*tile, size);
}

template <class T>
void attention(const AttentionParams& p, Context& context) {
  // Every thread walks the same list of jobs, and does those whose ticket it drew.
  int64_t job = 0, drawn = context.ticket();
  const auto share_out = [&](int64_t jobs, auto work) {
    for (; drawn < job + jobs; drawn = context.ticket()) work(drawn - job);
    job += jobs;
  };
  for (int64_t start = 0, end = 0; start < p.step->count; start = end) {
    const Token& opening = p.tokens[start];
    while (end < p.step->count && p.tokens[end].row == opening.row && p.tokens[end].first == opening.first) ++end;
    for (int64_t kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
      const int64_t head = kv_head * p.group - p.group_offset;
      const Range heads{std::max<int64_t>(head, 0), std::min(head + p.group, p.heads)};
      const int64_t group = heads.end - heads.begin, queries = (end - start) * group;
      if (queries <= kQueries / 4) {
        // Queries that read the same keys stay on one core, if that leaves enough jobs to go round.
        const int64_t together = p.step->count * p.kv_heads >= 2 * context.threads * (end - start) ? queries : 1;
        share_out(queries / together, [&](int64_t index) {
          for (int64_t q = index * together; q < (index + 1) * together; ++q)
            attend_one_query<T>(p, start + q / group, heads.begin + q % group, q == index * together);
        });
        continue;
      }
      const int64_t tiles = p.step->count * p.heads / kQueries;  // Of the whole step: a thread should get 8 jobs.
      const int64_t each = kQueries * std::clamp<int64_t>(tiles / (8 * context.threads), 1, kTiles);
      share_out(ceil_div(queries, each), [&](int64_t index) {  // Last first: under a causal mask they cost most.
        const int64_t q = round_up(queries, each) - (index + 1) * each;
        const auto attend = p.exact ? attend_tiles<Singles, T> : attend_tiles<Pairs, T>;
        attend(p, context, start, kv_head, heads, {q, std::min(q + each, queries)});
      });
    }
  }
}

FI_FLOAT_KERNELS(attention, AttentionParams, attention);

}  // namespace
}  // namespace fi
