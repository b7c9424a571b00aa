// The matrix products of prefill attention. A tile of queries has one in each SIMD lane, so keys and values only need
// to be broadcast from the cache's layout.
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
  int count;         // The lanes in use. The others repeat the last query, and their results are dropped.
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

  Rows from(int64_t row) const { return {data + row * stride, stride, scales + row}; }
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

// The `terms` of a score. With Int16Math a lane's two channels lie a vector apart, so whole vectors are multiplied.
template <class M>
constexpr int64_t score_terms(int64_t size) {
  return M::kDepth > 1 ? round_up(size, M::kDepth * kLanes) / M::kDepth : size;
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
  }
}

}  // namespace
}  // namespace fi
