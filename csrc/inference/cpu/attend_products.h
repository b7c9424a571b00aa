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
  int vectors;       // 1 if those lanes all lie in the first vector, which is then the only one computed. Else 2.
  const float* inputs[kQueries];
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

// The micro-kernel. For scores, out[r] = the sum over k of a[r][k] * b[k]. With kValues, out[r] = out[r] * rescale +
// the sum over k of a[k][r] * b[k]. It is not inlined, so that nothing competes for its registers;
// tests/cpu/test_spills.py checks that it does not spill.
template <class M, bool kValues, int R, int V>
__attribute__((noinline)) void multiply_rows(vf (*out)[2], const Tile& tile, const float* x, int64_t stride,
                                             const float* scales, const vf (*b)[2], int64_t terms) {
  typename M::Sum sums[R * V];
  FI_UNROLL for (int i = 0; i < R * V; ++i) {
    if constexpr (kValues && M::kDepth == 1) sums[i] = out[i / V][i % V] * tile.rescale[i % V];
    else sums[i] = typename M::Sum{};
  }
  _Pragma("GCC unroll 2") for (int64_t k = 0; k < terms; ++k, x += kValues ? stride : 1) {
    FI_UNROLL for (int r = 0; r < R; ++r) {
      const vf factor = (vf)splat(load_bits<int32_t>(x + (kValues ? r : r * stride)));
      FI_UNROLL for (int v = 0; v < V; ++v) sums[r * V + v] = M::add(sums[r * V + v], factor, b[k][v]);
    }
  }
  if constexpr (M::kDepth == 1) {
    FI_UNROLL for (int i = 0; i < R * V; ++i) out[i / V][i % V] = sums[i];
  } else {
    vf products[R * V];
    FI_UNROLL for (int i = 0; i < R * V; ++i) pin(sums[i]), products[i] = to_floats(sums[i]), pin(products[i]);
    asm volatile("" ::: "memory");  // The scales are loaded only now.
    FI_UNROLL for (int v = 0; v < V; ++v) {
      const vf scale = kValues ? tile.weight_scale[v] : tile.query_scale[v], rescale = tile.rescale[v];
      FI_UNROLL for (int r = 0; r < R; ++r) {
        vf result = products[r * V + v] * scale;
        if constexpr (kValues) multiply_add(result, out[r][v], rescale);
        out[r][v] = kValues ? result : result * scales[r];
      }
    }
  }
}

// Runs `multiply_rows` on `count` rows of `out`.
template <class M, bool kValues>
void multiply(vf (*out)[2], int64_t count, const Tile& tile, Rows a, const vf (*b)[2], int64_t terms) {
  for_groups<kRows>(0, int(count), [&](int r, auto size) {
    const auto kernel = tile.vectors == 1 ? multiply_rows<M, kValues, size, 1> : multiply_rows<M, kValues, size, 2>;
    kernel(out + r, tile, a.data + (kValues ? r : r * a.stride), a.stride, a.scales + r, b, terms);
  });
}

// The `terms` of a score. With Int16Math a lane's two channels lie a vector apart, so whole vectors are multiplied.
template <class M>
constexpr int64_t score_terms(int64_t size) {
  return M::kDepth > 1 ? round_up(size, M::kDepth * kLanes) / M::kDepth : size;
}

// Whether the cache already has the format that M multiplies, and so is read in place.
template <class M, class T>
constexpr bool kInPlace = std::is_same_v<T, float> && M::kDepth == 1;

// Returns the Euclidean norms of kLanes rows.
template <class Row>
FI_INLINE vf norms(int64_t size, Row row) {
  vf squares[kLanes];
  for (int k = 0; k < kLanes; ++k) {
    vf sum{};
    for_vectors(size, [&](int64_t i, int n) { sum += load(row(k) + i, n) * load(row(k) + i, n); });
    squares[k] = sum;
  }
  vf result = sum_each(squares);
  for (int k = 0; k < kLanes; ++k) result[k] = std::sqrt(result[k]);
  return result;
}

// Returns the `largest_magnitude` of each of kLanes rows.
template <class Row>
FI_INLINE vf magnitudes(int64_t size, Row row) {
  vf largest[kLanes] = {};
  for_vectors(size, [&](int64_t i, int n) __attribute__((always_inline)) {
    FI_UNROLL for (int k = 0; k < kLanes; ++k) largest[k] = larger_magnitude(largest[k], vabs(load(row(k) + i, n)));
  });
  const vf found = reduce_each(largest, [](vf a, vf b) { return larger_magnitude(a, b); });
  return found + found * 0;
}

// Converts a block of keys to M's format, as [kKeys][width / kDepth].
template <class M, class T>
Rows stage_keys(float* block, float* scales, int64_t width, Slots<T> keys, int count) {
  if constexpr (kInPlace<M, T>) return {keys.data, keys.stride, scales};
  const int64_t stride = width / M::kDepth;
  for (int start = 0; start < count; start += kLanes) {
    const int n = std::min(kLanes, count - start);
    vf sizes, factors;
    if constexpr (M::kDepth > 1) {
      sizes = norms(keys.size, [&](int k) { return keys[start + std::min(k, n - 1)]; });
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
    if (values.stride % 256) return {values.data, values.stride, scales};
  for (int start = 0; start < count; start += kLanes) {
    const int n = std::min(kLanes, count - start);
    // The last value is repeated, with zero weight, to fill a lane.
    const auto source = [&](int k) { return start + std::min(k, n - 1); };
    vf factors;
    FI_UNROLL for (int k = 0; k < kLanes; ++k) factors[k] = values.scale(source(k));
    if constexpr (M::kDepth > 1) {
      const auto row = [&](int k) { return values[source(k)]; };
      const vf largest = sizeof(T) == 1 ? splat(127.0f) : magnitudes(values.size, row);
      store(scales + start, factors * largest * (1 / M::kMaxNorm)), factors = M::factor(largest);
    }
    for (int k = 0; k < n; k += M::kDepth) {
      for_vectors(values.size, [&](int64_t i, int lanes) {
        vf parts[M::kDepth];
        FI_UNROLL for (int d = 0; d < M::kDepth; ++d)
          parts[d] = load(values[source(k + d)] + i, lanes) * factors[k + d];
        store(block + (start + k) / M::kDepth * stride + i, M::join(parts));
      });
    }
  }
  return {block, stride, scales};
}

template <class M>
void load_queries(Tile& tile, int64_t size, float scale) {
  const float* const* rows = tile.inputs;
  for (int v = 0; v < tile.vectors; ++v) {
    vf factors = splat(scale);
    if constexpr (M::kDepth > 1) {
      const vf sizes = norms(size, [&](int k) { return rows[v * kLanes + k]; });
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
